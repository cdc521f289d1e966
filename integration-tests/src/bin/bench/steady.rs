//! Guests that seldom or never fault, against the same VMM with no pager.

use anyhow::Result;
use bellows_integration_tests::MIB;
use bellows_workload::Event;
use serde_json::json;

use crate::Bench;
use crate::rig::plan;
use crate::stats::Sample;

const FOOTPRINT: u64 = 512 * MIB;
const MEMORY: u64 = 640 * MIB;
/// Where its pages happen to lie moves a guest's speed by more than a pager does, so each pair of
/// guests is used for a few rounds only.
const PAIRS: usize = 5;
const ROUNDS: usize = 5;
const WARM_UP: &str = "run:access=skewed,hot=96M,outside=100000,read=word,seconds=10";

pub fn run(bench: &Bench) -> Result<()> {
    let (first_touch, steady) = compare(bench, MEMORY, "run:access=uniform,read=word,seconds=1")?;
    println!("A guest that fits, as a share of the speed with no pager:");
    println!("  first touch {first_touch}, steady state {steady}");
    let skewed = "run:access=skewed,hot=96M,outside=100000,read=word,seconds=1";
    let (_, steady) = compare(bench, FOOTPRINT / 2, skewed)?;
    println!("DRAM at half the footprint, 1 access in 100,000 outside the hot set: {steady}");
    Ok(())
}

/// The speed of loading and of `step` with `dram`, over that with no pager.
fn compare(bench: &Bench, dram: u64, step: &str) -> Result<(Sample, String)> {
    let warm_up = if dram < FOOTPRINT { WARM_UP } else { "verify" };
    let plan = plan(
        FOOTPRINT,
        &[[warm_up].as_slice(), &[step; ROUNDS]].concat(),
        1,
    );
    let [mut loading, mut ours, mut theirs] = [(); 3].map(|()| Sample::default());
    for _ in 0..PAIRS {
        let daemon = bench.daemon()?;
        let request = json!({"name": "steady", "memory": MEMORY, "dram": dram});
        let mut paged = bench.guest(&daemon, request, &plan)?;
        let mut unpaged = bench.baseline(MEMORY, &plan)?;
        loading.push(paged.time()?.rate() / unpaged.time()?.rate());
        unpaged.send("")?;
        paged.advance()?;
        unpaged.await_event(Event::Waiting)?;
        for _ in 0..ROUNDS {
            ours.push(paged.time()?.rate());
            theirs.push(unpaged.time()?.rate());
        }
        paged.finish_workload()?;
    }
    Ok((loading, ours.percent_of(&theirs)))
}
