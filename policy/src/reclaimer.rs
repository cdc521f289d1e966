//! The automatic mode: how much of a block's DRAM the host takes back through `keep_unused`.

use std::time::Duration;

use crate::units::{MIB, PAGE_BYTES};

/// The purchase is taken back in this many steps.
const STEPS: u64 = 32;
const STEP_EVERY: Duration = Duration::from_millis(500);
/// The pace near a level that has proved too much.
const CAUTIOUS_STEP_EVERY: Duration = Duration::from_secs(60);
/// Promotions may run this many minutes ahead of the target.
const BURST_MINUTES: f64 = 0.25;
/// The longest that a past excess keeps the host waiting, in minutes.
const MAX_DEBT_MINUTES: f64 = 5.0;

/// What the host sees of a block.
#[derive(Clone, Copy, Debug)]
pub struct Observation {
    /// Counted from any fixed instant.
    pub now: Duration,
    /// The purchase.
    pub dram_bytes: u64,
    /// What the block uses.
    pub used_bytes: u64,
    /// All that has been made uncompressed again so far.
    pub promoted_bytes: u64,
}

/// Takes DRAM step by step while promotions stay under a target, and returns all of it when not.
#[derive(Clone, Debug, Default)]
pub struct Reclaimer {
    keep_unused: u64,
    /// Promotions beyond the target, in minutes' worth of it. Time pays it off.
    debt: f64,
    /// The use at which the target was last exceeded, until a lower one has proved enough.
    too_little: u64,
    stepped_at: Duration,
    last: Option<Observation>,
}

impl Reclaimer {
    /// What the block should keep unused.
    pub fn keep_unused(&self) -> u64 {
        self.keep_unused
    }

    /// `target_percent` is the share of the purchase that may be promoted in a minute, above zero.
    pub fn observe(&mut self, seen: Observation, target_percent: f64) {
        let last = self.last.replace(seen).unwrap_or(seen);
        let promoted = seen.promoted_bytes.saturating_sub(last.promoted_bytes);
        let allowed = seen.dram_bytes.max(1) as f64 * target_percent / 100.0;
        let minutes = (seen.now - last.now).as_secs_f64() / 60.0;
        self.debt = (self.debt + promoted as f64 / allowed - minutes).clamp(0.0, MAX_DEBT_MINUTES);
        if self.keep_unused > 0 {
            self.keep_unused = (self.keep_unused + seen.dram_bytes).saturating_sub(last.dram_bytes);
        }
        if self.debt > BURST_MINUTES {
            if self.keep_unused > 0 {
                self.too_little = seen.dram_bytes.saturating_sub(self.keep_unused);
            }
            self.keep_unused = 0;
            return;
        }
        let step = (seen.dram_bytes / STEPS).max(MIB);
        let next_use = seen.used_bytes.saturating_sub(step);
        let pause = if next_use < self.too_little + step && self.too_little > 0 {
            CAUTIOUS_STEP_EVERY
        } else {
            STEP_EVERY
        };
        let met = seen.used_bytes + self.keep_unused <= seen.dram_bytes;
        if met && self.debt < BURST_MINUTES / 2.0 && seen.now >= self.stepped_at + pause {
            if self.keep_unused == 0 {
                // This compresses nothing, and has the block find out which of its pages are cold.
                self.keep_unused = (seen.dram_bytes - seen.used_bytes).max(PAGE_BYTES);
            } else {
                if seen.used_bytes + step < self.too_little {
                    self.too_little = 0;
                }
                self.keep_unused = seen.dram_bytes.saturating_sub(next_use);
            }
            self.stepped_at = seen.now;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DRAM: u64 = 1024 * MIB;
    const TICK: Duration = Duration::from_millis(100);

    /// A guest that fills its DRAM with data that compresses fourfold, and touches `hot` of it.
    struct Host {
        reclaimer: Reclaimer,
        seen: Observation,
        resident: u64,
    }

    impl Host {
        fn new() -> Self {
            let seen = Observation {
                now: Duration::ZERO,
                dram_bytes: DRAM,
                used_bytes: DRAM,
                promoted_bytes: 0,
            };
            Self {
                reclaimer: Reclaimer::default(),
                seen,
                resident: DRAM,
            }
        }

        fn tick(&mut self, hot: u64) -> u64 {
            let room = (DRAM - self.reclaimer.keep_unused()).saturating_sub(DRAM / 4);
            self.resident = self.resident.min(room * 4 / 3);
            self.seen.promoted_bytes += hot.saturating_sub(self.resident);
            self.resident = self.resident.max(hot);
            self.seen.used_bytes = self.resident + (DRAM - self.resident) / 4;
            self.seen.now += TICK;
            self.reclaimer.observe(self.seen, 2.0);
            self.reclaimer.keep_unused()
        }
    }

    #[test]
    fn it_takes_what_is_cold_and_keeps_to_the_target_for_an_hour() {
        let mut host = Host::new();
        let kept: u64 = (0..36_000).map(|_| host.tick(DRAM / 4)).sum();
        assert!(host.seen.promoted_bytes <= 60 * DRAM * 2 / 100);
        assert!(kept / 36_000 > DRAM / 3, "{}", kept / 36_000 / MIB);
    }

    #[test]
    fn a_guest_that_wakes_gets_it_all_back_in_one_tick() {
        let mut host = Host::new();
        (0..300).for_each(|_| _ = host.tick(0));
        assert!(host.reclaimer.keep_unused() > DRAM / 2);
        assert_eq!(host.tick(DRAM), 0);
        assert!((0..2000).all(|_| host.tick(0) == 0));
        assert!((0..2000).any(|_| host.tick(0) > 0));
    }

    #[test]
    fn a_level_that_was_once_too_low_is_passed_when_the_guest_has_gone_quiet() {
        let mut host = Host::new();
        (0..100).for_each(|_| _ = host.tick(DRAM - 16 * MIB));
        assert_eq!(host.reclaimer.keep_unused(), 0);
        (0..6000).for_each(|_| _ = host.tick(0));
        assert!(host.reclaimer.keep_unused() > DRAM / 2);
    }

    #[test]
    fn a_lowered_purchase_comes_out_of_what_was_taken() {
        let mut host = Host::new();
        (0..50).for_each(|_| _ = host.tick(0));
        let before = host.reclaimer.keep_unused();
        host.seen.dram_bytes -= 64 * MIB;
        host.reclaimer.observe(host.seen, 2.0);
        assert_eq!(host.reclaimer.keep_unused(), before - 64 * MIB);
    }
}
