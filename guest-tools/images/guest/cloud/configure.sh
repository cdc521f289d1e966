#!/bin/sh
# Runs in the new root. It gives it its boot loader, and takes away what each VM must have for itself.
echo 'LABEL=root / ext4 defaults 0 1' >/etc/fstab
echo 'datasource_list: [NoCloud, None]' >/etc/cloud/cloud.cfg.d/90-datasource.cfg
echo '{ssh_genkeytypes: [ed25519], locale: false}' >/etc/cloud/cloud.cfg.d/90-quick.cfg
rm -f /etc/ssh/ssh_host_* /etc/hostname /etc/resolv.conf
: >/etc/machine-id

mkdir -p /boot/grub
cat >/boot/grub/grub.cfg <<END
linux /vmlinuz root=LABEL=root ro console=ttyS0 net.ifnames=0
initrd /initrd.img
boot
END
modules='part_gpt ext2 normal linux boot'
# shellcheck disable=SC2086
grub-mkimage -O i386-pc -p '(,gpt3)/boot/grub' -o /boot/grub/core.img biosdisk $modules
# shellcheck disable=SC2086
grub-mkimage -O x86_64-efi -p '(,gpt3)/boot/grub' -o /boot/grub/core.efi $modules
