//! Percentiles of any number of values, in fixed space and to within 1%.

use crate::convert::fit;

/// Values that agree in this many bits after their leading one share a bucket.
const PRECISION: u32 = 6;
const BUCKETS: usize = (65 - PRECISION as usize) << PRECISION;

pub struct Histogram {
    counts: [u64; BUCKETS],
}

impl Histogram {
    pub fn new() -> Self {
        Self {
            counts: [0; BUCKETS],
        }
    }

    #[inline]
    pub fn add(&mut self, value: u64) {
        let shift = (value | 1).ilog2().saturating_sub(PRECISION);
        let bucket: usize = fit((u64::from(shift) << PRECISION) + (value >> shift));
        self.counts[bucket] += 1;
    }

    pub fn total(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// The middle of the first bucket up to which `percent` of the values lie.
    pub fn percentile(&self, percent: u64) -> u64 {
        let (rank, mut seen) = ((self.total() * percent).div_ceil(100), 0);
        let reached = |count| {
            seen += count;
            seen >= rank
        };
        let bucket = self.counts.iter().position(reached).unwrap_or(0) as u64;
        let shift = (bucket >> PRECISION).saturating_sub(1);
        ((bucket - (shift << PRECISION)) << shift) + (1 << shift) / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_one_percent_at_every_scale() {
        for unit in [1, 7, 1000, 123_456_789, u64::MAX / 100] {
            let mut histogram = Histogram::new();
            (1..=100).for_each(|step| histogram.add(step * unit));
            for percent in [1, 50, 99, 100] {
                let exact = percent * unit;
                assert!(histogram.percentile(percent).abs_diff(exact) <= exact / 100);
            }
        }
    }
}
