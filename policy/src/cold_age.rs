//! How long a page must stay compressed before a denser form is worth its cost.

use std::ops::Range;
use std::time::Duration;

const AGES: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(256);
/// The age is reconsidered once this many pages have gone cold, and it has been in force for as long
/// as it is. Otherwise one busy corner of memory would keep all the rest waiting.
const SAMPLE_PAGES: u64 = 2048;

/// Doubles while pages that go cold keep coming back, and halves while they stay.
#[derive(Clone, Debug)]
pub struct ColdAge {
    age: Duration,
    since: Option<Duration>,
    cooled: u64,
    returned: u64,
}

impl Default for ColdAge {
    fn default() -> Self {
        Self {
            age: AGES.start * 2,
            since: None,
            cooled: 0,
            returned: 0,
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

    /// Notes that pages went to the cold tier. `now` counts from any fixed instant.
    pub fn cooled(&mut self, pages: u64, now: Duration) {
        self.cooled += pages;
        if now - *self.since.get_or_insert(now) < self.age || self.cooled < SAMPLE_PAGES {
            return;
        }
        self.since = Some(now);
        match std::mem::take(&mut self.returned) * 8 / std::mem::take(&mut self.cooled) {
            0 => self.age = (self.age / 2).max(AGES.start),
            1..4 => {}
            _ => self.age = (self.age * 2).min(AGES.end),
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
    fn a_burst_of_returns_is_weighed_against_all_that_went_cold_meanwhile() {
        let mut age = ColdAge::default();
        age.returned(4096);
        (0..=8).for_each(|quarter| age.cooled(2048, Duration::from_millis(250 * quarter)));
        assert_eq!(age.get().as_secs(), 2);
    }
}
