//! A guest's RAM file. Only the pin test maps it: reading a hole through a mapping would allocate
//! it, and a page with a second mapping cannot be tracked.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use bellows_compressor::Page;
use bellows_policy::PAGE_BYTES;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};

pub(crate) struct Ram(pub File);

pub(crate) fn offset(page: u32) -> u64 {
    u64::from(page) * PAGE_BYTES
}

/// A memfd of `bytes` whose size cannot change.
pub(crate) fn sealed_memfd(name: &str, bytes: u64) -> io::Result<File> {
    let flags = MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING;
    let file = File::from(memfd_create(name, flags)?);
    file.set_len(bytes)?;
    let seals = SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    fcntl(&file, FcntlArg::F_ADD_SEALS(seals))?;
    Ok(file)
}

pub(crate) fn punch(file: &File, bytes: Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    loop {
        match fallocate(
            file,
            flags,
            bytes.start.cast_signed(),
            (bytes.end - bytes.start).cast_signed(),
        ) {
            Err(Errno::EINTR) => {}
            done => return Ok(done?),
        }
    }
}

impl Ram {
    /// Holes read as zeros, and stay holes.
    pub fn read(&self, first: u32, pages: &mut [Page]) -> io::Result<()> {
        self.0
            .read_exact_at(pages.as_flattened_mut(), offset(first))
    }

    pub fn punch(&self, pages: Range<u32>) -> io::Result<()> {
        punch(&self.0, offset(pages.start)..offset(pages.end))
    }

    /// How many pages the kernel holds for the file.
    pub fn resident_pages(&self) -> io::Result<u32> {
        Ok((self.0.metadata()?.blocks() * 512 / PAGE_BYTES) as u32)
    }

    /// The first resident page at or after `page`.
    pub fn next_resident(&self, page: u32) -> io::Result<Option<u32>> {
        self.seek(page, Whence::SeekData)
    }

    /// The first run of resident pages at or after `page`. It takes time in proportion to the run.
    pub fn next_resident_run(&self, page: u32) -> io::Result<Option<Range<u32>>> {
        let Some(start) = self.next_resident(page)? else {
            return Ok(None);
        };
        Ok(self.seek(start, Whence::SeekHole)?.map(|end| start..end))
    }

    fn seek(&self, page: u32, whence: Whence) -> io::Result<Option<u32>> {
        match lseek(&self.0, offset(page).cast_signed(), whence) {
            Ok(found) => Ok(Some((found.cast_unsigned() / PAGE_BYTES) as u32)),
            Err(Errno::ENXIO) => Ok(None),
            Err(errno) => Err(errno.into()),
        }
    }
}
