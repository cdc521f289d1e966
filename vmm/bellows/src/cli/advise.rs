//! `bellows advise`.

use std::collections::BTreeMap;
use std::io::{self, IsTerminal};

use anyhow::Result;
use bellows_api::{Advice, Point, Question};

use super::client::Route;
use super::output::Column::{Left, Right};
use super::output::{self, bar, say, size};
use super::vms::One;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    vm: One,
    /// The slowdown to accept
    #[arg(long, value_name = "PERCENT", default_value_t = Question::default().slowdown_percent)]
    slowdown: f64,
    /// How long to watch; memory that is not used meanwhile counts as cold
    #[arg(long, value_name = "N", default_value_t = Question::default().seconds)]
    seconds: u32,
    /// How many of its vCPUs are at work, and share the waiting
    #[arg(long, value_name = "N", default_value_t = Question::default().busy_cpus)]
    busy_cpus: u32,
}

pub(super) fn run(args: &Args) -> Result<()> {
    anyhow::ensure!(args.slowdown.is_finite(), "--slowdown is not a number");
    let question = Question {
        slowdown_percent: args.slowdown,
        seconds: args.seconds,
        busy_cpus: args.busy_cpus,
    };
    if io::stderr().is_terminal() {
        say(format_args!("watching for {} s", args.seconds));
    }
    let reply = (args.vm.client).post(Route::Advice(&args.vm.name), &question)?;
    args.vm.output.print(&reply, |advice: Advice| {
        let mut lines = curve(&advice);
        lines.push(format!(
            "{}: {} is the least DRAM for a slowdown of {}% or less",
            args.vm.name.as_str(),
            size(advice.advised_bytes),
            args.slowdown
        ));
        Ok(lines)
    })
}

/// The table, with a row for the size that the VM has. Below the curve its slowdown is unknown.
fn curve(advice: &Advice) -> Vec<String> {
    let point = |point: &Point| (point.dram_bytes, Some(point.slowdown_percent));
    let mut rows: BTreeMap<_, _> = advice.curve.iter().map(point).collect();
    if let Some(now) = advice.current_bytes {
        let holding = rows.range(..=now).next_back().and_then(|(_, it)| *it);
        rows.insert(now, holding);
    }
    let rows = rows.into_iter().map(|(bytes, slowdown)| {
        let is_now = advice.current_bytes == Some(bytes);
        [
            if is_now { "now >" } else { "" }.to_owned(),
            size(bytes),
            slowdown.map_or("?".into(), |percent| format!("{percent:.1}%")),
            slowdown.map_or(
                "too little without the balloon or the spill file".into(),
                |percent| bar(percent / (100.0 + percent)),
            ),
        ]
    });
    let columns = [
        Left(""),
        Right("DRAM"),
        Right("SLOWDOWN"),
        Left("TIME LOST"),
    ];
    output::table(columns, rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_present_size_is_one_row_in_its_place() {
        let point = |mib: u64, slowdown_percent| Point {
            dram_bytes: mib << 20,
            slowdown_percent,
        };
        for (mib, place, count, row) in [
            (64, 1, 4, "now >   64 MiB         ?  too little"),
            (100, 1, 3, "now >  100 MiB     50.0%  #"),
            (150, 2, 4, "now >  150 MiB     50.0%  #"),
            (300, 3, 4, "now >  300 MiB      0.0%"),
        ] {
            let lines = curve(&Advice {
                advised_bytes: 0,
                current_bytes: Some(mib << 20),
                curve: vec![point(100, 50.0), point(200, 0.0)],
            });
            let marks = lines.concat().matches("now").count();
            assert!(lines[place].starts_with(row), "{lines:#?}");
            assert_eq!((lines.len(), marks), (count, 1));
        }
    }
}
