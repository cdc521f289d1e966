//! A snapshot that a VM can be started from.

use std::fs::File;
use std::io::{Seek, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use bellows_api::Mac;
use bellows_compressor::snapshot::{Attachment, Index};
use bellows_policy::PAGE_BYTES;
use rustix::fs::{MemfdFlags, memfd_create};

/// What a VM is to the one that its snapshot was taken of.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Kinship {
    /// That very VM, which has not run since. Its guest is told nothing.
    Same,
    /// It goes back in time, so its guest gets a new generation id and new entropy.
    Restored,
    /// One of many. Its guest also gets its name, and for each card's old address the new one.
    Clone(Vec<(Mac, Mac)>),
}

/// An open file whose two ends and directory are sound. An error speaks of it as "it".
pub struct Snapshot {
    file: File,
    index: Index,
}

impl Snapshot {
    /// Reads little of it, and that past the page cache where its file system can.
    pub fn open(path: &Path) -> Result<Self> {
        // Opening a FIFO would hang.
        ensure!(path.metadata()?.is_file(), "it is not a file");
        let open = |flags| File::options().read(true).custom_flags(flags).open(path);
        let file = match open(libc::O_DIRECT) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => open(0),
            opened => opened,
        }?;
        let index = Index::open(&file)?;
        Ok(Self { file, index })
    }

    /// What it was [finished](crate::Unfinished::finish) with.
    pub fn manifest(&self) -> Result<Vec<u8>> {
        Ok(self.index.attachment(&self.file, Attachment::Manifest)?)
    }

    /// The size of its guest's memory.
    pub fn memory_bytes(&self) -> u64 {
        u64::from(self.index.pages()) * PAGE_BYTES
    }

    /// Its own size.
    pub fn file_bytes(&self) -> u64 {
        self.index.file_bytes()
    }

    /// Checks every byte of it, and tells `progress` how many that has been so far.
    pub fn verify(&self, progress: impl FnMut(u64)) -> Result<()> {
        Ok(self.index.verify(&self.file, progress)?)
    }

    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    /// What its VMM saved, in a memfd.
    pub(crate) fn device_state(&self) -> Result<File> {
        let mut state = File::from(memfd_create("vm-devices", MemfdFlags::CLOEXEC)?);
        state.write_all(&self.index.attachment(&self.file, Attachment::Devices)?)?;
        state.rewind()?;
        Ok(state)
    }
}
