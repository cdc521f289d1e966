//! The pages that a survey evicts, and how long each stays away.

use std::time::{Duration, Instant};

use bellows_policy::{BATCH_PAGES, PAGE_BYTES, SampledPage, Survey};

use crate::protocol::FaultLatency;
use crate::units::narrow;

pub(super) struct Sample {
    stride: u32,
    /// In order.
    pages: Vec<u32>,
    /// What has become of the first of them, each with the time since when it has been away.
    outcomes: Vec<(SampledPage, Option<Instant>)>,
    since: Instant,
    faults_before: FaultLatency,
}

impl Sample {
    pub fn new(stride: u32, pages: Vec<u32>, faults_before: FaultLatency) -> Self {
        Self {
            stride,
            outcomes: Vec::with_capacity(pages.len()),
            pages,
            since: Instant::now(),
            faults_before,
        }
    }

    /// The next pages to evict.
    pub fn next_batch(&self) -> impl ExactSizeIterator<Item = u32> + Clone {
        (self.pages[self.outcomes.len()..].iter().copied()).take(BATCH_PAGES)
    }

    /// Notes what the next page takes now that it is away. One that stayed counts at its full size.
    pub fn record(&mut self, away_bytes: Option<u32>) {
        let (stored_bytes, refault) = (away_bytes.unwrap_or(narrow(PAGE_BYTES)), None);
        let outcome = SampledPage {
            stored_bytes,
            refault,
        };
        (self.outcomes).push((outcome, away_bytes.map(|_| Instant::now())));
    }

    pub fn installed(&mut self, page: u32) {
        if let Ok(at) = self.pages.binary_search(&page)
            && let Some((outcome, left)) = self.outcomes.get_mut(at)
            && let Some(left) = left.take()
        {
            outcome.refault = Some(left.elapsed());
        }
    }

    pub fn finish(mut self, faults: FaultLatency, fixed_bytes: u64) -> Survey {
        (self.outcomes.len()..self.pages.len()).for_each(|_| self.record(None));
        let count = |latency: FaultLatency| latency.buckets.iter().sum::<u64>();
        Survey {
            stride: self.stride,
            pages: self.outcomes.iter().map(|(outcome, _)| *outcome).collect(),
            window: self.since.elapsed(),
            faults: count(faults) - count(self.faults_before),
            fault_time: Duration::from_nanos(faults.total_ns - self.faults_before.total_ns),
            fixed_bytes,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_that_left_can_come_back() {
        let mut sample = Sample::new(16, vec![3, 20, 40, 50], FaultLatency::default());
        [Some(900), None, Some(0)]
            .into_iter()
            .for_each(|bytes| sample.record(bytes));
        assert!(sample.next_batch().eq([50]));
        [3, 4, 20, 50]
            .into_iter()
            .for_each(|page| sample.installed(page));
        let pages = sample.finish(FaultLatency::default(), 0).pages;
        let outcomes = pages
            .iter()
            .map(|page| (page.stored_bytes, page.refault.is_some()));
        assert!(outcomes.eq([(900, true), (4096, false), (0, false), (4096, false)]));
    }
}
