//! Where a VMM has a RAM file, and its back ends too. It knows nothing of the file's pages.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use bellows_compressor::Page;
use bellows_policy::tuning::{ARM_PAGES, DISCARD_GUESS_BAN};
use bytemuck::Zeroable;
use nix::errno::Errno;

use crate::discard_gate::DiscardGate;
use crate::protocol::{Tracking, VmOptions};
use crate::reach::Reach;
use crate::region::Region;
use crate::sys::journal::{EVENTS, EventLog};
use crate::sys::tracker::{Tracker, host_has_swap, mapped};
use crate::sys::uffd::{Access, HostRange, Message, Refusal};
use crate::view::View;

/// Takes and gives page numbers, and keeps the addresses to itself. A range of pages must lie in
/// one [region](Self::region).
pub(crate) struct Mapping {
    reach: Arc<Reach>,
    /// Pages that another thread may have unregistered. Whatever is asked for them is refused as busy.
    pub joining: Range<u32>,
    /// What is protected in the VMM is protected in these as well.
    views: Vec<View>,
    events: EventLog,
    pub discard_gate: Option<DiscardGate>,
    /// When the process last discarded pages, if that may have been just now.
    discarded_at: Option<Instant>,
    tracking: Tracking,
    swap_shielded: bool,
    /// The kernel refuses to unmap the process's pages for us.
    unmap_denied: bool,
}

impl Mapping {
    pub fn new(
        fds: [OwnedFd; 3],
        regions: Vec<Region>,
        events: EventLog,
        options: &VmOptions,
    ) -> Self {
        let [uffd, pidfd, pagemap] = fds;
        let (pidfd, pagemap) = (pidfd.into(), pagemap.into());
        Self {
            reach: Arc::new(Reach {
                uffd: uffd.into(),
                tracker: Tracker { pidfd, pagemap },
                regions,
            }),
            joining: 0..0,
            views: Vec::new(),
            events,
            discard_gate: None,
            discarded_at: None,
            tracking: Tracking::ReadsAndWrites,
            swap_shielded: options.swap_shielded,
            unmap_denied: false,
        }
    }

    pub fn reach(&self) -> &Arc<Reach> {
        &self.reach
    }

    /// Replaces the views. A region that is new must be write-protected throughout.
    pub fn share(&mut self, views: Vec<View>) {
        self.views = views;
    }

    pub fn views(&self) -> &[View] {
        &self.views
    }

