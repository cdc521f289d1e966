# shellcheck shell=sh
# Finds a Rust toolchain. Sourced by the scripts beside it.

rust_version=$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' "$(dirname "$0")/../Cargo.toml")
PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
# Asking rustup for a version must not download anything.
export RUSTUP_AUTO_INSTALL=0

version_is_enough() {
    [ -n "$1" ] && printf '%s\n' "$rust_version" "$1" | sort -CV
}

# Whether the folder $1 has a new enough rustc.
has_rustc() {
    version_is_enough "$("$1/rustc" --version 2>/dev/null | cut -d' ' -f2)"
}

has_toolchain() {
    has_rustc "$1" || return 1
    for tool in cargo cargo-clippy cargo-fmt; do
        PATH=$1:$PATH "$1/$tool" --version >/dev/null 2>&1 || return 1
    done
}

# Prints the folder of the first complete toolchain: the user's, rustup's default, Debian's, or the
# one that install-deps.sh asks of rustup.
toolchain_dir() {
    for rustc in "$(command -v rustc)" "$(rustup which rustc 2>/dev/null)" /usr/bin/rustc \
        "$(rustup which --toolchain "$rust_version" rustc 2>/dev/null)"; do
        if [ -n "$rustc" ] && has_toolchain "${rustc%/*}"; then
            echo "${rustc%/*}"
            return
        fi
    done
    return 1
}
