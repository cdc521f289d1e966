//! How long a page must stay compressed before a denser form is worth its cost.

use std::ops::Range;
use std::time::Duration;

const AGES: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(4096);
/// The age is reconsidered once this many pages have gone cold, and it has been in force for as long
/// as it is. Otherwise one busy corner of memory would keep all the rest waiting.
const SAMPLE_PAGES: u64 = 2048;
/// It is also reconsidered after this many faults.
const SAMPLE_FAULTS: u32 = 256;

/// Doubles while pages that go cold keep coming back, and halves while they stay. Faults show that
/// before any page has gone cold, by how long their pages had been away.
#[derive(Clone, Debug)]
pub struct ColdAge {
    age: Duration,
    since: Option<Duration>,
    cooled: u64,
    returned: u64,
    /// The latest faults, and those on pages away for half the age or more, and for all of it.
    faults: [u32; 3],
}

impl Default for ColdAge {
    fn default() -> Self {
        Self {
            age: AGES.start * 2,
            since: None,
            cooled: 0,
            returned: 0,
            faults: [0; 3],
        }
    }
}

impl ColdAge {
    /// The time since its eviction after which a page counts as cold.
    pub fn get(&self) -> Duration {
        self.age
    }

    /// Notes that pages came back from the cold tier.
    pub fn returned(&mut self, pages: u64) {
        self.returned += pages;
    }

    /// Notes a fault on a compressed page. A cluster costs several faults to decode, so the age
    /// moves to where it would serve one fault in sixteen at most.
    pub fn faulted(&mut self, away_for: Duration) {
        let ages = [Duration::ZERO, self.age / 2, self.age];
        for (count, age) in self.faults.iter_mut().zip(ages) {
            *count += u32::from(away_for >= age);
        }
        if self.faults[0] == SAMPLE_FAULTS {
            match std::mem::take(&mut self.faults) {
                [all, _, cold] if cold > all / 16 => self.double(),
                [all, nearly, _] if nearly < all / 64 => self.halve(),
                _ => {}
            }
        }
    }

    fn double(&mut self) {
        self.age = (self.age * 2).min(AGES.end);
    }

    fn halve(&mut self) {
        self.age = (self.age / 2).max(AGES.start);
    }

    /// Notes that pages went to the cold tier. `now` counts from any fixed instant.
    pub fn cooled(&mut self, pages: u64, now: Duration) {
        self.cooled += pages;
        if now - *self.since.get_or_insert(now) < self.age || self.cooled < SAMPLE_PAGES {
            return;
        }
        self.since = Some(now);
        match std::mem::take(&mut self.returned) * 8 / std::mem::take(&mut self.cooled) {
            0 => self.halve(),
            1..4 => {}
            _ => self.double(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_share_that_comes_back() {
        let mut age = ColdAge::default();
        let mut now = Duration::ZERO;
        age.cooled(0, now);
        let seconds = [2000, 2000, 500, 10, 10, 10, 10].map(|returned| {
            now += age.get();
            age.returned(returned);
            age.cooled(2048, now);
            age.get().as_secs()
        });
        assert_eq!(seconds, [4, 8, 8, 4, 2, 1, 1]);
    }

    #[test]
    fn it_rises_above_the_ages_at_which_faults_come_and_falls_when_they_come_sooner() {
        let mut age = ColdAge::default();
        let mut after_faults_up_to = |millis: u64| {
            (0..4096).for_each(|n| age.faulted(Duration::from_millis(millis * (n % 64) / 64)));
            age.get().as_secs()
        };
        assert_eq!(
            [100_000, 6000, 100].map(&mut after_faults_up_to),
            [128, 8, 1]
        );
    }

    #[test]
    fn a_burst_of_returns_is_weighed_against_all_that_went_cold_meanwhile() {
        let mut age = ColdAge::default();
        age.returned(4096);
        (0..=8).for_each(|quarter| age.cooled(2048, Duration::from_millis(250 * quarter)));
        assert_eq!(age.get().as_secs(), 2);
    }
}
