#!/bin/sh
# Compiles the SELinux module, and links it with Debian's policy, which is kept in the folder $1.
# Nothing is loaded.
set -eu
tools=$1
scripts=$(realpath "$(dirname "$0")")
"$scripts/install-deps.sh" selinux-policy-dev bzip2
"$scripts/install-tool.sh" "$tools" selinux-policy
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp "$scripts"/../deploy/selinux/bellows.* "$work"
make -s -C "$work" -f /usr/share/selinux/devel/Makefile NAME=default bellows.pp
cd "$tools/selinux-policy"
# The base comes first.
set -- base.pp
for module in *.pp; do
    [ "$module" = base.pp ] || set -- "$@" "$module"
done
semodule_link -o "$work/linked" "$@" "$work/bellows.pp" >/dev/null