    /// What becomes readable when a process waits for the pager.
    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let views = self.views.iter().map(AsFd::as_fd);
        let gate = self.discard_gate.as_ref().map(AsFd::as_fd);
        std::iter::once(self.reach.uffd.as_fd())
            .chain(views)
            .chain(gate)
    }

    /// From here on the process gets no page unless we put it there.
    pub fn register(&self) -> nix::Result<()> {
        (self.reach.regions.iter()).try_for_each(|region| self.reach.uffd.register(region.whole()))
    }

    pub fn wake_all(&self) {
        for region in &self.reach.regions {
            // Waking fails only when there is no process left to wake.
            let _ = self.reach.uffd.wake(region.whole());
            self.wake_views(&region.pages);
        }
    }

    pub fn wake_views(&self, pages: &Range<u32>) {
        self.views.iter().for_each(|view| view.wake(pages));
    }

    fn protect_views(&self, pages: &Range<u32>) -> Result<(), Refusal> {
        self.views.iter().try_for_each(|view| view.protect(pages))
    }

    pub fn has_exited(&self) -> bool {
        self.reach.tracker.pidfd.has_exited(Duration::ZERO)
    }

    /// The pages around `page` that have consecutive addresses.
    pub fn region(&self, page: u32) -> &Range<u32> {
        self.reach.region(page)
    }

    fn host_range(&self, pages: Range<u32>) -> HostRange {
        self.reach.host_range(pages)
    }

    /// The same, for pages that are registered.
    fn registered(&self, pages: Range<u32>) -> Result<HostRange, Refusal> {
        match pages.start < self.joining.end && self.joining.start < pages.end {
            true => Err(Refusal::Busy),
            false => Ok(self.host_range(pages)),
        }
    }

    /// The pages that the addresses touch, region by region.
    pub fn pages_at(&self, addresses: Range<u64>) -> impl Iterator<Item = Range<u32>> {
        let pages = move |region: &Region| region.pages_at(addresses.clone());
        (self.reach.regions.iter().map(pages)).filter(|pages| !pages.is_empty())
    }

    /// Reads the waiting messages. The kernel forgets a remove event as it is read, so they stay in
    /// the journal until [`Self::mark_applied`].
    pub fn read(&mut self) -> io::Result<ArrayVec<Message, EVENTS>> {
        let messages = self.reach.uffd.read(self.events.messages())?;
        Ok(messages.iter().copied().collect())
    }

    /// The messages that the last pager was killed over.
    pub fn unapplied(&mut self) -> ArrayVec<Message, EVENTS> {
        self.events.messages().iter().copied().collect()
    }

    pub fn mark_applied(&mut self, messages: &[Message]) {
        self.events.messages()[..messages.len()].fill(Message::zeroed());
    }

    pub fn note_discard(&mut self, now: Instant) {
        self.discarded_at = Some(now);
    }

    /// Whether the process is likely to be between a punch and the event for it. A stored page that
    /// is installed then would outlive its discard, so none is installed on a guess.
    pub fn is_discarding(&mut self) -> bool {
        (self.discarded_at).take_if(|at| at.elapsed() > DISCARD_GUESS_BAN);
        self.discarded_at.is_some()
    }

    /// Installs the first of `pages` or more, and says how many.
    pub fn copy(&self, pages: Range<u32>, from: &[Page], access: Access) -> Result<u32, Refusal> {
        if access == Access::ReadOnly {
            self.protect_views(&pages)?;
        }
        self.registered(pages.clone())?;
        self.reach.copy(pages, from, access)
    }

    pub fn zero(&self, pages: Range<u32>) -> Result<u32, Refusal> {
        self.reach.uffd.zero(self.registered(pages)?)
    }

    pub fn protect(&self, pages: Range<u32>) -> Result<(), Refusal> {
        self.reach.uffd.protect(self.registered(pages.clone())?)?;
        self.protect_views(&pages)
    }

    pub fn unprotect(&self, pages: Range<u32>) -> Result<(), Refusal> {
        self.reach.uffd.unprotect(self.registered(pages.clone())?)?;
        (self.views.iter()).try_for_each(|view| view.unprotect(&pages))
    }

    pub fn wake(&self, pages: Range<u32>) -> Result<(), Refusal> {
        self.reach.uffd.wake(self.host_range(pages))
    }

    pub fn tracking(&self) -> Tracking {
        self.tracking
    }

    /// Makes the next touch of each page show. A page that stays unarmed is misjudged once, no more.
    pub fn arm(&mut self, runs: impl Iterator<Item = Range<u32>>) {
        let ranges: ArrayVec<_, ARM_PAGES> = runs.map(|run| self.host_range(run)).collect();
        let safe = self.can_unmap();
        if safe {
            self.unmap_denied = matches!(
                self.reach.tracker.unmap(&ranges),
                Err(Errno::EPERM | Errno::EACCES | Errno::ENOSYS | Errno::EINVAL)
            );
        }
        if safe && !self.unmap_denied {
            self.tracking = Tracking::ReadsAndWrites;
        } else {
            self.tracking = Tracking::Writes;
            let _ = (ranges.iter()).try_for_each(|&range| self.reach.uffd.protect(range));
        }
    }

    /// Makes a read of one page show, if that can be done.
    pub fn unmap(&self, page: u32) -> bool {
        let range = self.host_range(page..page + 1);
        self.can_unmap() && self.reach.tracker.unmap(&[range]).is_ok()
    }

    /// Whether unmapping pages is allowed, and sends none of them to swap.
    pub fn can_unmap(&self) -> bool {
        !self.unmap_denied && (self.swap_shielded || !host_has_swap())
    }

    /// One bit for each page, 64 at most, set if it was touched since it was unmapped.
    ///
    /// The kernel unmaps no page that two processes have. One that a back end has would look touched
    /// for ever, so it counts as untouched.
    pub fn mapped(&self, pages: Range<u32>) -> u64 {
        let own = mapped(&self.reach.tracker.pagemap, self.host_range(pages.clone())).unwrap_or(0);
        (self.views.iter()).fold(own, |touched, view| touched & !view.mapped(&pages))
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::guest_memory::GuestMemory;

    /// Pages 0 to 3 lie above pages 4 to 7. A pipe stands in for each descriptor.
    fn mapping(memory: &GuestMemory, pipe: &io::PipeReader) -> Mapping {
        let regions =
            [(0x9000, 0..4), (0x1000, 4..8)].map(|(address, pages)| Region { address, pages });
        let fds = [(); 3].map(|()| pipe.try_clone().unwrap().into());
        let events = EventLog::open(&memory.journal).unwrap();
        Mapping::new(fds, regions.into(), events, &VmOptions::default())
    }

    #[test]
    fn pages_and_addresses_are_translated_region_by_region() {
        let mapping = mapping(&GuestMemory::without_disk(8), &io::pipe().unwrap().0);
        assert_eq!(
            [3, 4].map(|page| mapping.region(page).clone()),
            [0..4, 4..8]
        );
        assert_eq!(mapping.host_range(5..7).start, 0x2000);
        assert!(mapping.pages_at(0x4000..0xa001).eq([0..2, 7..8]));
        assert_eq!(mapping.pages_at(0x5000..0x9000).count(), 0);
    }

    #[test]
    fn a_message_is_left_for_the_next_pager_until_it_is_applied() {
        let (memory, (pipe, mut kernel)) = (GuestMemory::without_disk(8), io::pipe().unwrap());
        let removal = [0x15_u64, 0x1000, 0x3000, 0];
        kernel.write_all(bytemuck::bytes_of(&removal)).unwrap();
        let left = || {
            mapping(&memory, &pipe)
                .unapplied()
                .iter()
                .filter_map(Message::event)
                .count()
        };
        let mut first = mapping(&memory, &pipe);
        let messages = first.read().unwrap();
        assert_eq!((messages.len(), left()), (1, 1));
        first.mark_applied(&messages);
        assert_eq!(left(), 0);
    }
}
