#!/bin/sh
# The guest's first process. It prepares the machine, then hands over to busybox's init, which
# starts /etc/session and answers poweroff and reboot.
export PATH=/bin

fail() {
    echo "bellows-guest: error: $*"
    poweroff -f
}

mount_system() {
    mkdir -p "$1/proc" "$1/sys" "$1/dev" "$1/tmp" "$1/run" &&
        mount -t proc proc "$1/proc" &&
        mount -t sysfs sysfs "$1/sys" &&
        mount -t devtmpfs devtmpfs "$1/dev" &&
        mkdir -p /dev/shm &&
        mount -t tmpfs tmpfs "$1/dev/shm" &&
        mount -t tmpfs tmpfs "$1/tmp"
}

# Sets $value to the value of the kernel parameter $1, which may be in double quotes.
parameter() {
    case $cmdline in
    *" $1=\""*) value=${cmdline##*" $1=\""} && value=${value%%\"*} ;;
    *" $1="*) value=${cmdline##*" $1="} && value=${value%% *} ;;
    *) value= ;;
    esac
}

/bin/busybox --install -s /bin
mount_system "" || fail "cannot mount the system folders"
read -r cmdline </proc/cmdline
cmdline=" $cmdline"
ip link set lo up

parameter bellows.balloon
case $value in
off) skip=virtio_balloon ;;
on | "") skip= ;;
*) fail "bellows.balloon is on or off, not $value" ;;
esac
while read -r module; do
    # A module may refuse this machine, and the guest may not need it.
    [ "$module" = "$skip" ] || insmod /lib/modules/*/"$module.ko"
done </etc/modules

acpid -l /dev/null -p /run/acpid.pid

# The agent drops page cache through it.
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mkdir /run/bellows-guest
parameter bellows.agent
case $value in
off) ;;
on | "") setsid bellows-guest agent </dev/null >/run/bellows-guest/log 2>&1 & ;;
*) fail "bellows.agent is on or off, not $value" ;;
esac

parameter bellows.root
if [ -n "$value" ]; then
    mkdir /disk
    mount -t ext4 -o noatime "$value" /disk || fail "cannot mount $value"
    mount_system /disk || fail "cannot mount the system folders on $value"
    # This puts the workload, poweroff and the rest of /bin at the end of the path.
    mkdir -p /disk/opt/bellows /disk/run/bellows-guest
    mount -o bind /bin /disk/opt/bellows
    mount -o bind /run/bellows-guest /disk/run/bellows-guest
    [ -e /disk/bin/busybox ] || ln -sf /opt/bellows/busybox /disk/bin/busybox
fi

parameter bellows.run
printf %s "$value" >/run/command
exec /bin/init
