//! Measures how long a block has lived on its grace.

use std::time::Duration;

use crate::control_block::ControlBlock;

/// Gives [`Supply::overdrawn_for`](crate::ladder::Supply::overdrawn_for).
#[derive(Clone, Debug, Default)]
pub struct GraceClock {
    since: Duration,
    /// The most pages in the cold tier since the block was last inside its purchase.
    cold_peak: u64,
}

impl GraceClock {
    /// Restarts the clock if the block is inside its purchase, or its cold tier is still gaining.
    pub fn observe(&mut self, now: Duration, block: &ControlBlock, cold_pages: u64) {
        if block.grace_lent() == 0 || block.balance() >= 0 || cold_pages > self.cold_peak {
            (self.since, self.cold_peak) = (now, cold_pages);
        }
    }

    /// The time since it was restarted.
    pub fn read(&self, now: Duration) -> Duration {
        now.saturating_sub(self.since)
    }
}
