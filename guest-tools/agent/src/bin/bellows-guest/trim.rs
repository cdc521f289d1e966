//! Drops clean page cache while the host is short of DRAM.
//!
//! The guest then uses the freed pages again instead of touching new ones. A balloon has the same
//! effect only once it has taken all of the guest's free memory, page by page.

use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

/// The host's wish lapses when it has not been repeated for this long.
const WISH_LASTS: Duration = Duration::from_secs(3);
/// Cache that is always left, for the programs that are running.
const LEFT_BYTES: u64 = 32 << 20;
const LEAST_BYTES: u64 = 1 << 20;
/// Reports go on between two steps.
const STEP_BYTES: u64 = 256 << 20;
/// A guest that is stalled on memory for this share of its time has no cache to spare.
const THRASHING_PERCENT: u8 = 25;

/// What the kernel says of its memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cache {
    pub free_bytes: u64,
    pub clean_bytes: u64,
}

pub struct Trimmer {
    /// Absent before Linux 5.19, and without cgroup v2.
    reclaim: Option<File>,
    plan: Plan,
}

impl Trimmer {
    pub fn open() -> Self {
        let path = "/sys/fs/cgroup/memory.reclaim";
        Self {
            reclaim: File::options().write(true).open(path).ok(),
            plan: Plan::default(),
        }
    }

    pub fn keep_free(&mut self, bytes: u64) {
        self.plan.wish = Some((bytes, Instant::now()));
    }

    /// Drops what is due, and says whether anything was.
    pub fn step(&mut self, cache: Cache, stall_percent: Option<u8>) -> bool {
        let bytes = self.plan.due(Instant::now(), cache, stall_percent);
        let Some(mut reclaim) = self.reclaim.as_ref().filter(|_| bytes > 0) else {
            return false;
        };
        // It fails if it got less than was asked, which the next sample shows.
        let _ = reclaim.write(bytes.to_string().as_bytes());
        true
    }
}

#[derive(Default)]
struct Plan {
    wish: Option<(u64, Instant)>,
    /// What the last step left free.
    free_bytes: u64,
    /// The most that the guest has lately taken between two steps.
    pace_bytes: u64,
}

impl Plan {
    /// The bytes to drop, so that the wish still holds at the next step.
    fn due(&mut self, now: Instant, cache: Cache, stall_percent: Option<u8>) -> u64 {
        let taken = self.free_bytes.saturating_sub(cache.free_bytes);
        self.pace_bytes = taken.max(self.pace_bytes - self.pace_bytes.div_ceil(8));
        self.wish.take_if(|(_, at)| now - *at > WISH_LASTS);
        let wanted = match self.wish {
            Some((bytes @ 1.., _)) if stall_percent < Some(THRASHING_PERCENT) => {
                bytes.saturating_add(2 * self.pace_bytes)
            }
            _ => 0,
        };
        let spare = cache.clean_bytes.saturating_sub(LEFT_BYTES);
        let bytes = (wanted.saturating_sub(cache.free_bytes)).min(spare.min(STEP_BYTES));
        let bytes = if bytes < LEAST_BYTES { 0 } else { bytes };
        self.free_bytes = cache.free_bytes + bytes;
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn due(plan: &mut Plan, now: Instant, [free, clean]: [u64; 2], stall: u8) -> u64 {
        let cache = Cache {
            free_bytes: free << 20,
            clean_bytes: clean << 20,
        };
        plan.due(now, cache, Some(stall)) >> 20
    }

    #[test]
    fn it_keeps_ahead_of_a_guest_that_reads() {
        let (mut plan, now) = (Plan::default(), Instant::now());
        assert_eq!(due(&mut plan, now, [990, 400], 0), 0);
        plan.wish = Some((1000 << 20, now));
        assert_eq!(due(&mut plan, now, [990, 400], 0), 10);
        assert_eq!(due(&mut plan, now, [980, 400], 0), 60);
        assert_eq!(due(&mut plan, now, [1020, 400], 0), 20);
    }

    #[test]
    fn it_spares_a_guest_in_need_and_forgets_a_silent_host() {
        let now = Instant::now();
        let wishing = || Plan {
            wish: Some((u64::MAX, now)),
            ..Plan::default()
        };
        assert_eq!(due(&mut wishing(), now, [0, 9000], 0), 256);
        assert_eq!(due(&mut wishing(), now, [0, 40], 0), 8);
        assert_eq!(due(&mut wishing(), now, [0, 9000], 25), 0);
        assert_eq!(due(&mut wishing(), now + 2 * WISH_LASTS, [0, 9000], 0), 0);
    }
}
