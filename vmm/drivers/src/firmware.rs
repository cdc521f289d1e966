//! Finds the host's UEFI firmware.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// Where distributions put OVMF as one file, and how to get it.
pub const FOR_QEMU: (&[&str], &str) = (
    &[
        "/usr/share/ovmf/OVMF.fd",
        "/usr/share/edk2/ovmf/OVMF.stateless.fd",
        "/usr/share/edk2/x64/OVMF.4m.fd",
    ],
    "install OVMF (Debian: ovmf)",
);
/// The same for Cloud Hypervisor's two.
pub const FOR_CLOUD_HYPERVISOR: (&[&str], &str) = (
    &[
        "/usr/share/cloud-hypervisor/CLOUDHV.fd",
        "/usr/share/cloud-hypervisor/hypervisor-fw",
    ],
    "put CLOUDHV.fd or hypervisor-fw in /usr/share/cloud-hypervisor",
);

/// The first that exists.
pub fn find((places, advice): (&[&str], &str)) -> Result<PathBuf> {
    let found = places.iter().map(Path::new).find(|path| path.is_file());
    (found.map(Path::to_owned))
        .with_context(|| format!("found no UEFI firmware; {advice}, or give --firmware FILE"))
}
