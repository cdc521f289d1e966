//! A search of one VM's table for pages that are due a denser form.

use std::collections::VecDeque;
use std::ops::Range;
use std::time::Instant;

use bellows_compressor::PageIndex;
use bellows_policy::tuning::{SWEEP_PAGES, SWEEP_REST, SWEEP_REST_PER_PAGE};

pub(super) struct Sweep {
    /// How many candidates will do at the end of a lap, and how many it stops at before that.
    wanted: Range<usize>,
    /// How many times as long as usual it rests.
    patience: u32,
    cursor: u32,
    candidates: VecDeque<PageIndex>,
    /// Something has been gathered since the cursor was last at the start.
    fruitful: bool,
    resume_at: Option<Instant>,
}

impl Sweep {
    pub fn new(wanted: Range<usize>, patience: u32) -> Self {
        Self {
            wanted,
            patience,
            cursor: 0,
            candidates: VecDeque::new(),
            fruitful: false,
            resume_at: None,
        }
    }

    /// Passes over memory that was never touched.
    pub fn skip(&mut self, to: impl FnOnce(u32) -> u32) {
        self.cursor = to(self.cursor);
    }

    /// Looks at some more of the VM's `pages`. Says whether it has enough.
    pub fn search(&mut self, pages: u32, is_due: impl Fn(PageIndex) -> bool) -> bool {
        let end = pages.min(self.cursor + SWEEP_PAGES);
        while self.cursor < end && self.candidates.len() < self.wanted.end {
            (self.candidates).extend(Some(PageIndex(self.cursor)).filter(|&page| is_due(page)));
            self.cursor += 1;
        }
        let lapped = self.cursor == pages;
        self.candidates.len()
            >= if lapped {
                self.wanted.start
            } else {
                self.wanted.end
            }
    }

    pub fn candidates(&mut self) -> impl Iterator<Item = PageIndex> {
        std::iter::from_fn(|| self.candidates.pop_front())
    }

    /// Follows each search. After a lap in which nothing was gathered, the sweep rests, for longer the
    /// more pages are `described`.
    pub fn end_step(&mut self, pages: u32, described: u32, gathered: bool, now: Instant) {
        self.fruitful |= gathered;
        if self.cursor == pages {
            self.cursor = 0;
            if !std::mem::take(&mut self.fruitful) {
                self.candidates.clear();
                let rest = SWEEP_REST + SWEEP_REST_PER_PAGE * described;
                self.resume_at = Some(now + rest * self.patience);
            }
        }
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.resume_at > Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lap_that_gathers_nothing_is_followed_by_a_rest() {
        let (mut sweep, now) = (Sweep::new(16..32, 1), Instant::now());
        assert!(sweep.search(100, |page| page.0 < 20));
        sweep.end_step(100, 100, true, now);
        assert!(!sweep.is_resting(now));
        assert_eq!(sweep.candidates().count(), 20);
        assert!(!sweep.search(100, |page| page.0 < 3));
        sweep.end_step(100, 100, false, now);
        assert!(sweep.is_resting(now) && !sweep.is_resting(now + 2 * SWEEP_REST));
        assert_eq!(sweep.candidates().next(), None);
    }
}
