//! The lab's root disk, made from files of the host.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::MIB;
use crate::programs::{self, output};

const DISK_BYTES: u64 = 4096 * MIB;

/// A folder that becomes the root file system.
pub(super) struct Root(PathBuf);

impl Root {
    pub fn create(folder: PathBuf) -> Result<Self> {
        for part in ["bin", "var/tmp"] {
            fs::create_dir_all(folder.join(part))?;
        }
        // The image's init links /bin/busybox.
        symlink("busybox", folder.join("bin/sh"))?;
        Ok(Self(folder))
    }

    /// Where the lab's absolute `path` is for now. Its folder exists on return.
    fn place(&self, path: &Path) -> Result<PathBuf> {
        let place = self.0.join(path.strip_prefix("/")?);
        fs::create_dir_all(place.parent().context("the root is no file")?)?;
        Ok(place)
    }

    pub fn write(&self, path: &str, contents: &str) -> Result<()> {
        Ok(fs::write(self.place(path.as_ref())?, contents)?)
    }

    fn copy(&self, from: &Path, to: &Path) -> Result<()> {
        let place = self.place(to)?;
        if !place.exists() {
            fs::copy(from, place).with_context(|| format!("cannot copy {from:?}"))?;
        }
        Ok(())
    }

    /// Puts a program on the lab's `PATH`, with its shared libraries.
    pub fn install(&self, name: &str, program: &Path) -> Result<()> {
        self.copy_tree(program, &Path::new("/usr/bin").join(name))
    }

    /// Copies a file or a folder, with the shared libraries of the programs and modules in it. A
    /// file that is there already stays.
    pub fn copy_tree(&self, from: &Path, to: &Path) -> Result<()> {
        if from.is_dir() {
            fs::create_dir_all(self.place(to)?)?;
            return fs::read_dir(from)?.try_for_each(|entry| {
                let name = entry?.file_name();
                self.copy_tree(&from.join(&name), &to.join(&name))
            });
        }
        self.copy(from, to)?;
        let is_executable = from.metadata()?.mode() & 0o100 != 0;
        if is_executable || from.extension().is_some_and(|extension| extension == "so") {
            self.copy_libraries(from)?;
        }
        Ok(())
    }

    fn copy_libraries(&self, program: &Path) -> Result<()> {
        // ldd fails on a static program, and then lists nothing.
        let listing = Command::new("ldd").arg(program).output();
        let listing = String::from_utf8(listing.context("cannot run ldd")?.stdout)?;
        for library in listing.split_whitespace().filter(|w| w.starts_with('/')) {
            self.copy(library.as_ref(), library.as_ref())?;
        }
        Ok(())
    }

    /// Copies what the cache needs to find the default image, and returns the cache's folder.
    /// An initrd is named after its kernel's path, so each file keeps the path it has on the host.
    pub fn cache_default_image(&self) -> Result<PathBuf> {
        let image = bellows_images::default_image()?;
        let above = |path: &Path, levels| {
            let folder = path.ancestors().nth(levels).map(Path::to_owned);
            folder.with_context(|| format!("{path:?} is not in an image cache"))
        };
        let package = above(&image.kernel, 2)?;
        self.copy(&image.initrd, &image.initrd)?;
        self.copy_package(&package)?;
        self.copy_package(&package.with_file_name("busybox-static"))?;
        above(&image.initrd, 3)
    }

    /// Leaves out the modules, which are large and already in the initrd.
    fn copy_package(&self, folder: &Path) -> Result<()> {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let (path, kind) = (entry.path(), entry.file_type()?);
            if kind.is_dir() && entry.file_name() != "kernel" {
                self.copy_package(&path)?;
            } else if kind.is_file() {
                self.copy(&path, &path)?;
            }
        }
        Ok(())
    }

    pub fn into_disk(self, disk: &Path) -> Result<()> {
        File::create(disk)?.set_len(DISK_BYTES)?;
        output(
            Command::new(programs::require("mkfs.ext4")?)
                .args(["-q", "-O", "^has_journal", "-d"])
                .args([&self.0, disk]),
        )?;
        Ok(fs::remove_dir_all(self.0)?)
    }
}
