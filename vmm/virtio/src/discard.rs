//! Giving guest pages back to the host.

use std::io;
use std::ops::Range;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::retry_on_intr;
use rustix::mm::{Advice, madvise};
use vm_memory::{
    GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion, GuestRegionMmap, MemoryRegionAddress,
};

use crate::to_usize;
use crate::warn::warn;

/// The balloon's page size, which is also the host's.
pub(crate) const PAGE_BYTES: u64 = 4096;

/// Discards ranges of guest page numbers, each run in one go. Pages that are not RAM are skipped.
pub(crate) fn discard(memory: &GuestMemoryMmap, pages: Vec<Range<u64>>) -> io::Result<()> {
    for run in coalesce(pages) {
        let mut skipped = run.end - run.start;
        for region in memory.iter() {
            let base = region.start_addr().0 / PAGE_BYTES;
            let (start, end) = (
                run.start.max(base),
                run.end.min(base + region.len() / PAGE_BYTES),
            );
            if start < end {
                discard_bytes(
                    region,
                    (start - base) * PAGE_BYTES,
                    (end - start) * PAGE_BYTES,
                )?;
                skipped -= end - start;
            }
        }
        if skipped > 0 {
            warn(
                "balloon: pages are not all in guest RAM",
                format_args!("{:#x}..{:#x}", run.start, run.end),
            );
        }
    }
    Ok(())
}

fn coalesce(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.retain(|range| !range.is_empty());
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, run| {
        let joins = next.start <= run.end;
        if joins {
            run.end = run.end.max(next.end);
        }
        joins
    });
    ranges
}

fn discard_bytes(region: &GuestRegionMmap, offset: u64, len: u64) -> io::Result<()> {
    let slice = region
        .get_slice(MemoryRegionAddress(offset), to_usize(len))
        .map_err(io::Error::other)?;
    let punch = || {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        region.file_offset().map_or(Ok(()), |backing| {
            let start = backing.start() + offset;
            retry_on_intr(|| fallocate(backing.file(), mode, start, len))
        })
    };
    punch()?;
    // This raises the pager's remove event, and returns once the pager has read it.
    let pages = slice.ptr_guard_mut();
    // SAFETY: `pages` is whole pages of guest RAM, to which Rust holds no references, so their
    // contents may change. They stay mapped.
    retry_on_intr(|| unsafe {
        madvise(pages.as_ptr().cast(), pages.len(), Advice::LinuxDontNeed)
    })?;
    // Until then the pager may have put old contents back, on a guess.
    Ok(punch()?)
}

#[cfg(test)]
mod tests {
    use super::coalesce;

    #[test]
    fn neighbours_and_overlaps_become_one_run() {
        let ranges = vec![9..10, 3..4, 2..3, 3..4, 6..6, 8..20, 4..5, 21..22];
        assert_eq!(coalesce(ranges), [2..5, 8..20, 21..22]);
    }
}
