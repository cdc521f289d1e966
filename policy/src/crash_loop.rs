//! Tells a pager that died from one that keeps dying.

use std::time::Duration;

/// This many short lives in a row are a loop.
const STRIKES: u32 = 8;
/// A life is short if a kill ends it within the first of these, or a crash within the second.
const SHORT_FOR_A_KILL: Duration = Duration::from_millis(250);
const SHORT_FOR_A_CRASH: Duration = Duration::from_secs(10);
/// How long a pager must live to end a loop. It doubles with each further crash, since a paused
/// guest may no longer ask for whatever brings the pager down.
const PROBATION: Duration = Duration::from_secs(1);
const MAX_DOUBLINGS: u32 = 6;

/// How a pager ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Death {
    /// Something else ended it.
    Killed,
    /// It failed, hung or never started.
    Crashed,
}

/// The recent deaths of one block's pagers.
#[derive(Clone, Debug, Default)]
pub struct CrashLoop {
    strikes: u32,
    doublings: u32,
}

impl CrashLoop {
    /// Books the end of a pager that had served for `lived`.
    pub fn record(&mut self, death: Death, lived: Duration) {
        let short = match death {
            Death::Killed => SHORT_FOR_A_KILL,
            Death::Crashed => SHORT_FOR_A_CRASH + self.probation(),
        };
        if lived >= short {
            *self = Self::default();
        }
        if self.strikes >= STRIKES && death == Death::Crashed {
            self.doublings = (self.doublings + 1).min(MAX_DOUBLINGS);
        }
        self.strikes = self.strikes.saturating_add(1);
    }

    /// How many pagers have died in a row, if the block's VMs must stay paused under one that has
    /// served for `lived`.
    pub fn verdict(&self, lived: Duration) -> Option<u32> {
        (self.strikes >= STRIKES && lived < self.probation()).then_some(self.strikes)
    }

    fn probation(&self) -> Duration {
        PROBATION * (1 << self.doublings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_short_lives_in_a_row_pause_and_crashes_lengthen_the_pause() {
        let (mut history, ms) = (CrashLoop::default(), Duration::from_millis);
        for _ in 0..100 {
            history.record(Death::Killed, ms(300));
            assert_eq!(history.verdict(ms(0)), None);
        }
        (0..7).for_each(|_| history.record(Death::Crashed, ms(5000)));
        let verdicts = |history: &CrashLoop| [999, 1000, 2000].map(|at| history.verdict(ms(at)));
        assert_eq!(verdicts(&history), [Some(8), None, None]);
        history.record(Death::Crashed, ms(1100));
        assert_eq!(verdicts(&history), [Some(9), Some(9), None]);
        history.record(Death::Crashed, ms(60_000));
        assert_eq!(verdicts(&history), [None; 3]);
    }
}
