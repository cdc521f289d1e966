//! The states of a block's pages, and every move between them.
//!
//! ```text
//! Absent, Stored, Spilled ── install ──► Resident ── pick ──► Leaving ── store, evict ──► Stored
//!          ▲      │                       ▲ ▲ ▲                │ │ └──── spill, evict ──► Spilled
//!  discard │      └─ install ─► Lent ─────┘ │ └──── Pinned ◄───┘ │
//!     (any state)                 end_loans └── Incompressible ◄─┘
//! ```
//!
//! Two rules make a kill at any instruction harmless:
//! - A page enters the store before it leaves RAM, and leaves the store after it enters RAM.
//! - So a page that is in both is current in RAM. A new pager drops the copy.
//!
//! A lent page is in both. So is a page whose old copy is *kept* in case it leaves unchanged. The
//! guest may write to that one, so its copy is stored again only after a comparison of every byte.
//!
//! With debug assertions, a move from the wrong state panics before it changes that page.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use bellows_compressor::{Codec, Encoded, Location, Page, PageIndex};
use bellows_policy::tuning::{AUDIT_SHORTFALL_PAGES, WORKER_BATCHES};
use bellows_policy::{BATCH_PAGES, PageId, Place, Recency, STRETCH_PAGES};
use fail::fail_point;

use super::budget::Budget;
use super::spill::Writing;
use super::table::PageTable;
use crate::error::{During, Result};
use crate::sys::nodes::Nodes;

/// The pages of one batch. A `u64` has a bit for each.
pub(crate) type Picks = ArrayVec<PageId, BATCH_PAGES>;
const _: () = assert!(BATCH_PAGES <= u64::BITS as usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Never touched, or discarded.
    Absent,
    Stored,
    Spilled,
    /// In RAM, and on the recency list.
    Resident,
    /// In RAM, and first in line for the spill file.
    Incompressible,
    /// In RAM, and picked for eviction.
    Leaving,
    /// In RAM, until a device lets go of it.
    Pinned,
    /// In RAM, write-protected, and still in the store. Whatever could let it change must end the
    /// loan first. Evicting it takes only a punch.
    Lent,
}

/// What becomes of the copy of a page that is installed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OldCopy {
    Dropped,
    /// Unless the page is hot, or the copy is quick to make again.
    Kept,
    /// It stays current, because the page is write-protected.
    Lent,
}

/// Where the copies of a batch go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Destination {
    Store,
    Spill,
}

/// Which candidates a search is after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Seeking {
    /// Pages on the recency list that were not touched: to compress.
    Cold,
    /// The same, touched or not.
    Oldest,
    /// Incompressible pages that were not touched: to spill.
    ColdIncompressible,
    /// Incompressible pages that were touched, or passed over: to try again.
    Changed,
}

/// Keeps the recency list, each VM's table and counts, and the budget in step.
pub(crate) struct PageStates {
    pub budget: Budget,
    recency: Recency<Nodes>,
    /// The sorted batches that are being encoded or spilled, oldest first, each with a bit for every page
    /// whose copy is void. A state cannot say that, as a page may be leaving for a second time.
    in_flight: ArrayVec<(Picks, u64, Destination), { WORKER_BATCHES + 1 }>,
}

impl PageStates {
    /// A block with no VM, which uses `fixed_bytes`.
    pub fn new(fixed_bytes: u64) -> Result<Self> {
        Ok(Self {
            budget: Budget::new(fixed_bytes),
            recency: Recency::new(Nodes::new().during("allocate recency nodes")?),
            in_flight: ArrayVec::new(),
        })
    }

    pub fn recency(&self) -> &Recency<Nodes> {
        &self.recency
    }

    pub fn is_away(&self, id: PageId) -> bool {
        self.recency.place(id) == Place::Away
    }

    pub fn state(&self, table: &PageTable, page: u32) -> State {
        self.in_ram(table.id(page))
            .unwrap_or_else(|| match table.location(page) {
                Location::Absent => State::Absent,
                Location::Filled | Location::Compressed => State::Stored,
                Location::Spilled(_) => State::Spilled,
            })
    }

    fn in_ram(&self, id: PageId) -> Option<State> {
        Some(match self.recency.place(id) {
            Place::Away => return None,
            Place::Fresh | Place::Watched | Place::Hot => State::Resident,
            Place::Incompressible => State::Incompressible,
            Place::Leaving if self.recency.is_pinned(id) => State::Pinned,
            Place::Leaving => State::Leaving,
            Place::Lent => State::Lent,
        })
    }

