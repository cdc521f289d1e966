//! The last rung: cold pages go to the spill file, and come back when there is room.

use std::io;
use std::time::Instant;

use bellows_compressor::{Location, Page, PageIndex, SpillSlot};
use bellows_policy::{BATCH_PAGES, Place, Window};
use bytemuck::Zeroable;
use fail::fail_point;

use super::aging::Seeking;
use super::faults::{Held, Wanted};
use super::guest::SpillTrouble;
use super::{Engine, Guest, Progress, Runs, TICK};
use crate::Result;
use crate::error::During;
use crate::sys::cipher::Seal;
use crate::sys::uffd::Access;

/// Table entries searched in one step.
const SEARCH_PAGES: u32 = 32768;
/// While spilled pages keep coming back, one batch in this many is taken from the store.
const STORE_TURN: u32 = 4;

impl Engine {
    /// Spills one batch. Incompressible pages go first, as they free the most for each write.
    pub(super) fn spill(&mut self) -> Result<Progress> {
        // A lent page's copy must stay in the store.
        debug_assert_eq!(self.recency.count(Place::Lent), 0);
        if !self.guests.iter().any(Guest::may_spill) {
            return Ok(Progress::Idle);
        }
        self.spill_batches = self.spill_batches.wrapping_add(1);
        // Without turns, a cold store would keep its DRAM while hot incompressible pages thrash.
        let store_turn = self.spill_batches.is_multiple_of(STORE_TURN)
            && std::mem::take(&mut self.spill_refaulted);
        if store_turn && self.spill_stored() == Progress::Made {
            return Ok(Progress::Made);
        }
        Ok(match self.spill_resident()? {
            Progress::Idle => self.spill_stored(),
            progress => progress,
        })
    }

    fn spill_resident(&mut self) -> Result<Progress> {
        let before = self.recency.count(Place::Incompressible);
        self.choose(Seeking::ColdIncompressible, BATCH_PAGES);
        if self.protect_chosen(Place::Incompressible) == Progress::Busy
            && self.picks.chosen.is_empty()
        {
            return Ok(Progress::Busy);
        }
        self.set_pinned_aside()?;
        let mut runs = Runs::default();
        while let Some(run) = runs.next(&self.guests, &self.picks.chosen) {
            self.guests[run.guest]
                .ram
                .read(run.pages.start, &mut self.buffer[run.slots()])
                .during("read guest RAM")?;
        }
        // Each guest's pages go out in one write, however scattered they were in RAM.
        let (mut runs, mut written_to, mut tried) = (Runs::default(), 0, None);
        while let Some(run) = runs.next(&self.guests, &self.picks.chosen) {
            let guest = &mut self.guests[run.guest];
            if tried.replace(run.guest) != Some(run.guest) {
                let (base, end) = (guest.base, guest.ids().end);
                let pages = self.picks.chosen[run.at..]
                    .iter()
                    .take_while(|id| id.0 < end)
                    .map(|id| id.0 - base);
                let contents = &mut self.buffer[run.at..run.at + pages.clone().count()];
                written_to = run.at + guest.write_spilled(pages, contents);
            }
            let split = run
                .pages
                .end
                .min(run.pages.start + written_to.saturating_sub(run.at) as u32);
            (split..run.pages.end)
                .for_each(|page| self.recency.put(guest.id(page), Place::Incompressible));
            if split > run.pages.start {
                self.punch(run.guest, run.pages.start..split)?;
            }
        }
        Ok(if self.recency.count(Place::Incompressible) < before {
            Progress::Made
        } else {
            Progress::Idle
        })
    }

    /// Spills compressed pages, in address order. Compaction then returns their DRAM.
    fn spill_stored(&mut self) -> Progress {
        let stored = |guest: &Guest| {
            if guest.may_spill() {
                guest.store.usage().compressed_pages
            } else {
                0
            }
        };
        let Some(index) = self.live_guest_with_most(stored) else {
            return Progress::Idle;
        };
        let guest = &mut self.guests[index];
        let (mut pages, mut count) = ([0; BATCH_PAGES], 0);
        while count < BATCH_PAGES
            && let Some(page) = guest.search(|location| location == Location::Compressed)
            && (count == 0 || page > pages[count - 1])
        {
            if let Err(error) = guest.store.read(PageIndex(page), &mut self.buffer[count]) {
                guest.fail(error);
                return Progress::Made;
            }
            pages[count] = page;
            count += 1;
        }
        let written = guest.write_spilled(pages.into_iter(), &mut self.buffer[..count]);
        self.settle(index);
        if count > 0 && written == 0 {
            Progress::Idle
        } else {
            Progress::Made
        }
    }

