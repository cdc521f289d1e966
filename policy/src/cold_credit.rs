//! How many clusters a block may encode while it has other ways to make room.

use std::time::Duration;

/// Denser pages leave more DRAM uncompressed, which helps only a guest that faults. A cluster takes
/// about as long as this many faults.
const FAULTS_PER_CLUSTER: u32 = 16;
const MOST_FAULTS: u32 = 256 * FAULTS_PER_CLUSTER;
/// With no faults, the encoder rests this many times as long as it has worked.
const REST: u32 = 31;

/// Ties the cold tier's CPU time to the faults that it can spare.
#[derive(Clone, Debug, Default)]
pub struct ColdCredit {
    faults: u32,
    rested_at: Duration,
}

impl ColdCredit {
    /// Notes a fault on a page that more room might have kept in RAM.
    pub fn earn(&mut self) {
        self.faults = (self.faults + 1).min(MOST_FAULTS);
    }

    /// Whether a cluster may be started. `now` counts from any fixed instant.
    pub fn covers_a_cluster(&self, now: Duration) -> bool {
        self.is_earned() || now >= self.rested_at
    }

    /// Whether faults have paid for one.
    pub fn is_earned(&self) -> bool {
        self.faults >= FAULTS_PER_CLUSTER
    }

    /// How long it is until one may be started with no faults.
    pub fn rest_left(&self, now: Duration) -> Duration {
        self.rested_at.saturating_sub(now)
    }

    /// Notes that one is done, and how long it `took`.
    pub fn spend(&mut self, now: Duration, took: Duration) {
        self.faults = self.faults.saturating_sub(FAULTS_PER_CLUSTER);
        self.rested_at = now + took * REST;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clusters_follow_faults_and_trickle_without_them() {
        let clusters_in_a_second = |faults_a_millisecond| {
            let mut credit = ColdCredit::default();
            let mut starts = |&now: &Duration| {
                (0..faults_a_millisecond).for_each(|_| credit.earn());
                let covered = credit.covers_a_cluster(now);
                if covered {
                    credit.spend(now, Duration::from_millis(1));
                }
                covered
            };
            let millis = (0..1000).map(Duration::from_millis);
            millis.filter(&mut starts).count()
        };
        assert_eq!([0, 4, 16].map(clusters_in_a_second), [33, 250, 1000]);
    }
}