    #[track_caller]
    fn expect_leaving(&self, id: PageId) {
        debug_assert_eq!(self.in_ram(id), Some(State::Leaving), "{id:?}");
    }

    /// Gives a VM the ids from `base` on. Its pages are all away until [`Self::adopt`].
    pub fn attach(&mut self, table: &mut PageTable, base: u32) -> Result<()> {
        table.base = base;
        (self.recency.storage().cover(table.ids().end)).during("map recency nodes")?;
        self.recency.set_vacant(table.ids(), true);
        for pages in table.store.stretches().collect::<Vec<_>>() {
            self.describe(table, pages.start);
        }
        table.counts.charged_bytes = table.used_bytes();
        self.budget.book(|block| block.charge(table.used_bytes()));
        Ok(())
    }

    /// Takes `pages` as the RAM file has them. Those that are new go to `place`, and lose their copies.
    pub fn adopt(&mut self, table: &mut PageTable, pages: Range<u32>, place: Place) -> Result<()> {
        self.resync(table, pages, place, PageTable::drop_copy)
    }

    /// Forgets a VM that has no page in flight, and leaves its files as they are.
    pub fn detach(&mut self, table: &PageTable) -> Result<()> {
        (table.store.stretches().flatten()).for_each(|page| self.recency.forget(table.id(page)));
        (self.recency.storage().release(table.ids())).during("release recency nodes")?;
        (self.budget).book(|block| block.credit(table.counts.charged_bytes));
        Ok(())
    }

    /// Allocates the metadata of a page's stretch, if it has none.
    pub fn add_stretch(&mut self, table: &mut PageTable, page: u32) {
        if !table.has_stretch(page) {
            let before = table.metadata_bytes();
            self.describe(table, page);
            let more = table.metadata_bytes() - before;
            table.counts.charged_bytes += more;
            self.budget.book(|block| block.charge(more));
        }
    }

    fn describe(&mut self, table: &mut PageTable, page: u32) {
        let pages = table.stretch_around(page);
        let ids = table.id(pages.start).0..table.id(pages.end).0;
        table.store.add_stretch(PageIndex(page));
        table.stretches.add(page);
        self.recency.storage().allocate(ids.clone());
        self.recency.set_vacant(ids, false);
    }

    /// Frees the metadata of the stretches that discards have emptied.
    fn drop_empty_stretches(&mut self, table: &mut PageTable) -> Result<()> {
        while let Some(first) = table.stretches.next_thinned() {
            let pages = table.stretch_around(first);
            let ids = table.id(pages.start).0..table.id(pages.end).0;
            if ids.clone().all(|id| self.is_away(PageId(id)))
                && table.store.drop_stretch(PageIndex(first))?
            {
                table.stretches.remove(first);
                self.recency.set_vacant(ids.clone(), true);
                (self.recency.storage().release(ids)).during("release recency nodes")?;
            }
        }
        Ok(())
    }

    /// Away pages have been put in RAM. Lent ones must be from the store.
    pub fn install(&mut self, table: &mut PageTable, pages: Range<u32>, old_copy: OldCopy) {
        for page in pages {
            let id = table.id(page);
            debug_assert!(self.is_away(id), "page {page} is in RAM");
            self.void_copies(id);
            let promoted = table.location(page) != Location::Absent;
            if old_copy == OldCopy::Lent {
                debug_assert_eq!(self.state(table, page), State::Stored);
                self.recency.put(id, Place::Lent);
            } else {
                self.recency.admit(id);
                match (old_copy, self.recency.place(id)) {
                    (OldCopy::Kept, Place::Fresh) => table.keep_copy(page),
                    _ => table.drop_copy(page),
                }
            }
            table.counts.promoted_pages += u64::from(promoted);
            table.entered(page);
        }
        table.settle(&mut self.budget);
    }

    /// Makes the lent pages among `pages` ordinary ones. They stay protected.
    pub fn end_loans(&mut self, table: &mut PageTable, pages: Range<u32>) {
        for page in pages {
            if self.recency.place(table.id(page)) == Place::Lent {
                table.drop_copy(page);
                self.recency.put(table.id(page), Place::Fresh);
            }
        }
    }

    /// The guest is about to use a page in RAM, so a copy on its way to the store is void.
    pub fn touch(&mut self, id: PageId) {
        debug_assert!(!self.is_away(id), "{id:?} is not in RAM");
        self.void_copies(id);
        self.recency.touched(id);
    }

    /// Moves one more resident page to the watched segment, if that is short. The caller arms it.
    pub fn watch_next(&mut self) -> Option<PageId> {
        self.recency.next_to_watch()
    }

