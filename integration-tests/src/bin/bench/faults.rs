//! The cost of faults, against a handler that only copies one page for each.

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, MIB, Timed};
use serde_json::json;

use crate::plot::Bars;
use crate::rig::{Bench, Guest, RANDOM, plan};
use crate::stats::Sample;

const ROUNDS: usize = 5;
const FOOTPRINT: u64 = 640 * MIB;
const MEMORY: u64 = 672 * MIB;
const SEQUENTIAL: &str = "run:access=sequential";
/// This guest is new for each step. Once its cold pages have all come back, the next ones would wait
/// for twice as long before they went cold.
const COLD_TIER: &str = "cold-tier";

/// A guest's name, format and DRAM. Those that fit are compressed again before each step.
const CASES: [(&str, &str, u64); 3] = [
    ("fast-tier", "lz4", 704 * MIB),
    (COLD_TIER, "auto", 704 * MIB),
    ("at-the-limit", "lz4", 360 * MIB),
];

#[derive(Default)]
struct Figures {
    median: Sample,
    p99: Sample,
    sequential: Sample,
}

impl Figures {
    /// The accesses that did not fault were the quickest, and are left out of the median.
    fn add_random(&mut self, step: Timed, faults: u64) -> Result<()> {
        let latency = step.latency.context("the guest timed no accesses")?;
        let faulted = (faults as f64 / step.accesses as f64).min(1.0);
        ensure!(
            faulted > 0.5,
            "only {faults} of {} accesses faulted",
            step.accesses
        );
        let rank = 9.0 - 5.0 * faulted;
        let below = (4..7).rfind(|&index| index as f64 <= rank).unwrap_or(4);
        let [low, high] = [below, below + 1].map(|index| latency.deciles_ns[index] as f64);
        self.median
            .push((low + (high - low) * (rank - below as f64)) / 1e3);
        self.p99.push(latency.p99_ns as f64 / 1e3);
        Ok(())
    }
}

/// Compresses all that the block will let go of, and leaves it the room to take it back.
fn squeeze(daemon: &Daemon, name: &str, vm: &mut Guest) -> Result<()> {
    let dram = vm.status()?.dram_bytes;
    if dram < MEMORY {
        return vm.settle().map(drop);
    }
    let keep_unused = |bytes| {
        let patch = json!({"keep_unused": bytes, "pages_per_visit": 4096});
        daemon.api().patch(&format!("/v1/blocks/{name}"), &patch)
    };
    keep_unused(dram)?;
    vm.settle()?;
    if name == COLD_TIER {
        vm.await_status("the cold tier to fill", |status| {
            status.cold_original_bytes > status.compressed_original_bytes * 95 / 100
        })?;
    }
    keep_unused(0)?;
    vm.settle().map(drop)
}

pub fn run(bench: &Bench) -> Result<()> {
    let daemon = bench.daemon()?;
    let all_steps = plan(FOOTPRINT, &[RANDOM, SEQUENTIAL], ROUNDS);
    let (mut bare, mut floor) = (bench.baseline(MEMORY, &all_steps)?, Figures::default());
    bare.advance()?;
    let boot = |(name, format, dram), plan: &str| {
        let request = json!({"name": name, "memory": MEMORY, "dram": dram, "format": format});
        let mut vm = bench.guest(&daemon, request, plan)?;
        vm.advance().map(|()| vm)
    };
    let mut cases = Vec::new();
    for case in CASES.into_iter().filter(|case| bench.wants(&case.0)) {
        let vm = (case.0 != COLD_TIER).then(|| boot(case, &all_steps));
        cases.push((case, vm.transpose()?, Figures::default()));
    }
    for _ in 0..ROUNDS {
        // Everything is prepared first, so that the steps that are compared run close together.
        for step in [RANDOM, SEQUENTIAL] {
            for (case, vm, _) in &mut cases {
                let vm = match vm {
                    Some(vm) => vm,
                    None => vm.insert(boot(*case, &plan(FOOTPRINT, &[step], 1))?),
                };
                squeeze(&daemon, case.0, vm)?;
            }
            bare.page_out()?;
            let (before, timed) = (bare.faults(), bare.time()?);
            match step {
                RANDOM => floor.add_random(timed, bare.faults() - before)?,
                _ => floor.sequential.push(timed.rate() / 1e3),
            }
            for (_, vm, figures) in &mut cases {
                let vm = vm.as_mut().expect("it has been prepared");
                let before = vm.status()?.compressed_page_accesses;
                let timed = vm.time()?;
                if step == RANDOM {
                    figures.add_random(timed, vm.settle()?.compressed_page_accesses - before)?;
                } else {
                    figures.sequential.push(timed.rate() / 1e3);
                }
            }
            for ((name, ..), vm, _) in &mut cases {
                if let Some(mut vm) = vm.take_if(|_| *name == COLD_TIER) {
                    vm.finish_workload()?;
                    daemon.api().delete(&format!("/v1/vms/{name}"))?;
                }
            }
        }
    }
    println!(
        "bare handler: random median {:.1} µs, p99 {:.0} µs; sequential {:.0} thousand pages a second",
        floor.median, floor.p99, floor.sequential
    );
    for ((name, ..), vm, figures) in &mut cases {
        println!(
            "{name}:\n  random median {:.1} µs, over bare {}; p99 {:.0} µs, over bare {}\n  \
             sequential {:.0} thousand pages a second, over bare {:.1}",
            figures.median,
            figures.median.over(&floor.median),
            figures.p99,
            figures.p99.over(&floor.p99),
            figures.sequential,
            figures.sequential.over(&floor.sequential)
        );
        vm.iter_mut().try_for_each(Guest::finish_workload)?;
    }
    if cases.len() < CASES.len() {
        return Ok(());
    }
    let all = || {
        [&floor]
            .into_iter()
            .chain(cases.iter().map(|(_, _, figures)| figures))
    };
    let medians = |of: fn(&Figures) -> &Sample| all().map(|figures| of(figures).median()).collect();
    let groups = &[
        "bare handler",
        "fast tier",
        "cold tier",
        "fast tier at the limit",
    ];
    Bars {
        title: "A random access to compressed memory",
        unit: "microseconds",
        groups,
        series: vec![
            ("median", medians(|it| &it.median)),
            ("p99", medians(|it| &it.p99)),
        ],
    }
    .save(&bench.out.join("random.svg"))?;
    Bars {
        title: "A sequential read of compressed memory",
        unit: "thousand pages a second",
        groups,
        series: vec![("median", medians(|it| &it.sequential))],
    }
    .save(&bench.out.join("sequential.svg"))
}
