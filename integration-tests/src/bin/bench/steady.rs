//! Guests that seldom or never fault, against the same VMM with no pager.

use anyhow::Result;
use bellows_integration_tests::MIB;
use serde_json::json;

use crate::rig::{Bench, cpu_time, plan};
use crate::stats::Sample;

const FOOTPRINT: u64 = 512 * MIB;
const MEMORY: u64 = 640 * MIB;
/// Where its pages happen to lie moves a guest's speed by more than a pager does, so each pair of
/// guests is used for a few rounds only.
const PAIRS: usize = 4;
const ROUNDS: usize = 3;
/// How much of a page an access reads. With one word, nearly all of its cost is the TLB miss.
const READS: [&str; 2] = ["page", "word"];

pub fn run(bench: &Bench) -> Result<()> {
    println!("A guest that fits:");
    compare(bench, MEMORY, "uniform", 1)?;
    println!("DRAM at half the footprint, 1 access in 100,000 outside the hot set:");
    compare(bench, FOOTPRINT / 2, "skewed,hot=96M,outside=100000", 12)
}

/// Prints the speed of loading and of a pattern of `access` with `dram`, against that with no pager.
fn compare(bench: &Bench, dram: u64, access: &str, warm_up_seconds: u32) -> Result<()> {
    let plan = |warm_up: u32| {
        let step = |read, seconds| format!("run:access={access},read={read},seconds={seconds}");
        let rounds = READS.repeat(ROUNDS).into_iter().map(|read| step(read, 1));
        let steps: Vec<_> = [step("page", warm_up)].into_iter().chain(rounds).collect();
        plan(
            FOOTPRINT,
            &steps.iter().map(String::as_str).collect::<Vec<_>>(),
            1,
        )
    };
    let (mut loading, mut busy) = (Sample::default(), Sample::default());
    let mut rates: [[Sample; 2]; READS.len()] = Default::default();
    for _ in 0..PAIRS {
        let daemon = bench.daemon()?;
        let request = json!({"name": "steady", "memory": MEMORY, "dram": dram});
        let mut paged = bench.guest(&daemon, request, &plan(warm_up_seconds))?;
        let mut unpaged = bench.baseline(MEMORY, &plan(1))?;
        loading.push(unpaged.time()?.rate().recip() * paged.time()?.rate());
        unpaged.advance()?;
        paged.advance()?;
        let pager = paged.status()?.pager_pid;
        for _ in 0..ROUNDS {
            for [ours, theirs] in &mut rates {
                let before = cpu_time(pager)?;
                ours.push(paged.time()?.rate());
                busy.push(100.0 * (cpu_time(pager)? - before).as_secs_f64());
                theirs.push(unpaged.time()?.rate());
            }
        }
        paged.finish_workload()?;
    }
    println!("  loading: {loading} times the speed with no pager");
    for (read, [ours, theirs]) in READS.iter().zip(&rates) {
        println!("  reading a {read} an access: {}", ours.percent_of(theirs));
    }
    println!("  meanwhile the pager took {busy:.1}% of a core");
    Ok(())
}