    /// Has all of a huge page watched, with the part that [`Self::watch_next`] gave.
    pub fn watch_frame(&mut self, table: &PageTable, pages: Range<u32>) {
        (self.recency).watch_together(table.id(pages.start).0..table.id(pages.end).0);
    }

    /// Puts the resident ones of `pages` next to each other, as the newest of `place`.
    pub fn regroup(&mut self, table: &PageTable, pages: Range<u32>, place: Place) {
        for id in pages.map(|page| table.id(page)) {
            if self.in_ram(id) == Some(State::Resident) {
                self.recency.put(id, place);
            }
        }
    }

    /// Makes the oldest page of `place` a leaving one.
    pub fn pick_oldest(&mut self, place: Place) -> Option<PageId> {
        self.recency.take_oldest(place)
    }

    /// Begins another round of rechecks, if the last is over.
    pub fn renew_rechecks(&mut self) {
        self.recency.renew_rechecks();
    }

    /// Makes a search's next candidate a leaving one.
    pub fn pick_candidate(&mut self, seeking: Seeking) -> Option<PageId> {
        match seeking {
            Seeking::Cold | Seeking::Oldest => self.pick_oldest(Place::Watched),
            Seeking::ColdIncompressible => self.pick_oldest(Place::Incompressible),
            Seeking::Changed => self.recency.take_next_to_recheck(),
        }
    }

    /// Makes a page a leaving one if it is resident, and says whether it was.
    pub fn pick(&mut self, id: PageId) -> bool {
        let resident = self.in_ram(id) == Some(State::Resident);
        if resident {
            self.recency.put(id, Place::Leaving);
        }
        resident
    }

    /// Says whether a leaving page is what a search is after. If not, it stays.
    pub fn judge(&mut self, id: PageId, seeking: Seeking, touched: bool) -> bool {
        self.expect_leaving(id);
        match (seeking, touched) {
            (Seeking::Changed, false) if !self.recency.is_untried(id) => {
                self.recency.put_rechecked(id)
            }
            (Seeking::Changed, true) => {
                self.recency.take_untried(id);
                return true;
            }
            (Seeking::ColdIncompressible, true) => self.recency.put(id, Place::Fresh),
            (Seeking::Cold, true) => self.recency.touched(id),
            (Seeking::Cold, false) => return self.recency.confirm_cold(id),
            _ => return true,
        }
        false
    }

    /// A leaving page cannot go just now, and is the next to be picked from `place`.
    pub fn put_back(&mut self, id: PageId, place: Place) {
        self.expect_leaving(id);
        self.recency.put_oldest(id, place);
    }

    /// A leaving page does not compress, or could not be spilled.
    pub fn reject(&mut self, id: PageId) {
        self.expect_leaving(id);
        self.recency.put(id, Place::Incompressible);
    }

    /// Nor does a page that a recheck has tried. Only one that was touched loses its turn to spill.
    pub fn reject_again(&mut self, id: PageId) {
        self.expect_leaving(id);
        match self.recency.take_untried(id) {
            true => self.recency.put_rechecked(id),
            false => self.reject(id),
        }
    }

    /// A leaving page is expected not to compress, and waits until a recheck has time for it.
    pub fn pass_over(&mut self, id: PageId) {
        self.expect_leaving(id);
        self.recency.pass_over(id);
    }

    /// A device holds a page that was leaving, or was unpinned to be tested. Any loan ends.
    pub fn pin(&mut self, table: &mut PageTable, page: u32) {
        debug_assert!(matches!(
            self.state(table, page),
            State::Leaving | State::Resident
        ));
        table.drop_copy(page);
        self.recency.pin(table.id(page));
        table.settle(&mut self.budget);
    }

    /// Makes the page that has been pinned longest a resident one.
    pub fn unpin_oldest(&mut self) -> Option<PageId> {
        let id = self.recency.pinned().next()?;
        self.recency.put(id, Place::Fresh);
        Some(id)
    }

    /// Sorted pages that are leaving or stored are to be copied, while faults and discards go on.
    pub fn begin_copying(&mut self, ids: &Picks, to: Destination) {
        if to == Destination::Store {
            ids.iter().for_each(|&id| self.expect_leaving(id));
        }
        self.in_flight.push((ids.clone(), 0, to));
    }

    /// A bit for each page of the oldest such batch whose copy is void.
    pub fn void_copies_to(&self, to: Destination) -> u64 {
        let oldest = self.in_flight.iter().find(|batch| batch.2 == to);
        oldest.expect("it was begun").1
    }

