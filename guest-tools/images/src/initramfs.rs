//! Assembles an initramfs.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::cache::{self, Cache};
use crate::cpio::Archive;
use crate::scratch::Scratch;
use crate::{Kernel, apt};

const WORKLOAD: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bellows-workload"));
const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bellows-guest"));
/// Stands for both in the cache's key, so that a VM's start does not bring them into memory.
const PROGRAMS_KEY: &str = env!("PROGRAMS_KEY");

const VIRTIO_MODULES: [&str; 7] = [
    "virtio_pci",
    "virtio_mmio",
    "virtio_blk",
    "virtio_net",
    "virtio_balloon",
    "virtio_console",
    "virtio_rng",
];

const POWER_BUTTON_MODULES: [&str; 2] = ["button", "evdev"];

/// Drivers that wait for `modprobe`, so that only a guest with their device spends time on them.
const SPARE_MODULES: [&str; 5] = ["virtiofs", "virtio_mem", "nfit", "nd_pmem", "virtio_pmem"];

/// Files in the cache that boot a guest.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Image {
    /// The kernel, a bzImage.
    pub kernel: PathBuf,
    /// The initramfs.
    pub initrd: PathBuf,
}

/// A recipe for an initramfs. It starts with busybox, init, the guest tools and the virtio drivers.
#[derive(Clone, Hash)]
#[must_use]
pub struct Initramfs {
    kernel: Kernel,
    modules: Vec<String>,
    files: BTreeMap<String, (u32, Vec<u8>)>,
}

impl Initramfs {
    /// The default recipe for `kernel`.
    pub fn new(kernel: &Kernel) -> Self {
        Self {
            kernel: kernel.clone(),
            modules: Vec::new(),
            files: BTreeMap::new(),
        }
        .modules(VIRTIO_MODULES)
        .modules(POWER_BUTTON_MODULES)
        // This is where acpid looks when that is pressed.
        .file("/etc/acpi/PWRF/00000080", 0o755, "#!/bin/sh\npoweroff\n")
        .file("/init", 0o755, include_bytes!("../guest/init.sh"))
        .file("/etc/inittab", 0o644, include_bytes!("../guest/inittab"))
        .file("/etc/session", 0o755, include_bytes!("../guest/session.sh"))
    }

    /// Adds modules with their dependencies. Init loads them in this order.
    pub fn modules(mut self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.modules.extend(
            names
                .into_iter()
                .map(|name| name.as_ref().replace('-', "_")),
        );
        self
    }

    /// Adds a file at an absolute path, or replaces the one that is there.
    pub fn file(mut self, path: &str, mode: u32, contents: impl Into<Vec<u8>>) -> Self {
        self.files.insert(path.to_owned(), (mode, contents.into()));
        self
    }

    /// Builds the initramfs, unless the cache has one from the same recipe.
    pub fn build(&self) -> Result<Image> {
        for path in self.files.keys() {
            let plain = |part: &str| !matches!(part, "" | "." | "..") && !part.contains('\0');
            ensure!(
                path.strip_prefix('/')
                    .is_some_and(|path| path.split('/').all(plain)),
                "{path:?} is not a plain absolute path"
            );
        }
        let busybox = apt::find(&apt::unpacked("busybox-static")?, "bin/busybox")?;
        let name = format!("{}.cpio", cache::key((self, SPARE_MODULES, PROGRAMS_KEY)));
        let initrd =
            Cache::locate()?.entry("initrds", &name, "the guest's initrd", |scratch, draft| {
                Ok(fs::write(draft, self.archive(&busybox, scratch)?)?)
            })?;
        Ok(Image {
            kernel: self.kernel.image.clone(),
            initrd,
        })
    }

    fn archive(&self, busybox: &Path, scratch: &Scratch) -> Result<Vec<u8>> {
        let mut archive = Archive::default();
        archive.file("/bin/busybox", 0o755, &fs::read(busybox)?)?;
        archive.symlink("/bin/sh", "busybox")?;

        let folder = format!("/lib/modules/{}", self.kernel.release);
        let mut modules = self.kernel.modules(&self.modules, scratch)?;
        let load_order: String = modules
            .iter()
            .map(|module| format!("{}\n", module.name))
            .collect();
        archive.file("/etc/modules", 0o644, load_order.as_bytes())?;
        self.kernel
            .add_available(&SPARE_MODULES, scratch, &mut modules)?;
        let mut dependencies = String::new();
        for module in &modules {
            archive.file(
                &format!("{folder}/{}.ko", module.name),
                0o644,
                &module.contents,
            )?;
            let needs: String = module
                .needs
                .iter()
                .map(|name| format!(" {name}.ko"))
                .collect();
            dependencies += &format!("{}.ko:{needs}\n", module.name);
        }
        archive.file(
            &format!("{folder}/modules.dep"),
            0o644,
            dependencies.as_bytes(),
        )?;

        for (path, program) in [
            ("/bin/bellows-workload", WORKLOAD),
            ("/bin/bellows-guest", AGENT),
        ] {
            if !self.files.contains_key(path) {
                archive.file(path, 0o755, program)?;
            }
        }
        for (path, (mode, contents)) in &self.files {
            archive.file(path, *mode, contents)?;
        }
        archive.finish()
    }
}
