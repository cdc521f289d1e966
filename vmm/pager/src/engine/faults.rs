//! The way in: fault, look up, decode, install.

use std::ops::Range;
use std::time::Instant;

use bellows_compressor::{Location, PageIndex, SpillSlot};
use bellows_policy::{BATCH_PAGES, Guess, Holds, PAGE_BYTES, Place, Window};
use bytemuck::Zeroable;
use fail::fail_point;

use super::{Engine, Progress};
use crate::Result;
use crate::error::During;
use crate::sys::notes::EVENTS;
use crate::sys::uffd::{Access, Event, Message, Refusal};

/// A thread of the VMM that waits for a page.
pub(super) struct Fault {
    page: u32,
    /// It ran into write protection, not a hole.
    protected: bool,
    /// The pages to install with it, once they have been chosen.
    window: Option<Window>,
    since: Instant,
}

/// Which away pages of a window to install.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Wanted {
    All,
    Spilled,
    /// This one, and those that have no contents.
    EmptyAnd(u32),
    /// Those that were evicted at about this count.
    EvictedAround(u32),
}

/// Why a fault or a window was not served. The payload is what the pager should make of it.
pub(super) struct Held(pub Progress);

type Served = std::result::Result<(), Held>;

impl Engine {
    /// Reads what the kernel has for the guest whose ids start at `base`.
    ///
    /// Discards take effect at once and faults are only queued, so a fault never gets bytes that
    /// an event in the same read has made stale.
    pub fn read_events(&mut self, base: u32) -> Result<()> {
        let Some(index) = self.guests.iter().position(|guest| guest.base == base) else {
            return Ok(());
        };
        // The kernel forgets a remove event as it is read, so it goes where a new pager finds it.
        let guest = &mut self.guests[index];
        let read = (guest.uffd.read(guest.notes.events())).during("read a userfaultfd")?;
        let mut buffer = [Message::zeroed(); EVENTS];
        let messages = &mut buffer[..read.len()];
        messages.copy_from_slice(read);
        let since = Instant::now();
        for event in messages.iter().filter_map(Message::event) {
            let guest = &mut self.guests[index];
            match event {
                Event::Missing(address) | Event::Protected(address) => {
                    let protected = matches!(event, Event::Protected(_));
                    let page = guest
                        .regions
                        .iter()
                        .find_map(|region| region.pages_at(address..address + 1).next());
                    guest.faults.extend(page.map(|page| Fault {
                        page,
                        protected,
                        window: None,
                        since,
                    }));
                }
                Event::Removed(addresses) => {
                    fail_point!("discard.read");
                    guest.discarded_at = Some(since);
                    self.discard(index, addresses)?;
                    self.discarding = true;
                    fail_point!("discard.applied");
                }
            }
        }
        self.guests[index].notes.events()[..messages.len()].fill(Message::zeroed());
        Ok(())
    }

    /// Whether any guest is waiting for us.
    pub(super) fn faults_waiting(&self) -> bool {
        self.guests
            .iter()
            .any(|guest| guest.is_live() && !guest.faults.is_empty())
    }

    /// Whether a fault with a full window would have to wait.
    pub(super) fn is_short_of_room(&self) -> bool {
        self.block.room() < BATCH_PAGES as u64 * PAGE_BYTES
    }

    /// Answers every fault that can be answered now.
    pub(super) fn serve_faults(&mut self) -> Progress {
        self.turn = self.turn.wrapping_add(1);
        let mut progress = Progress::Idle;
        for offset in 0..self.guests.len() {
            let index = self.turn.wrapping_add(offset) % self.guests.len();
            let mut short_of_room = false;
            for _ in 0..self.guests[index].faults.len() {
                if !self.guests[index].is_live() {
                    break;
                }
                let Some(mut fault) = self.guests[index].faults.pop_front() else {
                    break;
                };
                match self.serve(index, &mut fault, &mut short_of_room) {
                    Ok(()) => self.guests[index]
                        .fault_latency
                        .record(fault.since.elapsed()),
                    Err(Held(outcome)) => {
                        progress = progress.max(outcome);
                        self.guests[index].faults.push_back(fault);
                    }
                }
            }
        }
        progress
    }

