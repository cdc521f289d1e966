#!/bin/sh
# Takes back the line that postinst added.
set -eu
rules=/etc/apparmor.d/local/abstractions/libvirt-qemu
if [ "$1" = purge ] && [ -f "$rules" ]; then
    sed -i '\|^include if exists <abstractions/libvirt-qemu\.d/bellows>$|d' "$rules"
fi
