//! Builds and caches guest images.
//!
//! Images are made from the packages that the host's apt sources offer, so the first build needs
//! Debian and a network; later ones need neither. Nothing is installed on the host. Any number of
//! threads and processes may ask for an image at once. `docs/internals/guests.md` describes
//! the guests.

mod apt;
mod bootstrap;
mod cache;
mod cloud;
mod cpio;
mod database;
mod initramfs;
mod kernel;
mod scratch;

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::cache::Cache;

pub use cloud::cloud_image;
pub use database::{DatabaseImage, database_image, database_image_with};
pub use initramfs::{Image, Initramfs};
pub use kernel::Kernel;

/// The line that init prints before it starts the shell or the command.
pub const READY_MARKER: &str = "bellows-guest: ready";

/// The start of the line that init prints when the command ends. Its exit status follows.
pub const EXIT_MARKER: &str = "bellows-guest: exit ";

const DEFAULT_KERNEL_PACKAGE: &str = "linux-image-cloud-amd64";

/// Debian's cloud kernel with busybox and the workload, built on first use.
pub fn default_image() -> Result<Image> {
    Initramfs::new(&Kernel::from_package(DEFAULT_KERNEL_PACKAGE)?).build()
}

/// A folder in the cache with the files of a Debian package, fetched on first use.
pub fn unpacked_package(package: &str) -> Result<PathBuf> {
    apt::unpacked(package)
}

/// The bare-metal guest, an ELF kernel with a PVH entry. It needs no initrd, apt or network.
pub fn bare_image() -> Result<PathBuf> {
    const KERNEL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bellows-bare"));
    let name = format!("{}.elf", cache::key(KERNEL));
    Cache::locate()?.entry("bare", &name, "the bare guest", |_, draft| {
        Ok(fs::write(draft, KERNEL)?)
    })
}
