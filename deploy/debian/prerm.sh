#!/bin/sh
# VMs run on under their pagers, and the state directory stays for a later daemon.
set -eu
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
    systemctl disable --now bellows.service || true
fi
