//! A shared mapping of a memfd, and the system calls on it.

use std::fs::File;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering, compiler_fence};

use memmap2::{Advice, MmapMut, UncheckedAdvice};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::error::failed_to;
use crate::{Error, Result};

/// A whole file, mapped in small pages and left out of core dumps.
///
/// Pages are allocated only by writing here. `write` and `fallocate` ignore the mapping's advice,
/// and take huge pages where `shmem_enabled` says so.
pub(crate) struct Mapping(MmapMut);

impl Mapping {
    pub fn new(file: &File) -> Result<Self> {
        // SAFETY: a store is the only writer of its files, and they are sealed against shrinking.
        let map = unsafe { MmapMut::map_mut(file) }.map_err(failed_to("map the store"))?;
        match map.advise(Advice::NoHugePage) {
            // A kernel built without huge pages does not know this advice.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => {}
            other => other.map_err(failed_to("keep huge pages out of the store"))?,
        }
        map.advise(Advice::DontDump)
            .map_err(failed_to("keep the store out of core dumps"))?;
        Ok(Self(map))
    }

    /// Reading a hole allocates it, so callers index only what they know to be backed.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }

    /// Replaces the aligned word at `offset` in one store, after every earlier write and before
    /// every later one.
    pub fn publish(&mut self, offset: usize, value: u64) {
        let word = self.0[offset..offset + 8].as_mut_ptr().cast::<u64>();
        assert!(word.is_aligned());
        // SAFETY: the word is in bounds and aligned, and `self` is exclusively borrowed.
        unsafe { AtomicU64::from_ptr(word) }.store(value.to_le(), Ordering::Release);
        // A release store alone would let the reuse of the old slot move ahead of it. A kill
        // lands between instructions, as a signal does, so only the compiler needs telling.
        compiler_fence(Ordering::SeqCst);
    }

    /// Returns a page-aligned range to the kernel.
    pub fn punch(&mut self, range: Range<usize>) -> Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        assert!(range.end <= self.0.len());
        // SAFETY: the range is in the mapping, and `&mut self` rules out a borrow of the bytes
        // that turn to zeros.
        unsafe {
            self.0
                .unchecked_advise_range(UncheckedAdvice::Remove, range.start, range.len())
        }
        .map_err(failed_to("return the store's pages to the kernel"))
    }
}

/// The first run of allocated bytes in `file` at or after `from`.
pub(crate) fn next_backed(file: &File, from: usize) -> Result<Option<Range<usize>>> {
    let find = |to| usize::try_from(seek(file, to)?).map_err(|_| Errno::OVERFLOW);
    let until_hole = |start| Ok(start..find(SeekFrom::Hole(start as u64))?);
    match find(SeekFrom::Data(from as u64)).and_then(until_hole) {
        Err(Errno::NXIO) => Ok(None),
        run => run
            .map(Some)
            .map_err(failed_to("find the store's allocated pages")),
    }
}

/// How many bytes of `place` are allocated, from its start to its first hole.
pub(crate) fn backed_prefix(file: &File, place: Range<usize>) -> Result<usize> {
    let run = next_backed(file, place.start)?.filter(|run| run.start == place.start);
    Ok(run.map_or(0, |run| run.end.min(place.end) - place.start))
}

/// Checks that the file called `role` is as long as the header implies.
pub(crate) fn expect_len(file: &File, role: &str, expected: u64) -> Result<()> {
    let unreadable = failed_to("read the size of a store's file");
    match file.metadata().map_err(unreadable)?.len() {
        len if len == expected => Ok(()),
        len => Err(Error::Format(format!(
            "the {role} is {len} bytes long, not {expected}"
        ))),
    }
}
