//! QEMU as an operator would run it without Bellows.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use bellows_integration_tests::{MIB, Vmm};

/// A guest with plain anonymous memory, direct disks, and a balloon that reports free pages. It is
/// on hardware KVM where there is that, as under Bellows, and emulated elsewhere.
pub fn qemu(
    memory: u64,
    kernel: &Path,
    initrd: &Path,
    cmdline: &str,
    disks: &[&Path],
) -> Result<Command> {
    let mut command = Command::new(bellows_integration_tests::qemu()?);
    command.args(match Vmm::for_linux() {
        Vmm::Qemu => ["-accel", "tcg,tb-size=64", "-cpu", "max,la57=off"],
        _ => ["-accel", "kvm", "-cpu", "host"],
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
        command.arg("-drive").arg(drive(disk));
    }
    Ok(command)
}

/// The value of `-drive` for a direct disk.
pub fn drive(disk: &Path) -> String {
    let file = disk.to_string_lossy().replace(',', ",,");
    format!("file={file},format=raw,if=virtio,cache=none,aio=native")
}
