//! Drops clean page cache while the host is short of DRAM.
//!
//! The guest then uses the freed pages again instead of touching new ones. A balloon has the same
//! effect only once it has taken all of the guest's free memory, page by page.

use std::collections::VecDeque;
use std::fs::File;
use std::io::Write;
use std::time::{Duration, Instant};

const RECLAIM: &str = "/sys/fs/cgroup/memory.reclaim";
/// The host's wish lapses when it has not been repeated for this long.
const WISH_LASTS: Duration = Duration::from_secs(3);
/// Free memory dips while the kernel reports it to the host, and the host is late to learn of the
/// balloon's growth. So a fall is believed only after this long.
const DIP: Duration = Duration::from_secs(2);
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
    pub cached_bytes: u64,
    /// The part of the cache that cannot be dropped yet.
    pub dirty_bytes: u64,
}

#[derive(Default)]
pub struct Trimmer {
    /// Absent before Linux 5.19, and until cgroup v2 is mounted.
    reclaim: Option<File>,
    plan: Plan,
}

impl Trimmer {
    pub fn keep_free(&mut self, bytes: u64) {
        self.plan.wish = Some((bytes, Instant::now()));
        if self.reclaim.is_none() {
            self.reclaim = File::options().write(true).open(RECLAIM).ok();
        }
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
    /// For each of the latest steps: free memory and cache together, and the wish.
    recent: VecDeque<(Instant, [u64; 2])>,
    /// The cache that the last step left.
    cached_bytes: Option<u64>,
    /// The most that it has lately grown between two steps.
    pace_bytes: u64,
}

impl Plan {
    /// The bytes to drop, so that the wish still holds at the next step.
    fn due(&mut self, now: Instant, cache: Cache, stall_percent: Option<u8>) -> u64 {
        let cached = cache.cached_bytes;
        let growth = cached.saturating_sub(self.cached_bytes.unwrap_or(cached));
        self.pace_bytes = growth.max(self.pace_bytes - self.pace_bytes.div_ceil(8));
        self.wish.take_if(|(_, at)| now - *at > WISH_LASTS);
        let wish = self.wish.map(|(bytes, _)| bytes);
        self.recent.retain(|&(at, _)| now - at < DIP);
        self.recent
            .push_back((now, [cache.free_bytes + cached, wish.unwrap_or(0)]));
        // A growing balloon lowers both, so both must lag alike.
        let [pool, free] = [0, 1].map(|which| {
            self.recent
                .iter()
                .fold(0, |most, (_, it)| it[which].max(most))
        });
        let allowed = match wish.is_some() && stall_percent < Some(THRASHING_PERCENT) {
            true => pool.saturating_sub(free.saturating_add(2 * self.pace_bytes)),
            false => cached,
        };
        let excess = cached.saturating_sub(allowed.max(cache.dirty_bytes + LEFT_BYTES));
        let bytes = if excess < LEAST_BYTES {
            0
        } else {
            excess.min(STEP_BYTES)
        };
        self.cached_bytes = Some(cached - bytes);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wishing(free: u64, now: Instant) -> Plan {
        Plan {
            wish: Some((free << 20, now)),
            ..Plan::default()
        }
    }

    fn due(plan: &mut Plan, now: Instant, [free, cached]: [u64; 2], stall: u8) -> u64 {
        let cache = Cache {
            free_bytes: free << 20,
            cached_bytes: cached << 20,
            dirty_bytes: 2 << 20,
        };
        plan.due(now, cache, Some(stall)) >> 20
    }

    #[test]
    fn it_keeps_ahead_of_a_guest_that_reads() {
        let now = Instant::now();
        assert_eq!(due(&mut Plan::default(), now, [990, 400], 0), 0);
        let mut plan = wishing(1000, now);
        let steps = [[990, 400], [980, 410], [1020, 370]];
        assert_eq!(steps.map(|step| due(&mut plan, now, step, 0)), [10, 60, 20]);
    }

    #[test]
    fn free_memory_that_goes_missing_counts_only_if_it_stays_away() {
        let now = Instant::now();
        let mut plan = wishing(1000, now);
        assert_eq!(due(&mut plan, now, [1000, 400], 0), 0);
        assert_eq!(due(&mut plan, now + DIP / 2, [936, 400], 0), 0);
        assert_eq!(due(&mut plan, now + DIP, [936, 400], 0), 64);
    }

    #[test]
    fn a_growing_balloon_does_not_let_the_cache_grow() {
        let now = Instant::now();
        let mut plan = wishing(1000, now);
        assert_eq!(due(&mut plan, now, [1000, 400], 0), 0);
        plan.wish = Some((900 << 20, now));
        assert_eq!(due(&mut plan, now, [890, 410], 0), 30);
    }

    #[test]
    fn it_spares_a_guest_in_need_and_forgets_a_silent_host() {
        let now = Instant::now();
        let greedy = |at, cached, stall| due(&mut wishing(u64::MAX, now), at, [0, cached], stall);
        assert_eq!(greedy(now, 9000, 0), 256);
        assert_eq!(greedy(now, 40, 0), 6);
        assert_eq!(greedy(now, 9000, 25), 0);
        assert_eq!(greedy(now + 2 * WISH_LASTS, 9000, 0), 0);
    }
}
