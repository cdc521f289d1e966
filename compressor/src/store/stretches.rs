//! Which parts of the table are allocated.
//!
//! Storing a page allocates its stretch. A caller with a budget does that ahead, so that storing
//! never grows the table.

use std::ops::Range;

use super::Store;
use crate::{PageIndex, Result};

impl Store {
    /// Whether the stretch of `page` is allocated. If not, all of its pages are absent.
    pub fn has_stretch(&self, page: PageIndex) -> bool {
        self.table.has_stretch(page)
    }

    /// The pages of each stretch that is allocated, in order.
    pub fn stretches(&self) -> impl Iterator<Item = Range<u32>> {
        self.table.stretches()
    }

    /// The first page from `page` on whose stretch is allocated, or else [`Self::pages`].
    pub fn skip_to_stretch(&self, page: u32) -> u32 {
        self.table.skip_to_stretch(page)
    }

    /// Allocates the stretch of `page`.
    pub fn add_stretch(&mut self, page: PageIndex) {
        self.table.add_stretch(page);
    }

    /// Frees the stretch of `page` if all of its pages are absent, and says whether it did. A store
    /// of version 1 or 2 frees none.
    pub fn drop_stretch(&mut self, page: PageIndex) -> Result<bool> {
        self.table.drop_stretch(page)
    }
}
