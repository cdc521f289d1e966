#!/bin/sh
# Runs the demo as installed from the package $1, and from this repository's last commit by its git
# URL. Each goes in a folder of its own with an empty image cache, and the host stays as it is.
set -eu
package=$(realpath "$1")
scripts=$(realpath "$(dirname "$0")")
work=$(mktemp -d "${BELLOWS_TEST_DIR:-/var/tmp}/bellows-test-XXXXXX")
trap '"$scripts/as-root.sh" rm -rf "$work"' EXIT
trap 'exit 130' INT TERM

demo() {
    (cd "$work" && "$scripts/as-root.sh" env BELLOWS_CACHE_DIR="$1/images" "$1/bin/bellows" demo)
}

dpkg-deb --extract "$package" "$work/deb"
for file in bin/bellows-qemu lib/systemd/system/bellows.service lib/bellows/guest/bellows-guest \
    share/man/man1/bellows.1.gz share/man/man1/bellows-wrap.1.gz \
    share/bash-completion/completions/bellows ../etc/bellows/bellows.toml \
    ../etc/apparmor.d/abstractions/libvirt-qemu.d/bellows; do
    [ -s "$work/deb/usr/$file" ] || { echo "error: the package lacks usr/$file" >&2 && exit 1; }
done
demo "$work/deb/usr"

# A cargo home of its own keeps the clone out of the user's, and shares its downloads and settings.
home=${CARGO_HOME:-$HOME/.cargo}
mkdir "$work/home"
for shared in bin registry config config.toml; do
    [ ! -e "$home/$shared" ] || ln -s "$home/$shared" "$work/home"
done
CARGO_HOME=$work/home "$scripts/cargo.sh" install --locked --root "$work/git" \
    --git "file://${scripts%/*}" bellows
rm -r "${work:?}/home"
demo "$work/git"