    /// Once one fault is `short_of_room`, later ones that need room wait behind it.
    fn serve(&mut self, index: usize, fault: &mut Fault, short_of_room: &mut bool) -> Served {
        fail_point!("fault.read");
        let guest = &mut self.guests[index];
        if self.recency.place(guest.id(fault.page)) != Place::Away {
            return self.serve_resident(index, fault);
        }
        let location = guest.location(fault.page);
        let probing = location != Location::Absent && self.can_probe(index, fault.since);
        let guest = &mut self.guests[index];
        let window = fault.window.get_or_insert_with(|| {
            let holds = match location {
                Location::Absent if self.block.should_track() => Holds::Nothing,
                Location::Absent => Holds::NothingWithRoom,
                _ => Holds::Data,
            };
            guest
                .read_ahead
                .window(fault.page, holds, probing)
                .within(&guest.region(fault.page).pages)
        });
        if guest.spill_trouble.is_some() {
            // A neighbour that cannot be read must not hold this page up.
            *window = Window::single(fault.page);
        }
        if *short_of_room || self.block.room() < window.pages().len() as u64 * PAGE_BYTES {
            *short_of_room = true;
            return Err(Held(Progress::Idle));
        }
        let wanted = match window.guess {
            _ if guest.is_discarding() => Wanted::EmptyAnd(fault.page),
            Some(Guess::Together) => {
                Wanted::EvictedAround(self.recency.eviction(guest.id(fault.page)))
            }
            _ => Wanted::All,
        };
        let probe = window
            .guess
            .filter(|_| probing)
            .and_then(|guess| Some((self.pick_probe(index, window, wanted, fault.page)?, guess)));
        let installed = self.install_guess(index, window, wanted, Some(fault.page));
        if let Some((page, guess)) = probe {
            self.place_probe(index, page, guess, fault.since);
        }
        let guest = &mut self.guests[index];
        if self.recency.place(guest.id(fault.page)) == Place::Away {
            return installed;
        }
        match location {
            Location::Absent => {}
            Location::Spilled(_) => self.spill_refaulted = true,
            Location::Filled | Location::Compressed => {
                guest.compressed_page_accesses += 1;
                self.block.record_compressed_access();
            }
        }
        Ok(())
    }

    /// A fault on a page that we take to be in RAM: a write to a protected page, a fault that
    /// read-ahead has answered, or a touch of a hole that the VMM has punched and not yet reported.
    fn serve_resident(&mut self, index: usize, fault: &Fault) -> Served {
        let guest = &mut self.guests[index];
        let id = guest.id(fault.page);
        let leaving = self.recency.place(id) == Place::Leaving;
        // The page is about to change, so a copy on its way to the store is void.
        if leaving {
            self.pipeline.cancel(id);
        }
        if leaving || fault.protected {
            self.recency.touched(id);
        }
        let mut pages = fault.page..fault.page + 1;
        if fault.protected && self.recency.place(id) == Place::Lent {
            pages = self.end_loans_for_write(index, fault.page);
        }
        let (uffd, range) = (
            &self.guests[index].uffd,
            self.guests[index].host_range(pages.clone()),
        );
        fail_point!("fault.resident");
        let answered = match fault.protected {
            true => uffd.unprotect(range),
            false => match uffd.zero(range) {
                Err(Refusal::Present) => uffd.wake(range),
                filled => filled.map(|_| self.end_loans(index, pages)),
            },
        };
        answered.map_err(|refusal| Held(self.guests[index].refused(refusal)))
    }

    pub(super) fn wants(&self, index: usize, page: u32, wanted: Wanted) -> bool {
        let guest = &self.guests[index];
        match wanted {
            Wanted::All => self.recency.place(guest.id(page)) == Place::Away,
            Wanted::EmptyAnd(fault) => {
                self.wants(index, page, Wanted::All)
                    && (page == fault || guest.location(page) == Location::Absent)
            }
            Wanted::Spilled => matches!(guest.location(page), Location::Spilled(_)),
            Wanted::EvictedAround(eviction) => self.recency.left_around(guest.id(page), eviction),
        }
    }

    /// Installs a window that read-ahead has chosen, for `fault` or ahead of any.
    pub(super) fn install_guess(
        &mut self,
        index: usize,
        window: &Window,
        wanted: Wanted,
        fault: Option<u32>,
    ) -> Served {
        if !self.should_lend(index, window) {
            return self.install(index, window, wanted, Access::ReadWrite);
        }
        let Some(page) = fault else {
            return self.install(index, window, wanted, Access::ReadOnly);
        };
        // KVM's asynchronous faults ask for write access, so the faulting page is not lent. It comes
        // last, or the guest would fault again at once.
        for span in [window.span.start..page, page + 1..window.span.end] {
            self.install(
                index,
                &window.clone().within(&span),
                wanted,
                Access::ReadOnly,
            )?;
        }
        self.install(index, &Window::single(page), wanted, Access::ReadWrite)
    }

