//! Compresso's two-level predictor, here to spare a stream of incompressible pages the codecs.

use crate::recency::PageId;
use crate::units::BATCH_PAGES;

const REGION_PAGES: u32 = 1024;
/// Regions 16 GiB apart share a counter.
const REGIONS: usize = 4096;
const LOCAL_MAX: u8 = 3;
const GLOBAL_MAX: u8 = 7;
/// This many neighbours in each batch's worth are always tried, so that the stream's end shows.
const PROBE_PAGES: usize = 4;

/// A two-bit counter for each region and a three-bit one for the block. A page is expected not to
/// compress when both have their top bit set.
pub struct Predictor {
    local: [u8; REGIONS],
    global: u8,
}

impl Default for Predictor {
    fn default() -> Self {
        Self {
            local: [0; REGIONS],
            global: 0,
        }
    }
}

fn region(page: PageId) -> usize {
    (page.0 / REGION_PAGES) as usize % REGIONS
}

impl Predictor {
    /// Whether `page` is worth encoding.
    pub fn should_try(&self, page: PageId) -> bool {
        self.global <= GLOBAL_MAX / 2
            || self.local[region(page)] <= LOCAL_MAX / 2
            || page.0 as usize % BATCH_PAGES < PROBE_PAGES
    }

    /// Learns from a sorted batch that was encoded. `compressed` is asked by position.
    pub fn learn(&mut self, batch: &[PageId], compressed: impl Fn(usize) -> bool) {
        let (mut at, mut any) = (0, false);
        for pages in batch.chunk_by(|a, b| region(*a) == region(*b)) {
            let some = (at..at + pages.len()).any(&compressed);
            let local = &mut self.local[region(pages[0])];
            *local = if some { 0 } else { LOCAL_MAX.min(*local + 1) };
            (at, any) = (at + pages.len(), any || some);
        }
        self.global = if any {
            self.global.saturating_sub(1)
        } else {
            GLOBAL_MAX.min(self.global + 1)
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pages of 64 MiB that are passed over.
    fn passed_over(compresses: impl Fn(u32) -> bool) -> Vec<u32> {
        let (mut predictor, mut skipped) = (Predictor::default(), Vec::new());
        for first in (0..16384).step_by(BATCH_PAGES) {
            let batch = (first..).take(BATCH_PAGES).map(PageId);
            let (tried, rest): (Vec<_>, _) = batch.partition(|&page| predictor.should_try(page));
            predictor.learn(&tried, |at| compresses(tried[at].0));
            skipped.extend(rest.iter().map(|page| page.0));
        }
        skipped
    }

    #[test]
    fn a_stream_is_passed_over_but_for_its_probes() {
        // Four batches teach the global counter, and two each later region's.
        assert_eq!(passed_over(|_| false).len(), (12 + 15 * 14) * 60);
    }

    #[test]
    fn the_end_of_a_stream_costs_one_batch() {
        let skipped = passed_over(|page| page >= 1536);
        assert_eq!(skipped.iter().filter(|&&page| page >= 1536).count(), 60);
    }

    #[test]
    fn a_mixture_is_always_tried() {
        assert_eq!(passed_over(|page| page % 50 == 7), [0; 0]);
    }
}
