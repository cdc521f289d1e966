//! Which runs of a source are looked at, and how far an estimate from them can be off.

use std::ops::Range;

use anyhow::Result;
use bellows_compressor::{PAGE_SIZE, Page};
use bellows_policy::PAGE_BYTES;

use super::source::{RUN_BYTES, RUN_PAGES, Source, runs};

/// Standard errors in a 95% interval.
const CONFIDENCE: f64 = 1.96;

pub struct Sample<'a> {
    source: &'a Source,
    runs: Vec<Range<u64>>,
    /// In the runs, and in the whole source.
    pub pages: u64,
    pub all_pages: u64,
}

fn pages(bytes: &Range<u64>) -> u64 {
    (bytes.end - bytes.start).div_ceil(PAGE_BYTES)
}

impl<'a> Sample<'a> {
    /// Cuts the source into equal parts and takes a run from each at random, `bytes` in all.
    pub fn take(source: &'a Source, bytes: u64) -> Self {
        let all_runs = || source.extents.iter().flat_map(runs);
        let count = all_runs().count() as u64;
        let parts = count.min(bytes / RUN_BYTES);
        let mut rng = fastrand::Rng::with_seed(1);
        let picks =
            (0..parts).map(|part| rng.u64(part * count / parts..(part + 1) * count / parts));
        let mut picks = picks.peekable();
        let runs: Vec<_> = (all_runs().zip(0..))
            .filter_map(|(run, at)| picks.next_if_eq(&at).map(|_| run))
            .collect();
        Self {
            source,
            pages: runs.iter().map(pages).sum(),
            all_pages: source.extents.iter().map(pages).sum(),
            runs,
        }
    }

    /// Scales an amount in the sample up to the source.
    pub fn scale(&self, amount: u64) -> u64 {
        let scaled = u128::from(amount) * u128::from(self.all_pages) / u128::from(self.pages);
        scaled.try_into().unwrap_or(u64::MAX)
    }

    /// Shows each page to `cost`, and `progress` the share that is done. Returns the relative error
    /// of the scaled sum of the costs, at 95% confidence.
    pub fn weigh(
        &self,
        mut cost: impl FnMut(&Page) -> Result<usize>,
        progress: &mut dyn FnMut(f64),
    ) -> Result<f64> {
        let mut buffer = vec![[0; PAGE_SIZE]; RUN_PAGES];
        let (mut sum, mut squares, mut last) = (0.0, 0.0, None);
        for (run, done) in self.runs.iter().zip(1..) {
            let pages = self.source.read(run, &mut buffer)?;
            let cost = pages.iter().map(&mut cost).sum::<Result<usize>>()? as f64;
            sum += cost;
            // With one run to a part, the spread within parts shows between neighbours.
            squares += (cost - last.replace(cost).unwrap_or(cost)).powi(2) / 2.0;
            progress(f64::from(done) / self.runs.len() as f64);
        }
        let unseen = 1.0 - self.pages as f64 / self.all_pages as f64;
        Ok(CONFIDENCE * (squares * unseen).sqrt() / sum.max(1.0))
    }
}