    /// The same, once that batch is done.
    pub fn end_copying(&mut self, to: Destination) -> u64 {
        let oldest = self.in_flight.iter().position(|batch| batch.2 == to);
        self.in_flight.remove(oldest.expect("it was begun")).1
    }

    pub fn is_spilling(&self) -> bool {
        self.in_flight.iter().any(|it| it.2 == Destination::Spill)
    }

    pub fn pages_in_flight(&self) -> u64 {
        self.in_flight.iter().map(|it| it.0.len() as u64).sum()
    }

    fn void_copies(&mut self, id: PageId) {
        for (ids, void, _) in &mut self.in_flight {
            *void |= ids.binary_search(&id).map_or(0, |slot| 1 << slot);
        }
    }

    /// Puts copies of leaving pages in the store.
    pub fn store(
        &self,
        table: &mut PageTable,
        pages: Range<u32>,
        copies: &[Encoded],
    ) -> bellows_compressor::Result<()> {
        pages.zip(copies).try_for_each(|(page, copy)| {
            self.expect_leaving(table.id(page));
            table.drop_kept(page);
            table.store.put(PageIndex(page), copy)
        })
    }

    /// Replaces a page's lz4 copy with a denser one, if it has been away since `eviction`.
    pub fn recode(
        &mut self,
        table: &mut PageTable,
        id: PageId,
        eviction: u32,
        copy: &Encoded,
    ) -> bellows_compressor::Result<()> {
        let page = PageIndex(id.0 - table.base);
        let stayed = self.is_away(id) && self.recency.eviction(id) == eviction;
        if stayed && table.store.codec(page) == Some(Codec::Lz4) {
            table.store.put(page, copy)?;
            table.settle(&mut self.budget);
        }
        Ok(())
    }

    /// Encrypts `contents` as the copies of sorted pages that are leaving or stored. One such batch may
    /// be on its way to the spill file at a time.
    pub fn begin_spill(
        &mut self,
        table: &mut PageTable,
        pages: &[u32],
        contents: &mut [Page],
    ) -> Writing {
        let may_spill = |&page| matches!(self.state(table, page), State::Leaving | State::Stored);
        debug_assert!(pages.iter().all(may_spill));
        pages.iter().for_each(|&page| table.drop_kept(page));
        let ids = pages.iter().map(|&page| table.id(page)).collect();
        self.begin_copying(&ids, Destination::Spill);
        table.spill.begin_write(pages, contents)
    }

    /// Makes spilled pages of those that were written and have not changed. The other leaving ones stay
    /// as incompressible.
    pub fn end_spill(
        &mut self,
        table: &mut PageTable,
        writing: &Writing,
        contents: &[Page],
        now: Duration,
    ) -> Result<()> {
        let void = self.end_copying(Destination::Spill);
        let spilled = (table.spill).end_write(&mut table.store, writing, contents, void);
        let peak = &mut table.counts.peak_spilled_pages;
        *peak = table.store.usage().spilled_pages.max(*peak);
        let mut leaving = ArrayVec::<_, BATCH_PAGES>::new();
        for (at, &page) in writing.pages.iter().enumerate() {
            match () {
                () if void >> at & 1 == 1 || self.is_away(table.id(page)) => {}
                () if spilled >> at & 1 == 1 => leaving.push(page),
                () => self.reject(table.id(page)),
            }
        }
        for run in leaving.chunk_by(|a, b| a + 1 == *b) {
            self.evict(table, run[0]..run[run.len() - 1] + 1, now)?;
        }
        table.settle(&mut self.budget);
        Ok(())
    }

    /// Punches leaving pages that are protected and all zeros, and so need no copy.
    pub fn drop_zeros(&mut self, table: &mut PageTable, pages: Range<u32>) -> Result<()> {
        for page in pages.clone() {
            self.expect_leaving(table.id(page));
            table.drop_copy(page);
        }
        fail_point!("bloat.found");
        (table.ram().punch(pages.clone())).during("free guest pages")?;
        fail_point!("bloat.punched");
        table.stretches.note_thinned(pages.start);
        pages.for_each(|page| self.write_off(table, page));
        table.settle(&mut self.budget);
        Ok(())
    }

