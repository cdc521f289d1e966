//! A file system of its own that a test can fill, in a mount namespace that ends with its thread.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use nix::fcntl::{FallocateFlags, fallocate};
use tempfile::TempDir;

use crate::namespace::private_mounts;
use crate::programs::{output, require};
use crate::{MIB, PAGE, Skip, SlowDisk, scratch};

/// An ext4 file system on a loop device. Only what this thread starts can see it.
pub struct SmallDisk {
    path: PathBuf,
    _dir: TempDir,
}

impl SmallDisk {
    /// Fails with [`Skip`] where there can be no such mount.
    pub fn mount(bytes: u64) -> Result<Self> {
        let dir = scratch()?;
        let image = dir.path().join("image");
        Self::format(&image, bytes)?;
        Self::mount_image(&image, dir)
    }

    /// One on a disk whose reads can be made slow. Its writes do not wait for them.
    pub fn on_slow_disk(bytes: u64) -> Result<(Self, SlowDisk)> {
        let dir = scratch()?;
        let image = dir.path().join("image");
        Self::format(&image, bytes)?;
        let slow = SlowDisk::mount(fs::read(image)?)?;
        let disk = Self::mount_image(&slow.path(), dir)?;
        let mut find = Command::new("findmnt");
        let device = output(find.args(["-no", "SOURCE"]).arg(disk.path()))?;
        output(Command::new(require("losetup")?).args(["--direct-io=on", device.trim()]))?;
        Ok((disk, slow))
    }

    fn format(image: &Path, bytes: u64) -> Result<()> {
        File::create(image)?.set_len(bytes)?;
        let mut format = Command::new(require("mkfs.ext4")?);
        output(format.args(["-q", "-b", "4096", "-m", "0"]).arg(image)).map(drop)
    }

    fn mount_image(image: &Path, dir: TempDir) -> Result<Self> {
        let path = dir.path().join("disk");
        fs::create_dir(&path)?;
        private_mounts()?;
        output(Command::new("mount").arg("-oloop").args([image, &path]))
            .map_err(|error| Skip(format!("cannot mount a loop device: {error}")))?;
        ensure!(path.metadata()?.dev() != dir.path().metadata()?.dev());
        Ok(Self { path, _dir: dir })
    }

    /// Where it is mounted.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Takes all the space that is free.
    pub fn fill(&self) -> Result<()> {
        let ballast = File::create(self.path.join("ballast"))?;
        let mut end = 0;
        for step in [MIB, PAGE].map(u64::cast_signed) {
            while fallocate(&ballast, FallocateFlags::empty(), end, step).is_ok() {
                end += step;
            }
        }
        Ok(())
    }

    /// Gives that space back.
    pub fn empty(&self) -> Result<()> {
        Ok(fs::remove_file(self.path.join("ballast"))?)
    }
}

impl Drop for SmallDisk {
    fn drop(&mut self) {
        let _ = output(Command::new("umount").arg("--lazy").arg(&self.path));
    }
}
