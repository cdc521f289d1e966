//! How much a guest would be slowed by each amount of DRAM, from a sample of its pages.
//!
//! The sample is evicted, and each page's refault is timed. The pages that came back before one
//! did are its refault distance: with that many uncompressed, it would have stayed. The rate at
//! which pages come back at a distance is the fault rate that a guest of that size would have.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::control_block::{ControlBlock, Objectives};
use crate::tuning::ROUND_TRIP;
use crate::units::PAGE_BYTES;

/// However long a guest seems to have waited, it is taken to have run for this share of the time.
const LEAST_RUNNING: f64 = 0.05;

/// One page of a sample.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SampledPage {
    /// What it takes while it is cold.
    pub stored_bytes: u32,
    /// How long it stayed away, if it came back.
    pub refault: Option<Duration>,
}

/// What became of a sample.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Survey {
    /// How many pages each one in the sample stands for.
    pub stride: u32,
    /// The sample.
    pub pages: Vec<SampledPage>,
    /// How long it was watched.
    pub window: Duration,
    /// All of the guest's faults meanwhile.
    pub faults: u64,
    /// The time that the pager took over them.
    pub fault_time: Duration,
    /// Metadata and staging buffers.
    pub fixed_bytes: u64,
}

/// A purchase, and the time that the guest would lose to faults for each second that it runs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    /// The purchase.
    pub dram_bytes: u64,
    /// 0.05 is 5% slower.
    pub slowdown: f64,
}

impl Survey {
    /// Estimates from the least DRAM that compression alone could do with, up to a size with no
    /// faults. Each holds until the next. The waiting is shared among `vcpus`.
    pub fn curve(&self, vcpus: u32) -> Vec<Estimate> {
        let mut refaults: Vec<_> = (self.pages.iter())
            .filter_map(|page| Some((page.refault?.as_secs_f64(), page.stored_bytes)))
            .collect();
        refaults.sort_by(|a, b| a.0.total_cmp(&b.0));
        let stride = f64::from(self.stride);
        let fault =
            ROUND_TRIP.as_secs_f64() + self.fault_time.as_secs_f64() / self.faults.max(1) as f64;
        let (window, vcpus) = (self.window.as_secs_f64(), f64::from(vcpus));
        let running = (1.0 - self.faults as f64 * fault / (window * vcpus)).max(LEAST_RUNNING);

        let cold: u64 = (self.pages.iter())
            .map(|page| u64::from(page.stored_bytes))
            .sum();
        let with_back = |count: usize| {
            let back = refaults[..count].iter();
            let growth: u64 = back.map(|page| PAGE_BYTES - u64::from(page.1)).sum();
            self.purchase(cold + growth)
        };
        // One more is taken to have come just as the window closed.
        let times = refaults.iter().map(|page| page.0).chain([window]);
        let mut curve: Vec<_> = (concave_hull(times).windows(2))
            .map(|pair| {
                let rate = (pair[1].1 - pair[0].1) as f64 / (pair[1].0 - pair[0].0).max(1e-6);
                Estimate {
                    dram_bytes: with_back(pair[0].1),
                    slowdown: rate * stride * fault / (running * vcpus),
                }
            })
            .collect();
        curve.push(Estimate {
            dram_bytes: self.purchase(self.pages.len() as u64 * PAGE_BYTES),
            slowdown: 0.0,
        });
        curve
    }

    /// What must be bought to hold `sampled_bytes` for each page in the stride, and the reserve.
    fn purchase(&self, sampled_bytes: u64) -> u64 {
        let used = self.fixed_bytes + sampled_bytes * u64::from(self.stride);
        used + 2 * ControlBlock::new(Objectives::new(used)).reserve()
    }
}

/// The corners of the least concave curve over the count of refaults by time. Its slope only
/// falls, as a fault rate must when DRAM grows, and chance gaps and bursts are evened out.
fn concave_hull(times: impl Iterator<Item = f64>) -> Vec<(f64, usize)> {
    let mut hull = vec![(0.0, 0)];
    for point in times.zip(1..) {
        while let [.., a, b] = hull[..]
            && (b.1 - a.1) as f64 * (point.0 - a.0) <= (point.1 - a.1) as f64 * (b.0 - a.0)
        {
            hull.pop();
        }
        hull.push(point);
    }
    hull
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::units::MIB;

    /// 256 MiB that compress fourfold, of which the `i`th sampled page is back after `seconds(i)`.
    fn curve(seconds: impl Fn(u32) -> Option<f64>) -> Vec<Estimate> {
        let page = |i| SampledPage {
            stored_bytes: 1024,
            refault: seconds(i).map(Duration::from_secs_f64),
        };
        let survey = Survey {
            stride: 64,
            pages: (0..1024).map(page).collect(),
            window: Duration::from_secs(20),
            ..Survey::default()
        };
        survey.curve(1)
    }

    fn advised_mib(curve: &[Estimate], slowdown: f64) -> u64 {
        let enough = curve.iter().find(|point| point.slowdown <= slowdown);
        enough.unwrap().dram_bytes / MIB
    }

    #[test]
    fn an_idle_guest_needs_its_compressed_size() {
        assert_eq!(advised_mib(&curve(|_| None), 0.01), 64 + 2);
    }

    #[test]
    fn a_loop_is_slow_until_all_of_it_fits() {
        // Half of the pages in two seconds: 16,384 faults a second, at 40 µs each.
        let curve = curve(|i| (i < 512).then(|| f64::from(i + 1) / 256.0));
        assert!((curve[0].slowdown - 0.655).abs() < 0.001, "{curve:?}");
        assert_eq!(advised_mib(&curve, 0.6), 128 + 32 + 5);
    }

    #[test]
    fn uniform_access_slows_down_in_step_with_what_is_missing() {
        // Each page is touched once a second, so with a share x missing the slowdown is 2.62 x.
        let curve = curve(|i| Some(-(1.0 - (f64::from(i) + 0.5) / 1024.0).ln()));
        assert!(
            curve.is_sorted_by(|a, b| a.slowdown >= b.slowdown && a.dram_bytes <= b.dram_bytes)
        );
        assert!((212..=216).contains(&advised_mib(&curve, 2.62 / 4.0)));
    }
}
