#!/bin/sh
# Builds the Debian package from the release programs in cargo's folder $1, and prints its path.
set -eu
umask 022
target=$1
cd "$(dirname "$0")/.."
bellows=$target/release/bellows
version=$("$bellows" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
root=$work/root
share=$root/usr/share
doc=$share/doc/bellows

install -Ds "$bellows" "$root/usr/bin/bellows"
ln -s bellows "$root/usr/bin/bellows-qemu"
install -Dm644 -t "$root/usr/lib/systemd/system" deploy/debian/*.service
install -Dm644 deploy/debian/bellows.toml "$root/etc/bellows/bellows.toml"
rules=/etc/apparmor.d/abstractions/libvirt-qemu.d/bellows
install -Dm644 deploy/apparmor/bellows "$root$rules"
install -Dst "$root/usr/lib/bellows/guest" "$target/x86_64-unknown-linux-gnu/release/bellows-guest"
install -m644 guest-tools/agent/bellows-guest.service "$root/usr/lib/bellows/guest"

mkdir -p "$share/man/man1"
"$bellows" man "$share/man/man1"
gzip -9n "$share"/man/man1/*
ln -s bellows-wrap.1.gz "$share/man/man1/bellows-qemu.1.gz"
for entry in bash:bash-completion/completions/bellows zsh:zsh/vendor-completions/_bellows \
    fish:fish/vendor_completions.d/bellows.fish; do
    "$bellows" completions "${entry%%:*}" >"$work/script"
    install -Dm644 "$work/script" "$share/${entry#*:}"
done

# The manual's links lead to these.
install -Dm644 LICENSE "$doc/copyright"
ln -s copyright "$doc/LICENSE"
cp -r --no-preserve=mode --parents ./*.md docs deploy/apparmor deploy/grafana deploy/libvirt \
    deploy/nomad deploy/prometheus deploy/selinux "$doc"

# dpkg-shlibdeps wants to be in a source package, and reads nothing of it.
install -D /dev/null "$work/debian/control"
libraries=$(cd "$work" && dpkg-shlibdeps -O root/usr/bin/bellows 2>/dev/null)
size=$(du -sk "$root" | cut -f1)
sums=$(cd "$root" && find usr -type f -exec md5sum {} +)
for script in postinst prerm postrm; do
    install -D "deploy/debian/$script.sh" "$root/DEBIAN/$script"
done
echo "$sums" >"$root/DEBIAN/md5sums"
printf '%s\n' /etc/bellows/bellows.toml "$rules" >"$root/DEBIAN/conffiles"
sed -e "s/@VERSION@/$version/" -e "s/@SIZE@/$size/" -e "s/@LIBRARIES@/${libraries#*=}/" \
    deploy/debian/control >"$root/DEBIAN/control"

package=$target/debian/bellows_${version}_amd64.deb
mkdir -p "${package%/*}"
dpkg-deb --root-owner-group --build "$root" "$package" >&2
echo "$package"
