//! What a restored guest's table knows of its snapshot.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use bellows_policy::STRETCH_PAGES;

use super::origin::Origin;
use super::table::PageTable;

impl PageTable {
    pub fn origin(&self) -> Option<&Rc<RefCell<Origin>>> {
        Some(&self.heritage.as_ref()?.origin)
    }

    /// Takes the one of `origins` that is the same file as its own, and otherwise returns its own.
    pub fn share_origin(&mut self, origins: &[Rc<RefCell<Origin>>]) -> Option<Rc<RefCell<Origin>>> {
        let own = &mut self.heritage.as_mut()?.origin;
        let Some(same) = (origins.iter()).find(|it| it.borrow().is_same_as(&own.borrow())) else {
            return Some(Rc::clone(own));
        };
        *own = Rc::clone(same);
        None
    }

    /// How many pages are only in the snapshot.
    pub fn inherited_pages(&self) -> u32 {
        self.heritage.as_ref().map_or(0, |it| it.unclaimed.count())
    }

    /// Whether a page is inherited, and has to be read from the disk first.
    pub fn is_on_disk(&self, page: u32) -> bool {
        self.is_inherited(page)
            && self
                .origin()
                .is_some_and(|it| !it.borrow_mut().is_ready(page))
    }

    /// Whether it is inherited and ready, and was in RAM when the snapshot was taken.
    pub fn is_of_working_set(&self, page: u32) -> bool {
        self.is_inherited(page)
            && (self.origin()).is_some_and(|it| it.borrow_mut().is_ready_and_working(page))
    }

    /// The stretches that have a page with contents, or may have.
    pub fn stretches_in_use(&self) -> Vec<Range<u32>> {
        let all = (0..self.len()).step_by(STRETCH_PAGES as usize);
        let inherits = |pages: &Range<u32>| {
            (self.heritage.as_ref()).is_some_and(|it| it.unclaimed.has_any(pages.clone()))
        };
        (all.map(|first| self.stretch_around(first)))
            .filter(|pages| self.has_stretch(pages.start) || inherits(pages))
            .collect()
    }

    /// These pages are no longer as the snapshot has them.
    pub(super) fn claim(&mut self, pages: Range<u32>) {
        if let Some(heritage) = &mut self.heritage {
            pages.for_each(|page| heritage.unclaimed.set(page, false));
        }
    }

    /// This one is again.
    pub(super) fn unclaim(&mut self, page: u32) {
        self.drop_copy(page);
        let heritage = self
            .heritage
            .as_mut()
            .expect("it was compared with its snapshot");
        heritage.unclaimed.set(page, true);
    }
}
