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
use bellows_policy::{BATCH_PAGES, PageId, Place, Recency};
use fail::fail_point;

use super::budget::Budget;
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
    /// The sorted batches that are being encoded, oldest first, each with a bit for every page
    /// whose copy is void. A state cannot say that, as a page may be leaving for a second time.
    in_flight: ArrayVec<(Picks, u64), WORKER_BATCHES>,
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
        (self.recency.storage().allocate(table.ids())).during("allocate recency nodes")?;
        table.counts.charged_bytes = table.used_bytes();
        self.budget.book(|block| block.charge(table.used_bytes()));
        Ok(())
    }

    /// Puts the pages that the last pager left in RAM in `place`, and drops their copies.
    pub fn adopt(&mut self, table: &mut PageTable, place: Place) -> Result<()> {
        self.resync(table, place, PageTable::drop_copy)
    }

    /// Forgets a VM that has no page in flight, and leaves its files as they are.
    pub fn detach(&mut self, table: &PageTable) -> Result<()> {
        table.ids().for_each(|id| self.recency.forget(PageId(id)));
        (self.recency.storage().release(table.ids())).during("release recency nodes")?;
        (self.budget).book(|block| block.credit(table.counts.charged_bytes));
        Ok(())
    }

    /// Away pages have been put in RAM. Lent ones must be from the store.
    pub fn install(&mut self, table: &mut PageTable, pages: Range<u32>, old_copy: OldCopy) {
        for page in pages {
            let id = table.id(page);
            debug_assert!(self.is_away(id), "page {page} is in RAM");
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
            table.counts.resident += 1;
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

    /// Sorted, leaving pages are to be copied while faults and discards go on.
    pub fn begin_copying(&mut self, ids: &Picks) {
        ids.iter().for_each(|&id| self.expect_leaving(id));
        self.in_flight.push((ids.clone(), 0));
    }

    /// The oldest of those batches is done. Returns a bit for each page whose copy is void.
    pub fn end_copying(&mut self) -> u64 {
        self.in_flight.remove(0).1
    }

    pub fn pages_in_flight(&self) -> u64 {
        self.in_flight.iter().map(|(ids, _)| ids.len() as u64).sum()
    }

    fn void_copies(&mut self, id: PageId) {
        for (ids, void) in &mut self.in_flight {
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

    /// Puts `contents` in the spill file as the copies of leaving or stored pages, and leaves them
    /// encrypted. Says how many, from the first, got there.
    pub fn spill(&mut self, table: &mut PageTable, pages: &[u32], contents: &mut [Page]) -> usize {
        let may_spill = |&page| matches!(self.state(table, page), State::Leaving | State::Stored);
        debug_assert!(pages.iter().all(may_spill));
        pages.iter().for_each(|&page| table.drop_kept(page));
        let written = table.spill.write(&mut table.store, pages, contents);
        let peak = &mut table.counts.peak_spilled_pages;
        *peak = table.store.usage().spilled_pages.max(*peak);
        table.settle(&mut self.budget);
        written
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
            table.counts.resident -= 1;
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
        for page in pages {
            let id = table.id(page);
            if self.is_away(id) {
                table.drop_copy(page);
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
        table.counts.resident -= 1;
    }

    /// Compares our count with the kernel's, and believes the kernel. Returns the first page that
    /// has appeared in the place of an evicted one. Its copy, which stays, is the only good one.
    pub fn audit(&mut self, table: &mut PageTable) -> Result<Option<u32>> {
        table.spill.trim()?;
        let held = table.ram().resident_pages().during("measure guest RAM")?;
        let (counted, mut replaced) = (table.counts.resident, None);
        if held > counted || held + AUDIT_SHORTFALL_PAGES < counted {
            self.resync(table, Place::Fresh, |_, page| {
                replaced = replaced.or(Some(page))
            })?;
        }
        table.settle(&mut self.budget);
        Ok(replaced)
    }

    /// Makes a VM's states match its RAM file, page for page. A page that is new to them goes to
    /// `place`, and is shown to `has_copy` if it has one.
    fn resync(
        &mut self,
        table: &mut PageTable,
        place: Place,
        mut has_copy: impl FnMut(&mut PageTable, u32),
    ) -> Result<()> {
        let (mut next, end) = (0, table.len());
        while next < end {
            let run = table.ram().next_resident_run(next);
            let run = run.during("inspect guest RAM")?.unwrap_or(end..end);
            for page in next..run.start {
                if !self.is_away(table.id(page)) {
                    self.write_off(table, page);
                }
            }
            next = run.end;
            for page in run {
                if self.is_away(table.id(page)) {
                    if table.location(page) != Location::Absent {
                        has_copy(table, page);
                    }
                    self.recency.forget(table.id(page));
                    self.recency.put(table.id(page), place);
                    table.counts.resident += 1;
                }
            }
        }
        table.settle(&mut self.budget);
        Ok(())
    }
}
