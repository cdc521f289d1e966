#!/bin/sh
# Installs what building and testing need on Debian 12 or 13, and any packages given as arguments.
# With nothing missing it needs neither root nor a network.
set -eu
scripts=$(dirname "$0")
# shellcheck source=scripts/rust.sh
. "$scripts/rust.sh"

packages="ca-certificates gcc libc6-dev qemu-system-x86 xz-utils mmdebstrap e2fsprogs iproute2
    iputils-ping shellcheck $*"

fail() {
    echo "error: $*" >&2
    exit 1
}

apt_get() {
    "$scripts/as-root.sh" env DEBIAN_FRONTEND=noninteractive \
        apt-get -q -y -o DPkg::Lock::Timeout=300 "$@"
}

updated=
# Fails if the lists have been fetched already, since trying again would change nothing.
update_lists() {
    [ -z "$updated" ] || return 1
    updated=yes
    apt_get update || fail "apt-get update failed"
}

# The version that apt would install, if any.
candidate() {
    LC_ALL=C apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p'
}

apt_install() {
    echo "Installing $*" >&2
    for package; do
        [ -n "$(candidate "$package")" ] || update_lists || fail "apt has no package $package"
    done
    # Stale lists name files that the mirror has dropped.
    until apt_get install --no-install-recommends "$@"; do
        update_lists || fail "cannot install $*"
    done
}

install_packages() {
    set --
    for package in $packages; do
        [ "$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            set -- "$@" "$package"
    done
    [ $# -eq 0 ] || apt_install "$@"
}

# Leaves the user's default toolchain as it is.
rust_from_rustup() {
    if rustc=$(rustup which rustc 2>/dev/null) && has_rustc "${rustc%/*}"; then
        rustup component add clippy rustfmt
    else
        rustup toolchain install "$rust_version" --no-self-update --profile minimal \
            --component clippy --component rustfmt
    fi
}

rust_from_debian() {
    if version_is_enough "$(candidate rustc)"; then
        apt_install rustc cargo rust-clippy rustfmt
    elif version_is_enough "$(candidate rustc-web)"; then
        apt_install rustc-web cargo-web rust-web-clippy rustfmt-web
    elif ! command -v rustup >/dev/null && [ -n "$(candidate rustup)" ]; then
        apt_install rustup
        rust_from_rustup
    else
        update_lists && rust_from_debian
    fi
}

install_rust() {
    toolchain_dir >/dev/null && return
    if command -v rustup >/dev/null && rust_from_rustup; then
        return
    fi
    rust_from_debian
}

command -v apt-get >/dev/null || fail "this is not Debian: apt-get is missing"
install_packages
if ! install_rust || ! toolchain_dir >/dev/null; then
    fail "cannot install Rust $rust_version or later with clippy and rustfmt; install it with rustup"
fi
