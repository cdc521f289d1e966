//! QEMU as an operator would run it without Bellows.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bellows_integration_tests::{MIB, swap_device};

/// A guest with plain anonymous memory, direct disks, and a balloon that reports free pages. It is
/// on KVM in the lab, and emulated elsewhere.
pub fn qemu(
    memory: u64,
    kernel: &Path,
    initrd: &Path,
    cmdline: &str,
    disks: &[&Path],
) -> Result<Command> {
    let mut command = Command::new(bellows_integration_tests::qemu()?);
    command.args(match swap_device() {
        Some(_) => ["-accel", "kvm", "-cpu", "host"],
        None => ["-accel", "tcg,tb-size=64", "-cpu", "max,la57=off"],
    });
    command
        .args(["-nodefaults", "-no-reboot", "-display", "none"])
        .args(["-machine", "q35,sata=off,smbus=off,vmport=off"])
        .args(["-m", &format!("{}M", memory / MIB), "-serial", "stdio"])
        .args(["-device", "virtio-rng-pci", "-device"])
        .arg("virtio-balloon-pci,deflate-on-oom=on,free-page-reporting=on")
        .args(["-append", &format!("{cmdline} bellows.agent=off")]);
    command.arg("-kernel").arg(kernel);
    command.arg("-initrd").arg(initrd);
    for disk in disks {
        let file = disk.to_string_lossy().replace(',', ",,");
        command.arg("-drive");
        command.arg(format!(
            "file={file},format=raw,if=virtio,cache=none,aio=native"
        ));
    }
    Ok(command)
}
