//! The moves among the states of pages in RAM, by which some are picked to leave.

use std::ops::Range;

use bellows_policy::{PageId, Place};

use super::{PageStates, Seeking, State};
use crate::pages::table::PageTable;

impl PageStates {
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
}
