//! The automatic mode. It works through `keep_unused` alone, so the ledger never sees it.

use std::time::Duration;

use bellows_policy::{Observation, PAGE_BYTES, Reclaimer};

use crate::books::Books;

impl Books {
    /// Decides anew what to take from each block. Its next objectives carry that to its pager.
    pub fn reclaim(&mut self, now: Duration) {
        self.tally.reclaimed_bytes = 0;
        for (name, block) in &self.active {
            let (Some(entry), summary) = (self.blocks.get_mut(name), block.summary()) else {
                continue;
            };
            let seen = Observation {
                now,
                dram_bytes: summary.dram_bytes,
                used_bytes: summary.used_bytes,
                promoted_bytes: summary.work.promoted_pages * PAGE_BYTES,
            };
            match entry.terms.promotion_target_percent {
                0.0 => entry.reclaimer = Reclaimer::default(),
                target => entry.reclaimer.observe(seen, target),
            }
            self.tally.reclaimed_bytes += entry.reclaimed_bytes(&summary);
        }
    }
}
