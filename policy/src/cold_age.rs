//! How long a page must stay compressed before a denser form is worth its cost.

use std::ops::Range;
use std::time::Duration;

const AGES: Range<Duration> = Duration::from_secs(1)..Duration::from_secs(256);
/// The age is reconsidered after this many pages have gone cold.
const SAMPLE_PAGES: u64 = 2048;

/// Doubles while pages that go cold keep coming back, and halves while they stay.
#[derive(Clone, Debug)]
pub struct ColdAge {
    age: Duration,
    cooled: u64,
    returned: u64,
}

impl Default for ColdAge {
    fn default() -> Self {
        Self {
            age: AGES.start * 2,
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

    /// Notes that pages went to the cold tier.
    pub fn cooled(&mut self, pages: u64) {
        self.cooled += pages;
        if self.cooled < SAMPLE_PAGES {
            return;
        }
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
        let seconds = [2000, 2000, 500, 10, 10, 10, 10].map(|returned| {
            age.returned(returned);
            age.cooled(2048);
            age.get().as_secs()
        });
        assert_eq!(seconds, [4, 8, 8, 4, 2, 1, 1]);
    }
}