    /// Installs the wanted pages of a window, which lies in one region. Read-only pages are lent.
    pub(super) fn install(
        &mut self,
        index: usize,
        window: &Window,
        wanted: Wanted,
        access: Access,
    ) -> Served {
        let (mut next, end, step) = (window.span.start, window.span.end, window.step);
        loop {
            let is_wanted = |&page: &u32| self.wants(index, page, wanted);
            let Some(start) = (next..end).step_by(step as usize).find(is_wanted) else {
                return Ok(());
            };
            let len = if step == 1 {
                (start..end).take_while(is_wanted).count() as u32
            } else {
                1
            };
            next = start + self.install_run(index, start..start + len, access)? * step;
        }
    }

    /// Installs the first page of a run or more, and says how many.
    fn install_run(
        &mut self,
        index: usize,
        run: Range<u32>,
        mut access: Access,
    ) -> std::result::Result<u32, Held> {
        let range = self.guests[index].host_range(run.clone());
        let untouched = run
            .clone()
            .all(|page| self.guests[index].location(page) == Location::Absent);
        let is_stored = |page| {
            matches!(
                self.guests[index].location(page),
                Location::Filled | Location::Compressed
            )
        };
        if !run.clone().all(is_stored) {
            access = Access::ReadWrite;
        }
        let installed = if untouched {
            self.guests[index].uffd.zero(range)
        } else {
            self.decode(index, run.clone())?;
            fail_point!("fault.decoded");
            self.guests[index]
                .uffd
                .copy(range.start, &self.buffer[..run.len()], access)
        };
        let guest = &mut self.guests[index];
        let count = match installed {
            Ok(count) => count,
            Err(Refusal::Present) => {
                guest.found_in_ram(run.start);
                if !guest.is_live() {
                    return Err(Held(Progress::Idle));
                }
                access = Access::ReadWrite;
                let woken = guest.uffd.wake(range);
                woken
                    .map(|()| 1)
                    .map_err(|refusal| Held(guest.refused(refusal)))?
            }
            Err(refusal) => return Err(Held(guest.refused(refusal))),
        };
        fail_point!("fault.installed");
        let cold = guest.store.usage().cold_pages;
        for page in run.take(count as usize) {
            let promoted = u64::from(guest.location(page) != Location::Absent);
            guest.promoted_pages += promoted;
            self.work.promoted_pages += promoted;
            if let Some(watch) = &mut guest.watch {
                watch.installed(page);
            }
            if access == Access::ReadOnly {
                self.recency.put(guest.id(page), Place::Lent);
            } else {
                guest.drop_stored(page);
                self.recency.admit(guest.id(page));
            }
        }
        guest.resident += count;
        guest
            .sweep
            .age
            .returned(cold - guest.store.usage().cold_pages);
        self.settle(index);
        Ok(count)
    }

    /// Fills the staging buffer with a run's contents, each page checked.
    fn decode(&mut self, index: usize, run: Range<u32>) -> Served {
        let guest = &mut self.guests[index];
        let mut page = run.start;
        while page < run.end {
            let out = &mut self.buffer[(page - run.start) as usize..];
            let mut count = 1;
            let checked = match guest.location(page) {
                Location::Absent => {
                    out[0].fill(0);
                    Ok(())
                }
                Location::Filled | Location::Compressed => {
                    let (id, batch) = (guest.id(page), self.decoded.as_ref());
                    match batch.and_then(|batch| batch.decoded(id, self.recency.eviction(id))) {
                        Some(contents) => {
                            out[0] = *contents;
                            Ok(())
                        }
                        None => guest.store.read(PageIndex(page), &mut out[0]),
                    }
                }
                Location::Spilled(first) => {
                    let in_line = |&(page, slot): &(u32, u32)| {
                        guest.location(page) == Location::Spilled(SpillSlot(slot))
                    };
                    count = (page..run.end).zip(first.0..).take_while(in_line).count();
                    if !guest.read_spilled(first, &mut out[..count]) {
                        return Err(Held(Progress::Idle));
                    }
                    (page..).zip(first.0..).zip(&mut out[..count]).try_for_each(
                        |((page, slot), contents)| {
                            guest.unseal(PageIndex(page), SpillSlot(slot), contents)
                        },
                    )
                }
            };
            if let Err(error) = checked {
                guest.fail(error);
                return Err(Held(Progress::Idle));
            }
            page += count as u32;
        }
        Ok(())
    }
}
