//! Sees reads as well as writes: unmaps pages from the VMM, then looks at which are mapped again.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;

use bellows_policy::PAGE_BYTES;
use bellows_process::PidFd;
use nix::errno::Errno;
use procfs_core::process::MemoryPageFlags;

use super::uffd::HostRange;
use crate::units::narrow;

pub(super) const PAGEMAP_PRESENT: u64 = MemoryPageFlags::PRESENT.bits();

pub(crate) struct Tracker {
    pub pidfd: PidFd,
    pub pagemap: File,
}

/// Whether unmapping a page could send it to swap. Swap can be turned on at any time.
pub(crate) fn host_has_swap() -> bool {
    nix::sys::sysinfo::sysinfo().map_or(true, |info| info.swap_total() > 0)
}

/// Reads the entries of the pages from `address` on.
pub(super) fn read_pagemap(pagemap: &File, address: u64, entries: &mut [u64]) -> io::Result<()> {
    pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), address / PAGE_BYTES * 8)
}

impl Tracker {
    /// Drops the VMM's page-table entries for `ranges`. With no swap, the pages stay in the file.
    pub fn unmap(&self, ranges: &[HostRange]) -> nix::Result<()> {
        self.advise(ranges, libc::MADV_PAGEOUT)
    }

    /// Splits each huge page that a range covers a part of, if the VMM alone maps it and nothing
    /// holds it. Its pages are then unmapped.
    pub fn split(&self, ranges: &[HostRange]) -> nix::Result<()> {
        self.advise(ranges, libc::MADV_COLD)
    }

    /// Makes a huge page of each frame, and maps it so. Holes become zeros.
    pub fn collapse(&self, frames: HostRange) -> nix::Result<()> {
        self.advise(&[frames], libc::MADV_COLLAPSE)
    }

    fn advise(&self, ranges: &[HostRange], advice: libc::c_int) -> nix::Result<()> {
        // SAFETY: `HostRange` has the layout of `iovec`, the kernel only reads the array, and the
        // addresses in it are the VMM's, whose memory keeps its contents.
        let done = unsafe {
            libc::syscall(
                libc::SYS_process_madvise,
                self.pidfd.as_fd().as_raw_fd(),
                ranges.as_ptr(),
                ranges.len(),
                advice,
                0,
            )
        };
        Errno::result(done).map(drop)
    }
}

/// One bit for each page of `range`, 64 at most, set if the pagemap's process has it mapped.
pub(crate) fn mapped(pagemap: &File, range: HostRange) -> io::Result<u64> {
    let mut entries = [0_u64; 64];
    let entries = &mut entries[..narrow(range.len / PAGE_BYTES)];
    read_pagemap(pagemap, range.start, entries)?;
    Ok(entries.iter().rev().fold(0, |bits, entry| {
        bits << 1 | u64::from(entry & PAGEMAP_PRESENT != 0)
    }))
}
