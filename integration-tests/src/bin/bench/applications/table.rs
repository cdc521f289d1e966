//! The trials' figures, as rows of the manual's tables.

use super::system::System;
use super::trial::{Round, Trial};
use crate::stats::Sample;

pub const HEAD: &str = "| Trial | Operations a second | p99, ms | Faults in 1,000 | Host CPU, % | \
                        KiB read an operation | KiB written | Host MiB |";
const RIVALS: [System; 4] = [
    System::Zswap,
    System::Zram,
    System::Smaller,
    System::NoLimit,
];

fn sample(rounds: &[Round], figure: fn(&Round) -> f64) -> Sample {
    Sample(rounds.iter().map(figure).collect())
}

/// The speed's median and range, the most memory, and the medians of the rest.
pub fn row(trial: Trial, rounds: &[Round]) -> String {
    let median = |figure| sample(rounds, figure).median();
    let speed = sample(rounds, |round| round.per_second);
    let digits = if speed.median() < 10.0 { 2 } else { 0 };
    format!(
        "| {trial} | {speed:.digits$} | {:.1} | {:.0} | {:.0} | {:.1} | {:.1} | {:.0} |",
        median(|round| round.p99_millis),
        median(|round| round.faults),
        median(|round| round.host_cpu),
        median(|round| round.read_kib),
        median(|round| round.written_kib),
        rounds
            .iter()
            .map(|round| round.host_mib)
            .fold(0.0, f64::max),
    )
}

/// Prints Bellows' speed over each rival's, and the geometric means of those.
pub fn print_ratios(results: &[(Trial, Vec<Round>)]) {
    let speed = |wanted: Trial| {
        let (_, rounds) = results.iter().find(|(trial, _)| *trial == wanted)?;
        Some(sample(rounds, |round| round.per_second))
    };
    let ratio = |ours: Trial, system| {
        let parts = if system == System::NoLimit {
            1
        } else {
            ours.parts
        };
        Some(speed(ours)?.over(&speed(Trial {
            system,
            parts,
            ..ours
        })?))
    };
    let ours = || {
        (results.iter().map(|(trial, _)| *trial)).filter(|trial| trial.system == System::Bellows)
    };
    println!(
        "\n| Bellows' speed over | {} |",
        RIVALS.map(|it| format!("{it:?}")).join(" | ")
    );
    for trial in ours() {
        let cells =
            RIVALS.map(|rival| ratio(trial, rival).map_or(String::new(), |it| it.to_string()));
        println!(
            "| {:?} 1/{} | {} |",
            trial.application,
            trial.parts,
            cells.join(" | ")
        );
    }
    let means = RIVALS.map(|rival| {
        let ratios = ours().filter_map(|trial| ratio(trial, rival));
        let logarithms = Sample(ratios.map(|ratio| ratio.median().ln()).collect());
        match logarithms.0.is_empty() {
            true => String::new(),
            false => format!("{:.2}", logarithms.mean().exp()),
        }
    });
    println!("| Geometric mean | {} |", means.join(" | "));
}