    /// Forgets the errors that hold nothing up. One that still matters comes again.
    pub(super) fn forget_spill_troubles(&mut self) {
        let (now, has_room) = (self.worked_at, !self.is_short_of_room());
        for guest in &mut self.guests {
            let is_idle = has_room && guest.faults.is_empty();
            (guest.spill_trouble).take_if(|trouble| is_idle && now >= trouble.retry_at);
        }
    }

    /// Brings one window of spilled pages back into RAM.
    pub(super) fn unspill(&mut self) -> Progress {
        let spilled = |guest: &Guest| {
            if guest.may_spill() {
                guest.store.usage().spilled_pages
            } else {
                0
            }
        };
        let Some(index) = self.live_guest_with_most(spilled) else {
            return Progress::Idle;
        };
        let guest = &mut self.guests[index];
        if guest.is_discarding() {
            return Progress::Busy;
        }
        let Some(page) = guest.search(|location| matches!(location, Location::Spilled(_))) else {
            return Progress::Made;
        };
        let window = Window {
            span: page..page + BATCH_PAGES as u32,
            ..Window::single(page)
        }
        .within(&guest.region(page).pages);
        match self.install(index, &window, Wanted::Spilled, Access::ReadWrite) {
            Ok(()) => Progress::Made,
            Err(Held(progress)) => progress,
        }
    }
}

impl Guest {
    /// Whether its spill file is worth trying.
    fn may_spill(&self) -> bool {
        self.is_live()
            && self
                .spill_trouble
                .as_ref()
                .is_none_or(|trouble| Instant::now() >= trouble.retry_at)
    }

    /// The next page from the cursor on that is `wanted`, if there is one nearby.
    fn search(&mut self, wanted: impl Fn(Location) -> bool) -> Option<u32> {
        let start = self.cursor % self.pages();
        let end = self.pages().min(start + SEARCH_PAGES);
        let found = (start..end).find(|&page| wanted(self.location(page)));
        self.cursor = found.map_or(end, |page| page + 1);
        found
    }

    /// Encrypts `contents` in place and writes them out as `pages`. Says how many of them, from the
    /// first, got there.
    fn write_spilled(
        &mut self,
        mut pages: impl Iterator<Item = u32> + Clone,
        contents: &mut [Page],
    ) -> usize {
        let mut seals = [Seal::zeroed(); BATCH_PAGES];
        let nonces = pages.clone().zip(self.notes.take_nonces(contents.len())..);
        for ((contents, seal), (page, nonce)) in contents.iter_mut().zip(&mut seals).zip(nonces) {
            *seal = self.cipher.seal(PageIndex(page), nonce, contents);
        }
        fail_point!("spill.encrypted");
        let mut done = 0;
        while done < contents.len() && self.may_spill() {
            let written = self.spill.write(&contents[done..]);
            fail_point!("spill.written");
            let slots = self.note("write", written).unwrap_or_default();
            for (slot, page) in slots.map(SpillSlot).zip(&mut pages) {
                self.notes.set_seal(slot, &seals[done]);
                fail_point!("spill.sealed");
                self.store
                    .put_spilled(PageIndex(page), slot, &contents[done]);
                fail_point!("spill.published");
                done += 1;
            }
        }
        self.peak_spilled_pages = self
            .peak_spilled_pages
            .max(self.store.usage().spilled_pages);
        done
    }

    /// Reads consecutive slots. False if that failed.
    pub(super) fn read_spilled(&mut self, first: SpillSlot, out: &mut [Page]) -> bool {
        let read = self.spill.read(first, out);
        // A file that can be read may still be full, so only a failure is news.
        read.is_ok() || self.note("read", read).is_some()
    }

    /// Checks and decrypts what was read from `slot`.
    pub(super) fn unseal(
        &self,
        page: PageIndex,
        slot: SpillSlot,
        contents: &mut Page,
    ) -> bellows_compressor::Result<()> {
        self.store.verify_spilled(page, contents)?;
        if self.cipher.unseal(page, self.notes.seal(slot), contents) {
            return Ok(());
        }
        let reason = "its copy in the spill file is not the one that was written";
        Err(bellows_compressor::Error::Damaged { page, reason })
    }

    /// Remembers whether the spill file works.
    fn note<T>(&mut self, verb: &str, outcome: io::Result<T>) -> Option<T> {
        self.spill_trouble = outcome.as_ref().err().map(|cause| SpillTrouble {
            reason: format!("cannot {verb} the spill file: {cause}"),
            retry_at: Instant::now() + TICK,
        });
        outcome.ok()
    }
}
