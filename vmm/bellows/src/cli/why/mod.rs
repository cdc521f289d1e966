//! `bellows why`.

mod explanation;
mod measurement;

use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_api::Name;

use self::explanation::Explanation;
use self::measurement::Measurement;
use super::client::{Reply, Route};
use super::output::say;
use super::view::{Block, Vm};
use super::vms::One;

/// The guest's own figure covers a second, and being blocked is a state, so both are sampled.
const SAMPLE_EVERY: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    vm: One,
    /// How long to measure
    #[arg(long, value_name = "N", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=3600))]
    seconds: u32,
}

pub(super) fn run(Args { vm, seconds }: &Args) -> Result<()> {
    let status = || vm.client.get(Route::Vm(&vm.name))?.parse::<Vm>();
    let mut measurement = Measurement::from(status()?)?;
    if io::stderr().is_terminal() {
        say(format_args!("watching for {seconds} s"));
    }
    let end = Instant::now() + Duration::from_secs((*seconds).into());
    while Instant::now() < end {
        thread::sleep(SAMPLE_EVERY);
        measurement.add(status()?)?;
    }
    let block = |name: &str| {
        let reply = vm.client.get(Route::Block(&name.parse::<Name>()?))?;
        reply.parse::<Block>()
    };
    let block = measurement.last.block.as_deref().map(block).transpose()?;
    let explanation = Explanation::of(&measurement.shares()?, &measurement.last, block.as_ref());
    let reply = Reply(serde_json::to_string(&explanation)?);
    (vm.output).print(&reply, |_: serde::de::IgnoredAny| Ok(explanation.lines()))
}
