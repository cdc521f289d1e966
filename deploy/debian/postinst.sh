#!/bin/sh
set -eu
[ "$1" = configure ] || exit 0

# Debian 12's libvirt does not read abstractions/libvirt-qemu.d, only this file, which it leaves
# alone if it is installed later. A line that has been commented out stays so.
rules=/etc/apparmor.d/local/abstractions/libvirt-qemu
if ! grep -qs 'libvirt-qemu\.d/bellows' "$rules"; then
    mkdir -p "${rules%/*}"
    [ ! -s "$rules" ] || [ -z "$(tail -c 1 "$rules")" ] || echo >>"$rules"
    echo 'include if exists <abstractions/libvirt-qemu.d/bellows>' >>"$rules"
fi

# The service is not enabled, since it cannot start until its dram is set. One that runs is
# restarted, and adopts its VMs.
if [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart bellows.service || true
fi
