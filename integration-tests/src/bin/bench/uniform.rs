//! The default format against the fixed ones, where no page is colder than another.

use anyhow::Result;
use bellows_integration_tests::MIB;
use serde_json::json;

use crate::rig::{Bench, plan};
use crate::stats::Sample;

const FOOTPRINT: u64 = 512 * MIB;
const FORMATS: [&str; 3] = ["auto", "zstd", "lz4"];
const WARM_UP_ROUNDS: usize = 4;
const ROUNDS: usize = 7;

pub fn run(bench: &Bench) -> Result<()> {
    let daemon = bench.daemon()?;
    let plan = plan(
        FOOTPRINT,
        &["run:access=uniform,seconds=2"],
        WARM_UP_ROUNDS + ROUNDS,
    );
    let mut guests = Vec::new();
    for format in FORMATS {
        let request = json!({"name": format, "memory": FOOTPRINT + 64 * MIB, "dram": FOOTPRINT / 2, "format": format});
        let mut vm = bench.guest(&daemon, request, &plan)?;
        (0..=WARM_UP_ROUNDS).try_for_each(|_| vm.advance())?;
        guests.push((vm, Sample::default()));
    }
    for _ in 0..ROUNDS {
        for (vm, rates) in &mut guests {
            rates.push(vm.time()?.rate());
        }
    }
    for (format, (_, rates)) in FORMATS.iter().zip(&guests) {
        println!(
            "{format}: {rates:.0} accesses a second; auto does {} times that",
            guests[0].1.over(rates)
        );
    }
    guests
        .iter_mut()
        .try_for_each(|(vm, _)| vm.finish_workload())
}
