//! A VM's metadata, which comes and goes a stretch at a time.

use bellows_compressor::PageIndex;
use bellows_policy::PageId;

use super::PageStates;
use crate::error::{During, Result};
use crate::pages::table::PageTable;

impl PageStates {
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
    pub(super) fn drop_empty_stretches(&mut self, table: &mut PageTable) -> Result<()> {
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
}
