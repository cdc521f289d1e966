//! A back end's view of a RAM file, beside its VMM's.
//!
//! No page is installed through a view. Its faults are answered in the VMM's mapping, and it is then
//! woken to find the page in the file. It may map a page twice or not at all, and may have unmapped a
//! region since it was described.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use arrayvec::ArrayVec;
use bytemuck::Zeroable;

use crate::error::{Error, Result};
use crate::region::Region;
use crate::sys::journal::EVENTS;
use crate::sys::tracker::mapped;
use crate::sys::uffd::{Event, HostRange, Message, Refusal, Uffd};

pub(crate) struct View {
    uffd: Uffd,
    pagemap: File,
    regions: Vec<Region>,
}

/// A thread of a back end that waits for a page.
pub(crate) struct Wait {
    pub page: u32,
    /// It ran into write protection, not a hole.
    pub protected: bool,
}

impl AsFd for View {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.uffd.as_fd()
    }
}

impl View {
    /// `fds` are the userfaultfd and the pagemap of each back end in turn.
    pub fn open_all(regions: Vec<Vec<Region>>, fds: Vec<OwnedFd>) -> Result<Vec<Self>> {
        if fds.len() != 2 * regions.len() {
            let reason = "the pager did not get the back ends' files";
            return Err(Error::Refused(reason.to_owned()));
        }
        let mut fds = fds.into_iter();
        let open = |regions| {
            Some(Self {
                uffd: fds.next()?.into(),
                pagemap: fds.next()?.into(),
                regions,
            })
        };
        Ok(regions.into_iter().filter_map(open).collect())
    }

    /// Each part of `pages` that it has mapped, with the region.
    fn parts(&self, pages: &Range<u32>) -> impl Iterator<Item = (&Region, Range<u32>)> {
        let part = |region| (region, Region::within(region, pages));
        (self.regions.iter().map(part)).filter(|(_, part)| !part.is_empty())
    }

    /// A fault in a region that has yet to be described is dropped. It comes again at [`Self::wake`].
    pub fn read(&self) -> io::Result<ArrayVec<Wait, EVENTS>> {
        let mut buffer = [Message::zeroed(); EVENTS];
        let wait = |event| {
            let (Event::Missing(address) | Event::Protected(address)) = event else {
                return None;
            };
            let mut found = (self.regions.iter()).flat_map(|it| it.pages_at(address..address + 1));
            Some(Wait {
                page: found.next()?,
                protected: matches!(event, Event::Protected(_)),
            })
        };
        let events = self.uffd.read(&mut buffer)?.iter();
        Ok(events.filter_map(Message::event).filter_map(wait).collect())
    }

    pub fn protect(&self, pages: &Range<u32>) -> Result<(), Refusal> {
        self.apply(pages, Uffd::protect)
    }

    pub fn unprotect(&self, pages: &Range<u32>) -> Result<(), Refusal> {
        self.apply(pages, Uffd::unprotect)
    }

    pub fn wake(&self, pages: &Range<u32>) {
        // Waking fails only when there is no process left to wake.
        let _ = self.apply(pages, Uffd::wake);
    }

    fn apply(
        &self,
        pages: &Range<u32>,
        change: fn(&Uffd, HostRange) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        for (region, part) in self.parts(pages) {
            let apply = |pages| change(&self.uffd, region.host_range(pages));
            let unless_gone = |page| match apply(page..page + 1) {
                Err(Refusal::Gone) => Ok(()),
                outcome => outcome,
            };
            match apply(part.clone()) {
                // Some of the range may still be there.
                Err(Refusal::Gone) => part.into_iter().try_for_each(unless_gone)?,
                outcome => outcome?,
            }
        }
        Ok(())
    }

    /// One bit for each page, 64 at most, set if the back end has it in its page tables.
    pub fn mapped(&self, pages: &Range<u32>) -> u64 {
        self.parts(pages).fold(0, |bits, (region, part)| {
            let shift = part.start - pages.start;
            bits | mapped(&self.pagemap, region.host_range(part)).unwrap_or(0) << shift
        })
    }
}
