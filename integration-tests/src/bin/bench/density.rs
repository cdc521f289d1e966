//! How much DRAM memory takes in the store.

use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bellows_integration_tests::{MIB, PAGE, PAGE_LEN, Status, mib, number};
use serde_json::json;

use crate::corpus::{GUESTS, Page, analyze, nonzero_pages};
use crate::plot::Bars;
use crate::rig::{Bench, plan};

/// What a codec makes of each page alone, with nothing for headers, tables or holes.
fn payload(pages: &[Page], size: impl Fn(&Page) -> Result<usize>) -> Result<u64> {
    pages
        .iter()
        .map(|page| Ok(PAGE.min(size(page)? as u64)))
        .sum()
}

pub fn run(bench: &Bench) -> Result<()> {
    let mut ratios = [const { Vec::new() }; 3];
    println!("guest        not zero         lz4      zstd-3     Bellows  over lz4  over zstd-3");
    for guest in GUESTS {
        let image = bench.corpus.image(guest)?;
        let pages = nonzero_pages(&image)?;
        let lz4 = payload(&pages, |page| {
            Ok(lz4::block::compress(page, None, false)?.len())
        })?;
        let zstd = payload(&pages, |page| {
            zstd_safe::compress(&mut [0; 2 * PAGE_LEN][..], page, 3)
                .map_err(|code| anyhow!(zstd_safe::get_error_name(code)))
        })?;
        let ours = number(&analyze(&image)?["formats"]["auto"], "dram_bytes")?;
        let bytes = pages.len() as u64 * PAGE;
        println!(
            "{:<10} {:>10} {:>11} {:>11} {:>11} {:>8.2}x {:>11.2}x",
            guest.0,
            mib(bytes),
            mib(lz4),
            mib(zstd),
            mib(ours),
            lz4 as f64 / ours as f64,
            zstd as f64 / ours as f64
        );
        for (ratios, size) in ratios.iter_mut().zip([lz4, zstd, ours]) {
            ratios.push(bytes as f64 / size as f64);
        }
    }
    let names = [
        "lz4, payload alone",
        "zstd-3, payload alone",
        "Bellows, all overhead counted",
    ];
    Bars {
        title: "Cold memory of Linux guests",
        unit: "compression ratio",
        groups: &GUESTS.map(|(name, _)| name),
        series: names.into_iter().zip(ratios).collect(),
    }
    .save(&bench.out.join("density.svg"))
}

/// Takes pages out of the store at random and puts changed ones back, with pauses in which they
/// go cold.
pub fn churn(bench: &Bench) -> Result<()> {
    const ROUNDS: usize = 3;
    const MEMORY: u64 = 512 * MIB;
    const FOOTPRINT: u64 = 448 * MIB;
    let daemon = bench.daemon()?;
    let plan = plan(
        FOOTPRINT,
        &["run:access=uniform,writes=50,passes=1"],
        ROUNDS,
    );
    let request = json!({"name": "churn", "memory": MEMORY, "dram": "192M"});
    let mut vm = bench.guest(&daemon, request, &plan)?;
    vm.advance()?;
    let share = |status: &Status| {
        100.0 * status.fragmentation_bytes as f64 / status.compressed_bytes as f64
    };
    for round in 1..=ROUNDS {
        thread::sleep(Duration::from_secs(5));
        vm.advance()?;
        let (at_once, settled) = (vm.status()?, vm.settle()?);
        println!(
            "after churn {round}: fragmentation {:.1}% of the store at once, {:.1}% settled; {} of {} in the cold tier",
            share(&at_once),
            share(&settled),
            mib(settled.cold_original_bytes),
            mib(settled.compressed_original_bytes)
        );
    }
    let metadata = vm.block_reading()?.metadata;
    println!(
        "metadata: {:.2}% of guest memory",
        100.0 * metadata as f64 / MEMORY as f64
    );
    vm.finish_workload()
}
