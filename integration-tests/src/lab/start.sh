#!/bin/sh
# Prepares the lab, runs /lab/command, and prints its exit status as the last line.
set -e
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /dev/pts
mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
mkswap /dev/vdb >/dev/null
test -c /dev/kvm
test -c /dev/net/tun
# shellcheck source=/dev/null
. /lab/environment
cd /var/tmp
set +e
echo "bellows-lab: ready"
sh /lab/command </dev/null
echo "bellows-lab: exit $?"
