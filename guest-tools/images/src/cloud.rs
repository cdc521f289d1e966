//! A disk like a distribution's cloud image.

use std::path::PathBuf;

use anyhow::Result;

use crate::{DEFAULT_KERNEL_PACKAGE, bootstrap};

const PACKAGES: &str = "systemd-sysv,dbus,udev,ifupdown,isc-dhcp-client,cloud-init,openssh-server,\
    e2fsprogs,sudo,grub-pc-bin,grub-efi-amd64-bin";

/// A read-only qcow2 image of the host's Debian release, with cloud-init and an SSH server. GRUB boots
/// it under a BIOS and under UEFI. It is built on first use.
pub fn cloud_image() -> Result<PathBuf> {
    let script = include_str!("../guest/cloud/configure.sh").replace('\'', r"'\''");
    let options = [
        format!("--include={DEFAULT_KERNEL_PACKAGE},{PACKAGES}"),
        format!(r#"--customize-hook=chroot "$1" sh -ec '{script}'"#),
    ];
    let partition = include_str!("../guest/cloud/partition.sh");
    bootstrap::disk("cloud", "the Debian cloud image", &options, partition)
}
