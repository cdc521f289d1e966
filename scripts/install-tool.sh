#!/bin/sh
# Puts the program $2 in $1/bin, or selinux-policy in $1, unless it is there. Each is one that only checks need.
set -eu
tools=$1 program=$2
[ ! -x "$tools/bin/$program" ] || exit 0
mkdir -p "$tools/bin"

fetch() {
    for package; do
        apt-cache show "$package" 2>/dev/null | grep -q '^Package:' && break
    done
    (cd "$download" && apt-get -q download "$package")
}

# Puts the files of the first of these packages that Debian has in $download/files. Installing it
# would start a server, or change the host's security policy.
unpack() {
    download=$(mktemp -d "$tools/download-XXXXXX")
    trap 'rm -rf "$download"' EXIT
    if ! fetch "$@"; then
        "$(dirname "$0")/as-root.sh" apt-get -q update
        fetch "$@"
    fi
    dpkg-deb --extract "$download"/*.deb "$download/files"
}

case $program in
prometheus | promtool)
    unpack "$program" prometheus
    mv "$download/files/usr/bin/$program" "$tools/bin"
    ;;
selinux-policy)
    [ ! -d "$tools/$program" ] || exit 0
    unpack selinux-policy-default
    bunzip2 "$download"/files/usr/share/selinux/default/*.pp.bz2
    mv "$download/files/usr/share/selinux/default" "$tools/$program"
    ;;
schemathesis)
    python3 -m venv --clear "$tools/venv"
    "$tools/venv/bin/pip" install --quiet --disable-pip-version-check schemathesis==4.1.4
    ln -sf ../venv/bin/schemathesis "$tools/bin"
    ;;
nomad)
    command -v nomad >/dev/null && exit 0
    if ! command -v micromamba >/dev/null; then
        echo "error: Debian has no Nomad; put nomad on PATH, or micromamba to fetch it" >&2
        exit 1
    fi
    micromamba create --quiet --yes --prefix "$tools/nomad" --channel conda-forge nomad
    ln -sf ../nomad/bin/nomad "$tools/bin"
    ;;
cargo-deny)
    version=0.19.0
    # Debian has none. Compiling it takes minutes even unoptimised, so a built one comes first.
    if command -v micromamba >/dev/null && micromamba create --quiet --yes \
        --prefix "$tools/cargo-deny" --channel conda-forge "cargo-deny=$version"; then
        ln -sf ../cargo-deny/bin/cargo-deny "$tools/bin"
    else
        CARGO_PROFILE_DEV_DEBUG=false CARGO_INCREMENTAL=0 "$(dirname "$0")/cargo.sh" install \
            --quiet --debug --locked --force --root "$tools" "cargo-deny@$version"
    fi
    ;;
*)
    echo "error: $program is not a tool that the tests use" >&2
    exit 1
    ;;
esac
