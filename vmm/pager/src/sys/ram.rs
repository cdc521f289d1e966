//! A guest's RAM file. Only the pin test maps it: reading a hole through a mapping would allocate
//! it, and a page with a second mapping cannot be tracked.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use bellows_compressor::Page;
use bellows_policy::PAGE_BYTES;
use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, retry_on_intr};

use crate::units::{bytes, narrow};

pub(crate) struct Ram(pub File);

/// A memfd of `bytes` whose size cannot change.
pub(crate) fn sealed_memfd(name: &str, bytes: u64) -> io::Result<File> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = File::from(fs::memfd_create(name, flags)?);
    file.set_len(bytes)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

pub(crate) fn punch(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    let punch = || fs::fallocate(file, flags, bytes.start, bytes.end - bytes.start);
    Ok(retry_on_intr(punch)?)
}

impl Ram {
    /// Holes read as zeros, and stay holes.
    pub fn read(&self, first: u32, pages: &mut [Page]) -> io::Result<()> {
        self.0.read_exact_at(pages.as_flattened_mut(), bytes(first))
    }

    pub fn punch(&self, pages: Range<u32>) -> io::Result<()> {
        punch(&self.0, bytes(pages.start)..bytes(pages.end))
    }

    /// How many pages the kernel holds for the file.
    pub fn resident_pages(&self) -> io::Result<u32> {
        Ok(narrow(self.0.metadata()?.blocks() * 512 / PAGE_BYTES))
    }

    /// The first resident page at or after `page`.
    pub fn next_resident(&self, page: u32) -> io::Result<Option<u32>> {
        self.seek(SeekFrom::Data(bytes(page)))
    }

    /// The first run of resident pages at or after `page`. It takes time in proportion to the run.
    pub fn next_resident_run(&self, page: u32) -> io::Result<Option<Range<u32>>> {
        let Some(start) = self.next_resident(page)? else {
            return Ok(None);
        };
        let end = self.seek(SeekFrom::Hole(bytes(start)))?;
        Ok(end.map(|end| start..end))
    }

    fn seek(&self, to: SeekFrom) -> io::Result<Option<u32>> {
        match fs::seek(&self.0, to) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(narrow(found? / PAGE_BYTES))),
        }
    }
}
