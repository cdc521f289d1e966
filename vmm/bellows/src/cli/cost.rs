//! `bellows cost`.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_policy::PAGE_BYTES;
use serde_json::json;

use super::client::{Client, Route};
use super::output::Column::{Left, Right};
use super::output::{self, Output};
use super::view::{Block, Vm};
use crate::cost::{Comparison, Load, Prices, amount, compare};

const GB: f64 = 1e9;

#[derive(clap::Args)]
pub(super) struct Args {
    /// How long to measure promotions and CPU time for
    #[arg(long, value_name = "N", default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
    /// Use the paper's 512 GB in place of this host, with this share promoted each minute
    #[arg(long, value_name = "PERCENT", num_args = 0..=1, default_missing_value = "100", value_parser = amount)]
    paper: Option<f64>,
    /// The life of the hardware
    #[arg(long, value_name = "N", default_value_t = 5.0, value_parser = amount)]
    years: f64,
    #[command(flatten)]
    client: Client,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    prices: Prices,
}

pub(super) fn run(args: &Args) -> Result<()> {
    let (load, ratio) = match args.paper {
        Some(percent) => (Load::of_paper(percent), None),
        None => measure(&args.client, args.seconds).map(|(load, ratio)| (load, Some(ratio)))?,
    };
    let [money, carbon] = compare(load, &args.prices);
    let text = if args.output.json {
        let prices = &args.prices;
        json!({"load": load, "ratio": ratio, "prices": prices, "money": money, "carbon_kg": carbon})
            .to_string()
    } else {
        let ratio = ratio.map_or(String::new(), |ratio| format!(" at {ratio:.2}x"));
        let mut lines = vec![format!(
            "Compression saves {:.2} GB{ratio}, promotes {:.2} GB a minute and takes {:.2} cores.\n",
            load.saved_gb, load.promoted_gb_per_minute, load.cores
        )];
        let columns = [
            Left(""),
            Right("COMPRESSION"),
            Right("MORE DRAM"),
            Left("COMPRESSION IS THE LESSER"),
        ];
        let prices = &args.prices;
        let cost = format!("cost in {}", prices.currency);
        let rows = [(&*cost, money), ("kg of CO2e", carbon)].map(|(what, comparison)| {
            [
                format!("{what} over {} years", args.years),
                format!("{:.2}", comparison.compression.after(args.years)),
                format!("{:.2}", comparison.dram.after(args.years)),
                verdict(comparison),
            ]
        });
        lines.extend(output::table(columns, rows));
        lines.push(format!(
            "\nPrices in {}: {} for a GB of DRAM, {} for a CPU of {} cores, {} for a kWh. \
             --help says how to give your own.",
            prices.currency,
            prices.dram_price,
            prices.cpu_price,
            prices.cpu_cores,
            prices.kwh_price
        ));
        lines.join("\n")
    };
    output::write((text + "\n").as_bytes())
}

fn verdict(comparison: Comparison) -> String {
    let lesser = |years| comparison.compression.after(years) <= comparison.dram.after(years);
    match comparison.break_even_years {
        Some(years) if lesser(0.0) => format!("for {years:.1} years"),
        Some(years) => format!("after {years:.1} years"),
        None if lesser(1.0) => "always".into(),
        None => "never".into(),
    }
}

/// The host's load, and its compression ratio.
fn measure(client: &Client, seconds: u32) -> Result<(Load, f64)> {
    let blocks = || client.get(Route::Blocks)?.parse::<Vec<Block>>();
    let (before, since) = (blocks()?, Instant::now());
    thread::sleep(Duration::from_secs(seconds.into()));
    let (after, elapsed) = (blocks()?, since.elapsed().as_secs_f64());
    let (mut promoted, mut cpu) = (0, 0.0);
    for block in &after {
        // Both lists are in the order of their names.
        let found = before.binary_search_by(|other| other.name.cmp(&block.name));
        let (pages, seconds) = found.map_or((0, 0.0), |at| {
            (before[at].promoted_pages, before[at].pager_cpu_seconds)
        });
        promoted += block.promoted_pages.saturating_sub(pages);
        cpu += (block.pager_cpu_seconds - seconds).max(0.0);
    }
    let vms: Vec<Vm> = client.get(Route::Vms)?.parse()?;
    let live = || (vms.iter()).filter(|vm| vm.is_alive());
    let original: u64 = live().map(|vm| vm.compressed_original_bytes).sum();
    let taken: u64 = live()
        .map(|vm| vm.compressed_bytes + vm.metadata_bytes)
        .sum();
    ensure!(
        original > 0,
        "nothing is compressed on this host; --paper shows the model with the paper's load"
    );
    let load = Load {
        saved_gb: original.saturating_sub(taken) as f64 / GB,
        promoted_gb_per_minute: (promoted * PAGE_BYTES) as f64 / GB * 60.0 / elapsed,
        cores: cpu / elapsed,
    };
    Ok((load, original as f64 / taken as f64))
}
