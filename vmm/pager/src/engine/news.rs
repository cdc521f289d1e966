//! Tells when a block's status has changed, and when it has been still for long enough to sleep on.

use std::time::{Duration, Instant};

use bellows_policy::Rung;
use bellows_policy::tuning::{AUDIT_EVERY, STILL_AFTER, TICK};

use super::block::Block;
use super::guest::Guest;

/// What changes with nearly everything that a status says.
#[derive(Default, PartialEq)]
struct Digest {
    used_bytes: u64,
    rung: Rung,
    /// Faults that were served, huge pages, pinned pages, and guests that are over.
    counts: u64,
}

pub(super) struct News {
    digest: Digest,
    changed_at: Instant,
    is_untold: bool,
}

impl News {
    pub fn new() -> Self {
        Self {
            digest: Digest::default(),
            changed_at: Instant::now(),
            is_untold: false,
        }
    }

    /// Follows each pass. The time that a fault has waited is part of the status.
    pub fn observe(&mut self, block: &Block) {
        let counts = block.guests.iter().map(|guest| {
            let frames = u64::from(guest.pages.stretches.huge_frames());
            let cold_pages = guest.pages.store().usage().cold_pages;
            guest.faults.latency.total_ns + frames + cold_pages + u64::from(guest.is_live())
        });
        let digest = Digest {
            used_bytes: block.states.budget.used(),
            rung: block.states.budget.rung(),
            counts: counts.sum::<u64>() + u64::from(block.states.recency().pinned_count()),
        };
        let is_troubled = |guest: &Guest| guest.pages.spill.trouble().is_some();
        if std::mem::replace(&mut self.digest, digest) != self.digest
            || block.guests.are_waiting()
            || block.guests.iter().any(is_troubled)
        {
            (self.changed_at, self.is_untold) = (block.now(), true);
        }
    }

    pub fn take(&mut self) -> bool {
        std::mem::take(&mut self.is_untold)
    }

    /// The longest that the pager may sleep.
    pub fn tick(&self, now: Instant) -> Duration {
        match now - self.changed_at >= STILL_AFTER && self.digest.rung == Rung::Within {
            true => AUDIT_EVERY,
            false => TICK,
        }
    }
}
