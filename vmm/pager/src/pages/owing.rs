//! Which of a table's pages a copy of its memory still lacks.

use std::ops::Range;

use bellows_compressor::snapshot::Shipment;
use bellows_compressor::{self as store, PageIndex};

use super::page_set::PageSet;
use super::table::{Location, PageTable};

impl PageTable {
    /// Begins a copy, which lacks all pages of `stretches`.
    pub fn start_owing(&mut self, stretches: Vec<Range<u32>>) {
        let owed = self.owed.insert(PageSet::default());
        stretches.into_iter().for_each(|pages| owed.insert(pages));
    }

    pub fn stop_owing(&mut self) {
        self.owed = None;
        self.store.end_shipping();
    }

    pub fn owed_pages(&self) -> u32 {
        self.owed.as_ref().map_or(0, PageSet::count)
    }

    /// The first that is owed from `page` on.
    pub fn next_owed(&self, page: u32) -> Option<u32> {
        self.owed.as_ref()?.next(page)
    }

    /// These pages have changed, or may do so unseen from now on.
    pub fn owe(&mut self, pages: Range<u32>) {
        (self.owed.iter_mut()).for_each(|owed| owed.insert(pages.clone()));
    }

    /// The copy has been given a page that cannot change unseen.
    pub fn pay(&mut self, page: u32) {
        self.owed.iter_mut().for_each(|owed| owed.remove(page));
    }

    /// Gives it one that is away and not spilled.
    pub fn ship(&mut self, page: u32, out: &mut Shipment) -> store::Result<()> {
        match self.location(page) {
            Location::Absent => out.add_zeros(page..page + 1),
            Location::Inherited => out.add_inherited(page..page + 1),
            _ => self.store.ship(PageIndex(page), out)?,
        }
        self.pay(page);
        Ok(())
    }
}
