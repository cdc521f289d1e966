//! `bellows advise`.

use std::io::{self, IsTerminal};

use anyhow::Result;
use bellows_api::{Advice, Question};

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
        let rows = advice.curve.iter().map(|point| {
            let lost = point.slowdown_percent / (100.0 + point.slowdown_percent);
            [
                size(point.dram_bytes),
                format!("{:.1}%", point.slowdown_percent),
                bar(lost),
            ]
        });
        let columns = [Right("DRAM"), Right("SLOWDOWN"), Left("TIME LOST")];
        let mut lines = output::table(columns, rows);
        lines.push(format!(
            "{}: {} is the least DRAM for a slowdown of {}% or less",
            args.vm.name.as_str(),
            size(advice.advised_bytes),
            args.slowdown
        ));
        Ok(lines)
    })
}
