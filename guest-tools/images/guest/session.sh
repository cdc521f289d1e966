#!/bin/sh
# Runs the command from the kernel command line and powers off, or else gives a shell.
export HOME=/ PATH=/usr/sbin:/usr/bin:/sbin:/bin:/opt/bellows
root=/
[ -d /disk ] && root=/disk

echo "bellows-guest: ready"
[ -s /run/command ] || exec chroot "$root" /bin/sh

# Ctrl-C ends the command but not this script, which init would start again.
trap : INT QUIT
chroot "$root" /bin/sh -c "$(cat /run/command)"
echo "bellows-guest: exit $?"
# Setting the terminal's modes waits until its output has been sent.
stty echo
poweroff -f
