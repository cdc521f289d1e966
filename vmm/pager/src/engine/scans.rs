//! Lends pages to a scan that only reads them, so that it costs no encoding and displaces nothing.
//!
//! A lent page is installed write-protected and keeps its stored copy, so evicting it takes only a
//! punch. Whatever could let it change in RAM must end the loan first.

use std::ops::Range;

use bellows_policy::{BATCH_PAGES, Place, Window};

use super::{Engine, Progress, Runs};
use crate::Result;

/// Windows that are not lent after a write to one that was. A write to a lent page is a fault.
const BAN_WINDOWS: u32 = 256;

impl Engine {
    /// Whether a window is part of a long run over pages that would not stay in RAM anyway.
    pub(super) fn should_lend(&mut self, index: usize, window: &Window) -> bool {
        if window.step != 1 || window.span.len() < BATCH_PAGES {
            return false;
        }
        let guest = &mut self.guests[index];
        let banned = guest.lending_ban > 0;
        guest.lending_ban = guest.lending_ban.saturating_sub(1);
        let ids = window.pages().map(|page| guest.id(page));
        let recent = ids.filter(|&id| self.recency.would_have_stayed(id)).count();
        !banned && recent < BATCH_PAGES / 4 && self.block.can_lend(&self.supply())
    }

    /// Makes the lent pages among `pages` ordinary ones. They stay protected.
    pub(super) fn end_loans(&mut self, index: usize, pages: Range<u32>) {
        let guest = &mut self.guests[index];
        for page in pages {
            if self.recency.place(guest.id(page)) == Place::Lent {
                guest.drop_stored(page);
                self.recency.put(guest.id(page), Place::Fresh);
            }
        }
    }

    /// Ends the loan of a page that the guest wants to write, and of those after it. Returns them.
    pub(super) fn end_loans_for_write(&mut self, index: usize, page: u32) -> Range<u32> {
        let guest = &mut self.guests[index];
        guest.lending_ban = BAN_WINDOWS;
        let lent = (page..guest.region(page).pages.end)
            .take_while(|&page| self.recency.place(guest.id(page)) == Place::Lent)
            .count();
        let pages = page..page + lent as u32;
        self.end_loans(index, pages.clone());
        pages
    }

    /// Takes back all the pages that scans have left behind. One pass can lend several windows, and
    /// loans that piled up would push other pages out.
    pub(super) fn follow_scans(&mut self) -> Result<Progress> {
        let mut progress = Progress::Idle;
        while progress != Progress::Busy && self.recency.has_loans_due() {
            progress = self.recall_loans()?;
        }
        Ok(progress)
    }

    /// Takes back the oldest batch of lent pages.
    pub(super) fn recall_loans(&mut self) -> Result<Progress> {
        let oldest = std::iter::from_fn(|| self.recency.take_oldest(Place::Lent));
        self.picks.chosen.clear();
        self.picks.chosen.extend(oldest.take(BATCH_PAGES));
        self.picks.chosen.sort_unstable();
        // They are protected already. This shows that the mapping is the same and no discard is pending.
        let progress = self.protect_chosen(Place::Lent);
        self.set_pinned_aside()?;
        let mut runs = Runs::default();
        while let Some(run) = runs.next(&self.guests, &self.picks.chosen) {
            self.punch(run.guest, run.pages)?;
        }
        Ok(progress)
    }
}
