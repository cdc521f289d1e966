//! The files that make the lab a libvirt host with AppArmor.

use std::path::{Path, PathBuf};

use anyhow::Result;
use bellows_images::unpacked_package;

/// libvirtd's profile is attached to its path, and it finds the rest by theirs.
const INSTALLED: [&str; 5] = [
    "/usr/sbin/libvirtd",
    "/usr/lib/libvirt/virt-aa-helper",
    "/usr/lib/x86_64-linux-gnu/libvirt/connection-driver/libvirt_driver_qemu.so",
    "/usr/share/libvirt/cpu_map",
    // libvirt asks QEMU about emulation too.
    "/usr/lib/x86_64-linux-gnu/qemu/accel-tcg-x86_64.so",
];
const PARSERS: [&str; 2] = ["sbin/apparmor_parser", "usr/sbin/apparmor_parser"];
const POLICY: [&str; 3] = [
    "etc/apparmor",
    "etc/apparmor.d",
    "usr/share/apparmor-features",
];

/// Each file or folder, with its path in the lab. The packages with AppArmor's files are only
/// unpacked, since installing them would load profiles on the host.
pub(super) fn files() -> Result<Vec<(PathBuf, PathBuf)>> {
    let root = Path::new("/");
    let apparmor = unpacked_package("apparmor")?;
    let profiles = unpacked_package("libvirt-daemon-system")?;
    let mut files = Vec::from(INSTALLED.map(|path| (path.into(), path.into())));
    for parser in PARSERS {
        files.extend(PARSERS.map(|place| (apparmor.join(parser), root.join(place))));
    }
    // Debian 13 has libvirt's profiles in the packages that the host has.
    for source in [&apparmor, &profiles, root] {
        files.extend(POLICY.map(|folder| (source.join(folder), root.join(folder))));
    }
    // No release has them all.
    files.retain(|(from, _)| from.exists());
    Ok(files)
}
