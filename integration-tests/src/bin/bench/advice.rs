//! The advised DRAM, against the least that real runs do with.

use anyhow::Result;
use bellows_integration_tests::{MIB, mib, number};
use bellows_workload::Event;
use serde_json::json;

use crate::rig::{Bench, plan};
use crate::stats::Sample;

const FOOTPRINT: u64 = 192 * MIB;
const MEMORY: u64 = 256 * MIB;
const SLOWDOWN_PERCENT: f64 = 25.0;
const WORKLOADS: [&str; 3] = [
    "skewed,hot=48M,outside=100000",
    "scan,hot=112M,outside=100000",
    "uniform",
];
/// The search halves this range of purchases until it is this narrow.
const SIZES: (u64, u64) = (64 * MIB, 224 * MIB);
const RESOLUTION: u64 = 5 * MIB;
const WARM_UP_SECONDS: u32 = 12;
const ROUNDS: usize = 3;

pub fn run(bench: &Bench) -> Result<()> {
    for access in WORKLOADS {
        let (mut slow, mut enough) = SIZES;
        while enough - slow > RESOLUTION {
            let dram = slow.midpoint(enough);
            let slowdown = slowdown_percent(bench, access, dram)?;
            println!("  {}: {slowdown:.0}% slower", mib(dram));
            match slowdown <= SLOWDOWN_PERCENT {
                true => enough = dram,
                false => slow = dram,
            }
        }
        println!("{access}: the sweep finds {}", mib(enough));
        for dram in [MEMORY, FOOTPRINT / 2] {
            let advised = advise(bench, access, dram)?;
            let error = 100.0 * (advised as f64 / enough as f64 - 1.0);
            println!("  asked at {}: {} ({error:+.0}%)", mib(dram), mib(advised));
        }
    }
    Ok(())
}

fn step(access: &str, seconds: u32) -> String {
    format!("run:access={access},seconds={seconds}")
}

/// A new guest with `dram`, turn by turn against one with no pager.
fn slowdown_percent(bench: &Bench, access: &str, dram: u64) -> Result<f64> {
    let plan = |warm_up| {
        let (warm_up, round) = (step(access, warm_up), step(access, 1));
        plan(
            FOOTPRINT,
            &[&[&*warm_up], &[&*round; ROUNDS][..]].concat(),
            1,
        )
    };
    let daemon = bench.daemon()?;
    let request = json!({"name": "vm", "memory": MEMORY, "dram": dram});
    let mut paged = bench.guest(&daemon, request, &plan(WARM_UP_SECONDS))?;
    let mut unpaged = bench.baseline(MEMORY, &plan(1))?;
    for _ in ["load", "warm up"] {
        unpaged.advance()?;
        paged.advance()?;
    }
    let mut slowdown = Sample::default();
    for _ in 0..ROUNDS {
        slowdown.push(100.0 * (paged.time()?.rate().recip() * unpaged.time()?.rate() - 1.0));
    }
    paged.finish_workload()?;
    Ok(slowdown.median())
}

fn advise(bench: &Bench, access: &str, dram: u64) -> Result<u64> {
    let daemon = bench.daemon()?;
    let request = json!({"name": "vm", "memory": MEMORY, "dram": dram});
    let mut vm = bench.guest(&daemon, request, &plan(FOOTPRINT, &[&step(access, 11)], 1))?;
    vm.advance()?;
    vm.send("")?;
    let question = json!({"slowdown_percent": SLOWDOWN_PERCENT, "seconds": 10});
    let advice = daemon.api().post("/v1/vms/vm/advice", &question)?;
    vm.await_event(Event::Waiting)?;
    vm.finish_workload()?;
    number(&advice, "advised_bytes")
}
