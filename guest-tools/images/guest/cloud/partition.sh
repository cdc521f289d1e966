#!/bin/sh
# Makes the qcow2 image "entry" of the folder "root". It mounts nothing, and so needs no privilege.
truncate -s 4G raw
sfdisk -q raw <<END
label: gpt
start=1MiB, size=1MiB, type=21686148-6449-6E6F-744E-656564454649
start=2MiB, size=14MiB, type=uefi
start=16MiB, size=4064MiB, type=linux
END
mkfs.ext4 -q -L root -E offset=$((16 << 20)) -d root raw 4064M

# put OFFSET writes its input there.
put() { dd of=raw seek="$1" oflag=seek_bytes conv=notrunc status=none; }

# The boot sector loads the start of GRUB from sector 2048, and that loads the rest from 2049.
head -c 440 root/usr/lib/grub/i386-pc/boot.img | put 0
printf '\000\010' | put 92
put $((1 << 20)) <root/boot/grub/core.img
printf '\001\010' | put $(((1 << 20) + 500))

truncate -s 14M esp
mformat -i esp ::
mmd -i esp ::EFI ::EFI/BOOT
mcopy -i esp root/boot/grub/core.efi ::EFI/BOOT/BOOTX64.EFI
put $((2 << 20)) <esp

qemu-img convert -f raw -O qcow2 raw entry
