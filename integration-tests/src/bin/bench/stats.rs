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

    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// The mean as a percentage of the baseline's, and the standard error of that.
    pub fn percent_of(&self, baseline: &Self) -> String {
        let (ratio, rounds) = (self.mean() / baseline.mean(), self.0.len() as f64);
        let residuals = self
            .0
            .iter()
            .zip(&baseline.0)
            .map(|(a, b)| (a - ratio * b).powi(2));
        let error = (residuals.sum::<f64>() / (rounds - 1.0) / rounds).sqrt() / baseline.mean();
        format!("{:.1}% ± {:.1}", 100.0 * ratio, 100.0 * error)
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
    fn a_percentage_carries_its_standard_error() {
        let baseline = Sample(vec![10.0, 10.0]);
        assert_eq!(
            Sample(vec![8.0, 10.0]).percent_of(&baseline),
            "90.0% ± 10.0"
        );
    }

    #[test]
    fn ratios_are_taken_round_by_round() {
        let ratios = Sample(vec![2.0, 30.0, 4.0, 9.0]).over(&Sample(vec![1.0, 10.0, 4.0, 1.0]));
        assert_eq!(format!("{ratios:.1}"), "2.5 (1.0 to 9.0)");
    }
}
