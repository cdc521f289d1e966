#!/bin/sh
# The service is not enabled, since it cannot start until its dram is set. One that runs is
# restarted, and adopts its VMs.
set -eu
if [ "$1" = configure ] && [ -d /run/systemd/system ]; then
    systemctl daemon-reload || true
    systemctl try-restart bellows.service || true
fi
