//! Repeated measurements.

use std::fmt;

/// One figure from each round. It displays as the median and the range.
#[derive(Clone, Default)]
pub struct Sample(pub Vec<f64>);

impl Sample {
    pub fn push(&mut self, value: f64) {
        self.0.push(value);
    }

    pub fn median(&self) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
    }

    /// Each round's figure over the baseline's in the same round.
    pub fn over(&self, baseline: &Self) -> Self {
        Self(self.0.iter().zip(&baseline.0).map(|(a, b)| a / b).collect())
    }
}

impl fmt::Display for Sample {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = f.precision().unwrap_or(2);
        let values = || self.0.iter().copied();
        let (low, high) = (
            values().fold(f64::MAX, f64::min),
            values().fold(f64::MIN, f64::max),
        );
        let median = self.median();
        f.pad_integral(
            true,
            "",
            &format!("{median:.digits$} ({low:.digits$} to {high:.digits$})"),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_round_by_round() {
        let ratios = Sample(vec![2.0, 30.0, 4.0, 9.0]).over(&Sample(vec![1.0, 10.0, 4.0, 1.0]));
        assert_eq!(format!("{ratios:.1}"), "2.5 (1.0 to 9.0)");
    }
}
