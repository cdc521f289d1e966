//! The figures beside their targets.

use std::fmt;

use crate::stats::Sample;

pub const MAX_PAUSE_MS: f64 = 200.0;

#[derive(Default)]
pub struct Table(Vec<String>);

impl Table {
    /// A row in which Bellows' median should be at most `share` of the peer's.
    pub fn compare(&mut self, measure: &str, [ours, peer]: [&Sample; 2], share: f64) {
        let ratio = ours.median() / peer.median();
        let [ours, peer] = [ours, peer].map(figure);
        let verdict = verdict(ratio <= share);
        (self.0).push(format!(
            "| {measure} | {ours} | {peer} | {ratio:.2} | {share:.2} | {verdict} |"
        ));
    }

    /// A row with no peer, in which every round should be under `limit`.
    pub fn bound(&mut self, measure: &str, ours: &Sample, limit: f64) {
        let verdict = verdict(ours.0.iter().all(|it| *it < limit));
        (self.0).push(format!(
            "| {measure} | {} | | | under {limit} | {verdict} |",
            figure(ours)
        ));
    }
}

fn figure(sample: &Sample) -> String {
    match sample.0[..] {
        [only] => format!("{only:.1}"),
        _ => format!("{sample:.1}"),
    }
}

fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "missed" }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "\n| Measure | Bellows | Peer | Ratio | Target | |")?;
        writeln!(f, "|---|---|---|---|---|---|")?;
        self.0.iter().try_for_each(|row| writeln!(f, "{row}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ratio_goes_by_the_medians_and_a_bound_by_the_worst_round() {
        let (mut table, ours) = (Table::default(), Sample(vec![1.0, 2.0, 300.0]));
        table.compare("a", [&ours, &Sample(vec![10.0])], 0.2);
        table.bound("b", &ours, 200.0);
        assert!(table.0[0].ends_with("| 10.0 | 0.20 | 0.20 | met |"));
        assert!(table.0[1].ends_with("| missed |"));
    }
}
