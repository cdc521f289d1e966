//! One VM's search for pages that have gone cold.

use std::collections::VecDeque;
use std::time::Instant;

use bellows_compressor::{CLUSTER_PAGES, PageIndex};
use bellows_policy::ColdAge;
use bellows_policy::tuning::{SWEEP_CLUSTERS, SWEEP_PAGES, SWEEP_REST, SWEEP_REST_PER_PAGE};

const CANDIDATES: usize = SWEEP_CLUSTERS * CLUSTER_PAGES;

#[derive(Default)]
pub(super) struct Sweep {
    pub age: ColdAge,
    cursor: u32,
    candidates: VecDeque<PageIndex>,
    /// A cluster has been gathered since the cursor was last at the start.
    fruitful: bool,
    resume_at: Option<Instant>,
    /// Until then the cold tier is taken to be full.
    refused_until: Option<Instant>,
}

impl Sweep {
    /// Looks at some more of the VM's `pages`. Says whether it has enough for a cluster.
    pub fn search(&mut self, pages: u32, is_cold: impl Fn(PageIndex) -> bool) -> bool {
        let end = pages.min(self.cursor + SWEEP_PAGES);
        while self.cursor < end && self.candidates.len() < CANDIDATES {
            (self.candidates).extend(Some(PageIndex(self.cursor)).filter(|&page| is_cold(page)));
            self.cursor += 1;
        }
        let lapped = self.cursor == pages;
        self.candidates.len() >= if lapped { CLUSTER_PAGES } else { CANDIDATES }
    }

    /// Passes over memory that was never touched.
    pub fn skip(&mut self, to: impl FnOnce(u32) -> u32) {
        self.cursor = to(self.cursor);
    }

    pub fn next_candidate(&mut self) -> Option<PageIndex> {
        self.candidates.pop_front()
    }

    /// Follows each search. After a lap in which no cluster was gathered, the sweep rests.
    pub fn end_step(&mut self, pages: u32, described: u32, gathered: bool, now: Instant) {
        self.fruitful |= gathered;
        if self.cursor == pages {
            self.cursor = 0;
            if !std::mem::take(&mut self.fruitful) {
                self.candidates.clear();
                self.resume_at = Some(now + SWEEP_REST + SWEEP_REST_PER_PAGE * described);
            }
        }
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.resume_at > Some(now)
    }

    pub fn note_refusal(&mut self, now: Instant) {
        self.refused_until = Some(now + SWEEP_REST);
    }

    pub fn is_refused(&self, now: Instant) -> bool {
        self.refused_until > Some(now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lap_that_gathers_nothing_is_followed_by_a_rest() {
        let (mut sweep, now) = (Sweep::default(), Instant::now());
        assert!(sweep.search(100, |page| page.0 < 20));
        sweep.end_step(100, 100, true, now);
        assert!(!sweep.is_resting(now));
        while sweep.next_candidate().is_some() {}
        assert!(!sweep.search(100, |page| page.0 < 3));
        sweep.end_step(100, 100, false, now);
        assert!(sweep.is_resting(now) && !sweep.is_resting(now + 2 * SWEEP_REST));
        assert_eq!(sweep.next_candidate(), None);
    }
}
