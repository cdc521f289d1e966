//! The moves that follow what others have done to the RAM file.

use std::ops::Range;

use bellows_policy::tuning::AUDIT_SHORTFALL_PAGES;
use bellows_policy::{Place, STRETCH_PAGES};

use super::PageStates;
use crate::error::{During, Result};
use crate::pages::table::{Location, PageTable};

impl PageStates {
    /// Takes `pages` as the RAM file has them. Those that are new go to `place`, and lose their copies.
    pub fn adopt(&mut self, table: &mut PageTable, pages: Range<u32>, place: Place) -> Result<()> {
        self.resync(table, pages, place, PageTable::drop_copy)
    }

    /// The VMM says that it has discarded these pages.
    ///
    /// Copies go. A page in RAM is written off only if it really is a hole, and is not punched
    /// here: the VMM went on when the event was read, so the guest may be using it again. A lent
    /// page is the exception, since the guest cannot have written to it.
    pub fn discard(&mut self, table: &mut PageTable, pages: Range<u32>) -> Result<()> {
        table.claim(pages.clone());
        table.owe(pages.clone());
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
    pub(super) fn write_off(&mut self, table: &mut PageTable, page: u32) {
        table.drop_copy(page);
        table.owe(page..page + 1);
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
                    table.owe(page..page + 1);
                    table.entered(page);
                }
            }
        }
        table.settle(&mut self.budget);
        Ok(())
    }
}
