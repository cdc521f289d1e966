//! Decides when to sample and when to report.
//!
//! Linux spins in a write to a virtio console until the host takes the bytes, even on a
//! non-blocking file. The only defence is never to fill the host's buffer, so reports that go
//! unanswered become exponentially rarer.

use std::time::{Duration, Instant};

use bellows_guest::Report;

const REPORT_EVERY: Duration = Duration::from_millis(250);
const SAMPLE_EVERY: Duration = Duration::from_millis(125);
const SAMPLE_BURST_EVERY: Duration = Duration::from_millis(50);
/// Changes that are reported at once.
const BURST_BYTES: u64 = 4 << 20;
const BURST_PERCENT: u8 = 5;
/// Reports that may go unanswered before the rest slow down.
const WINDOW: u32 = 16;

#[derive(Default)]
pub struct Pace {
    last: Option<(Instant, Report)>,
    unanswered: u32,
    burst: bool,
}

impl Pace {
    pub fn answered(&mut self) {
        self.unanswered = 0;
    }

    /// Whether to send this sample. If so, it counts as sent.
    pub fn admit(&mut self, now: Instant, sample: Report) -> bool {
        if let Some((at, last)) = self.last {
            let stall = |report: Report| report.stall_percent.unwrap_or(0);
            self.burst = self.unanswered < WINDOW
                && (sample.available_bytes.abs_diff(last.available_bytes) >= BURST_BYTES
                    || stall(sample).abs_diff(stall(last)) >= BURST_PERCENT);
            let patience = 2u32.saturating_pow(self.unanswered.saturating_sub(WINDOW));
            if !self.burst && now - at < REPORT_EVERY * patience {
                return false;
            }
        }
        self.last = Some((now, sample));
        self.unanswered += 1;
        true
    }

    /// The time until the next sample.
    pub fn rest(&self, trimming: bool) -> Duration {
        if self.burst || trimming {
            SAMPLE_BURST_EVERY
        } else {
            SAMPLE_EVERY
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reports sent in `seconds`, while available memory changes by `step` at each sample.
    fn sent(pace: &mut Pace, seconds: u64, step: u64, answered: bool) -> usize {
        let start = pace.last.map_or_else(Instant::now, |(at, _)| at);
        let (mut now, mut sample, mut count) = (start, Report::default(), 0);
        while now - start < Duration::from_secs(seconds) {
            if answered {
                pace.answered();
            }
            sample.available_bytes += step;
            count += usize::from(pace.admit(now, sample));
            now += pace.rest(false);
        }
        count
    }

    #[test]
    fn reports_come_four_times_a_second_and_faster_in_a_burst() {
        assert_eq!(sent(&mut Pace::default(), 10, 0, true), 40);
        assert!(sent(&mut Pace::default(), 10, BURST_BYTES, true) > 190);
    }

    #[test]
    fn a_host_that_does_not_read_gets_few_reports_until_it_answers() {
        let mut pace = Pace::default();
        assert!(sent(&mut pace, 24 * 3600, BURST_BYTES, false) < 40);
        assert!(sent(&mut pace, 10, 0, true) >= 39);
    }
}
