//! The state of a guest that has not run since it was saved or restored.
//!
//! QEMU cannot save such a guest: it refuses, or aborts over disks that it has given up. So each
//! state passes through this memfd, and stays until the guest runs. The memfd is one of the VMM's
//! handles, so the next daemon has it too.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};

use super::header::Header;

pub struct StateFile(File);

impl From<OwnedFd> for StateFile {
    fn from(handle: OwnedFd) -> Self {
        Self(handle.into())
    }
}

impl StateFile {
    pub fn new() -> Result<Self> {
        Ok(memfd_create("qemu-state", MemfdFlags::CLOEXEC)?.into())
    }

    /// One with `header`, and the stream that begins at `offset` in `saved`.
    pub fn holding(header: &Header, saved: &File, offset: u64) -> Result<Self> {
        let file = Self::new()?;
        let bytes = io::copy(&mut reopen(saved, offset)?, &mut file.begin(header)?)?;
        ensure!(bytes > 0, "the saved state is cut short");
        Ok(file)
    }

    pub fn handle(&self) -> io::Result<OwnedFd> {
        Ok(self.0.try_clone()?.into())
    }

    /// Replaces all with `header`, and returns where QEMU is to write.
    pub fn begin(&self, header: &Header) -> Result<File> {
        let bytes = header.to_bytes()?;
        self.clear()?;
        self.0.write_all_at(&bytes, 0)?;
        reopen(&self.0, bytes.len() as u64)
    }

    /// Returns the header, and where QEMU is to read.
    pub fn open(&self) -> Result<(Header, File)> {
        let (header, offset) = Header::read(&self.0)?;
        Ok((header, reopen(&self.0, offset)?))
    }

    /// Whether anything follows the header.
    pub fn has_stream(&self) -> bool {
        let length = self.0.metadata().map_or(0, |it| it.len());
        Header::read(&self.0).is_ok_and(|(_, offset)| offset < length)
    }

    pub fn copy_to(&self, target: &mut File) -> Result<()> {
        io::copy(&mut reopen(&self.0, 0)?, target).context("cannot copy QEMU's state")?;
        Ok(())
    }

    pub fn clear(&self) -> io::Result<()> {
        self.0.set_len(0)
    }
}

/// A duplicate would share its position with every other holder, such as the next clone.
fn reopen(file: &File, offset: u64) -> Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let file = File::options().read(true).write(true).open(path);
    let mut file = file.context("cannot open QEMU's state")?;
    file.seek(SeekFrom::Start(offset))?;
    Ok(file)
}