    /// Punches leaving pages, which are protected and have copies. `now` counts from any fixed
    /// instant.
    pub fn evict(&mut self, table: &mut PageTable, pages: Range<u32>, now: Duration) -> Result<()> {
        for page in pages.clone() {
            self.expect_leaving(table.id(page));
            assert!(!table.is_kept(page), "the copy of page {page} may be stale");
            debug_assert_ne!(table.location(page), Location::Absent, "page {page}");
        }
        table.settle(&mut self.budget);
        fail_point!("evict.stored");
        (table.ram().punch(pages.clone())).during("free guest pages")?;
        fail_point!("evict.punched");
        for page in pages {
            self.recency.evicted(table.id(page), now);
            table.left(page);
        }
        table.settle(&mut self.budget);
        Ok(())
    }

    /// The VMM says that it has discarded these pages.
    ///
    /// Copies go. A page in RAM is written off only if it really is a hole, and is not punched
    /// here: the VMM went on when the event was read, so the guest may be using it again. A lent
    /// page is the exception, since the guest cannot have written to it.
    pub fn discard(&mut self, table: &mut PageTable, pages: Range<u32>) -> Result<()> {
        // The first page that may be in the file. Looked up when it is needed.
        let mut present = None;
        let mut next = pages.start;
        while let page = table.store.skip_to_stretch(next)
            && page < pages.end
        {
            next = page + 1;
            if page == pages.start || page.is_multiple_of(STRETCH_PAGES) {
                table.stretches.note_thinned(page);
            }
            let id = table.id(page);
            if self.is_away(id) {
                table.drop_copy(page);
                self.void_copies(id);
                self.recency.forget(id);
                continue;
            }
            if present.is_none_or(|present| present < page) {
                let next = table.ram().next_resident(page);
                present = Some(next.during("inspect guest RAM")?.unwrap_or(u32::MAX));
            }
            if present == Some(page) && self.recency.place(id) == Place::Lent {
                (table.ram().punch(page..page + 1)).during("free guest pages")?;
            } else if present == Some(page) {
                table.stretches.set_huge(page, false);
                // The VMM may be about to punch it again, so it must not reach the store first.
                self.void_copies(id);
                self.recency.put(id, Place::Fresh);
                continue;
            }
            self.write_off(table, page);
        }
        table.settle(&mut self.budget);
        Ok(())
    }

    /// Forgets a page that we took to be in RAM.
    fn write_off(&mut self, table: &mut PageTable, page: u32) {
        table.drop_copy(page);
        self.void_copies(table.id(page));
        self.recency.forget(table.id(page));
        table.left(page);
    }

    /// Compares our count with the kernel's, and believes the kernel. Returns the first page that
    /// has appeared in the place of an evicted one. Its copy, which stays, is the only good one.
    pub fn audit(&mut self, table: &mut PageTable) -> Result<Option<u32>> {
        table.spill.trim()?;
        let held = table.ram().resident_pages().during("measure guest RAM")?;
        let (counted, mut replaced) = (table.counts.resident, None);
        if held > counted || held + AUDIT_SHORTFALL_PAGES < counted {
            self.resync(table, 0..table.len(), Place::Fresh, |_, page| {
                replaced = replaced.or(Some(page))
            })?;
        }
        self.drop_empty_stretches(table)?;
        table.settle(&mut self.budget);
        Ok(replaced)
    }

    /// Makes the states of `pages` match the RAM file. A page that is new to them goes to
    /// `place`, and is shown to `has_copy` if it has one.
    fn resync(
        &mut self,
        table: &mut PageTable,
        pages: Range<u32>,
        place: Place,
        mut has_copy: impl FnMut(&mut PageTable, u32),
    ) -> Result<()> {
        let (mut next, end) = (pages.start, pages.end);
        while next < end {
            // Finding the end of a run takes as long as the run is, however little of it is wanted.
            let run = match pages.len() == table.len() as usize {
                true => table.ram().next_resident_run(next),
                false => (table.ram().next_resident(next)).map(|at| at.map(|at| at..at + 1)),
            };
            let run = run.during("inspect guest RAM")?.unwrap_or(end..end);
            let run = run.start.min(end)..run.end.min(end);
            while let page = table.store.skip_to_stretch(next)
                && page < run.start
            {
                next = page + 1;
                if !self.is_away(table.id(page)) {
                    table.stretches.note_thinned(page);
                    self.write_off(table, page);
                }
            }
            next = run.end;
            for page in run {
                if self.is_away(table.id(page)) {
                    self.add_stretch(table, page);
                    if table.location(page) != Location::Absent {
                        has_copy(table, page);
                    }
                    self.recency.forget(table.id(page));
                    self.recency.put(table.id(page), place);
                    table.entered(page);
                }
            }
        }
        table.settle(&mut self.budget);
        Ok(())
    }
}
