//! The moves out of RAM: a page is copied, and then punched.

use std::ops::Range;
use std::time::Duration;

use arrayvec::ArrayVec;
use bellows_compressor::{Codec, Encoded, Page, PageIndex};
use bellows_policy::{BATCH_PAGES, PageId};
use fail::fail_point;

use super::{Destination, PageStates, Picks, State};
use crate::error::{During, Result};
use crate::pages::spill::Writing;
use crate::pages::table::{Location, PageTable};

impl PageStates {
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

    pub(super) fn void_copies(&mut self, id: PageId) {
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

    /// Punches leaving pages that are protected and as their snapshot has them, and so need no copy.
    pub fn give_back(
        &mut self,
        table: &mut PageTable,
        pages: Range<u32>,
        now: Duration,
    ) -> Result<()> {
        pages.clone().for_each(|page| table.unclaim(page));
        self.evict(table, pages, now)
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
}
