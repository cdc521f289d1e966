//! What any of the pager's threads can do to a VMM's mapping of a RAM file.

use std::ops::Range;

use bellows_compressor::Page;
use bellows_policy::FRAME_PAGES;
use fail::fail_point;
use nix::errno::Errno;

use crate::region::Region;
use crate::sys::huge::FRAME_BYTES;
use crate::sys::tracker::Tracker;
use crate::sys::uffd::{Access, HostRange, Refusal, Uffd};

/// How often a huge page is tried for while the guest holds one of its parts for a moment.
const COLLAPSE_TRIES: usize = 3;

/// What came of a try for huge pages.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Joined {
    All,
    /// Something held one of their parts.
    NotNow,
    /// The host has none to give.
    NoMemory,
}

/// Takes page numbers. A range of pages must lie in one [region](Self::region).
pub(crate) struct Reach {
    pub uffd: Uffd,
    pub tracker: Tracker,
    /// In page order.
    pub regions: Vec<Region>,
}

/// The pages of the frame that has `page`.
pub(crate) fn frame_around(page: u32) -> Range<u32> {
    let start = page - page % FRAME_PAGES;
    start..start + FRAME_PAGES
}

impl Reach {
    /// The pages around `page` that have consecutive addresses.
    pub fn region(&self, page: u32) -> &Range<u32> {
        &self.region_of(page).pages
    }

    fn region_of(&self, page: u32) -> &Region {
        &self.regions[(self.regions).partition_point(|region| region.pages.end <= page)]
    }

    pub fn host_range(&self, pages: Range<u32>) -> HostRange {
        self.region_of(pages.start).host_range(pages)
    }

    /// Installs the first of `pages` or more, and says how many.
    pub fn copy(&self, pages: Range<u32>, from: &[Page], access: Access) -> Result<u32, Refusal> {
        let from = &from[..pages.len()];
        self.uffd.copy(self.host_range(pages).start, from, access)
    }

    /// Whether the VMM's addresses let it map the frame of `page` as one huge page.
    pub fn is_aligned(&self, page: u32) -> bool {
        let (frame, region) = (frame_around(page), self.region(page));
        (region.start <= frame.start && frame.end <= region.end)
            && self.host_range(frame).start.is_multiple_of(FRAME_BYTES)
    }

    /// Tries to split the frame of `page` into small pages. It may be in parts of any size by now, of
    /// which the VMM maps any, so each page is named by itself.
    pub fn split(&self, page: u32) {
        let pages = self.region_of(page).within(&frame_around(page));
        let ranges: Vec<_> = pages.map(|page| self.host_range(page..page + 1)).collect();
        // A page that stays huge is found by the pin test.
        let _ = self.tracker.split(&ranges);
    }

    /// Puts zeros in the holes among `pages`, and wakes nobody.
    pub fn fill_holes(&self, mut pages: Range<u32>) -> Result<(), Refusal> {
        while !pages.is_empty() {
            pages.start += match self.uffd.zero_quietly(self.host_range(pages.clone())) {
                Err(Refusal::Present) => 1,
                filled => filled?,
            };
        }
        Ok(())
    }

    /// Does the slow part of [`Self::join`] for a whole frame, and wakes nobody: its pages become one,
    /// though the VMM maps it in parts.
    pub fn prepare_to_join(&self, frame: Range<u32>) {
        let _ = self.tracker.collapse(self.host_range(frame));
    }

    /// Makes huge pages of `frames`, which each have a page in RAM, as far as it can.
    ///
    /// The kernel does that only for addresses that no userfaultfd watches. So `open`, which includes
    /// them, is unregistered meanwhile. None of its pages may have contents that are not in RAM, and
    /// none may be protected or installed until this returns. Its holes may have been filled by then.
    pub fn join(&self, frames: Range<u32>, open: Range<u32>) -> Result<Joined, Refusal> {
        let (frames, open) = (self.host_range(frames), self.host_range(open));
        // This fails unless the addresses are still guest RAM, and no discard is pending.
        self.uffd.unprotect_quietly(open)?;
        let opened = self.uffd.unregister(open);
        fail_point!("frame.unregistered");
        let tries = (0..COLLAPSE_TRIES).filter(|_| opened.is_ok());
        let mut tries = tries.map(|_| self.tracker.collapse(frames));
        let joined = match tries.find(|tried| *tried != Err(Errno::EAGAIN)) {
            Some(Ok(())) => Joined::All,
            Some(Err(Errno::ENOMEM | Errno::EBUSY)) => Joined::NoMemory,
            _ => Joined::NotNow,
        };
        fail_point!("frame.collapsed");
        // Without the registration, a page that was evicted from here would read as zeros.
        self.uffd.register(open).map_err(|errno| match errno {
            Errno::EINVAL | Errno::ESRCH => Refusal::Gone,
            other => Refusal::Failed(other),
        })?;
        fail_point!("frame.registered");
        Ok(joined)
    }
}
