//! The DMU paper's collocation experiment: a graph job beside a file-processing job of three sizes.

use std::thread;

use anyhow::Result;
use bellows_integration_tests::{Daemon, MIB, Skip, mib};
use bellows_workload::Event;
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::json;

use crate::plot::Bars;
use crate::rig::{Bench, Guest, STATUS_DELAY, plan, threads};
use crate::stats::Sample;

const ROUNDS: usize = 12;
const JOB: &str = "run:access=graph,seconds=2";
const JOB_FOOTPRINT: u64 = 140 * MIB;
const JOB_DRAM: u64 = 80 * MIB;
const NEIGHBOUR_DRAM: u64 = 120 * MIB;
/// The first is the reference. Its repeat shows the noise.
const NEIGHBOURS: [(&str, u64); 4] = [
    ("small", 180),
    ("medium", 240),
    ("large", 800),
    ("small-again", 180),
];

/// The job's figures beside one neighbour.
#[derive(Default)]
struct Figures {
    speed: Sample,
    /// Accesses to compressed pages in a million.
    accesses: Sample,
}

pub fn run(bench: &Bench) -> Result<()> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    let mut cores = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
    let (Some(first), Some(second)) = (cores.next(), cores.next()) else {
        return Err(Skip("it needs two cores".into()).into());
    };
    let mut speeds = Vec::new();
    let mut reference = None;
    for (title, shared) in [("a block each", false), ("one shared block", true)] {
        println!("With {title}:");
        let all = measure(bench, shared, [first, second])?;
        let reference = reference.get_or_insert_with(|| all[0].speed.mean());
        for ((name, _), figures) in NEIGHBOURS.iter().zip(&all) {
            println!(
                "  {name:<12} speed {}, accesses to compressed pages {} ({:.0} in a million)",
                figures.speed.percent_of(&all[0].speed),
                figures.accesses.percent_of(&all[0].accesses),
                figures.accesses.mean()
            );
        }
        let percent = |figures: &Figures| 100.0 * figures.speed.mean() / *reference;
        speeds.push((title, all[..3].iter().map(percent).collect()));
    }
    Bars {
        title: "A graph job beside a file-processing neighbour",
        unit: "% of its reference speed",
        groups: &["small neighbour", "medium neighbour", "large neighbour"],
        series: speeds,
    }
    .save(&bench.out.join("collocation.svg"))
}

/// Keeps a VM on one core, and its pager on `pager_cores`.
fn pin(vm: &mut Guest, core: usize, pager_cores: &[usize]) -> Result<()> {
    let status = vm.status()?;
    for (process, cores) in [
        (status.vmm_pid, &[core][..]),
        (status.pager_pid, pager_cores),
    ] {
        let mut set = CpuSet::new();
        cores.iter().try_for_each(|&core| set.set(core))?;
        for thread in threads(process)? {
            sched_setaffinity(Pid::from_raw(thread), &set)?;
        }
    }
    Ok(())
}

fn order(daemon: &Daemon, name: &str, action: &str) -> Result<()> {
    daemon
        .api()
        .post(&format!("/v1/vms/{name}/{action}"), &json!({}))
        .map(drop)
}

/// All neighbours stay loaded, and take turns at running. A shared block needs a job of its own.
fn measure(bench: &Bench, shared: bool, cores: [usize; 2]) -> Result<[Figures; 4]> {
    let daemon = bench.daemon()?;
    let rounds = if shared { ROUNDS / 4 } else { ROUNDS };
    // The first round only warms up.
    let turns = (1 + rounds) * if shared { 1 } else { NEIGHBOURS.len() };
    let (mut jobs, mut neighbours) = (Vec::new(), Vec::new());
    for (name, size) in NEIGHBOURS {
        if shared {
            let block = json!({"name": name, "dram": JOB_DRAM + NEIGHBOUR_DRAM});
            daemon.api().post("/v1/blocks", &block)?;
        }
        let boot = |vm: &str, footprint: u64, dram: u64, core: usize, plan: &str| {
            let mut request = json!({"name": vm, "memory": footprint + 32 * MIB});
            match shared {
                true => request["block"] = json!(name),
                false => request["dram"] = json!(dram),
            }
            let mut vm = bench.guest(&daemon, request, plan)?;
            vm.advance()?;
            pin(
                &mut vm,
                cores[core],
                if shared { &cores } else { &cores[core..=core] },
            )?;
            anyhow::Ok(vm)
        };
        if shared || jobs.is_empty() {
            let plan = plan(JOB_FOOTPRINT, &[JOB], turns);
            jobs.push(boot(
                &format!("job-{name}"),
                JOB_FOOTPRINT,
                JOB_DRAM,
                0,
                &plan,
            )?);
        }
        let plan = plan(
            size * MIB,
            &["run:access=sequential,writes=10,seconds=100000"],
            1,
        );
        let mut neighbour = boot(name, size * MIB, NEIGHBOUR_DRAM, 1, &plan)?;
        neighbour.send("")?;
        neighbour.await_event(Event::Progress)?;
        order(&daemon, name, "pause")?;
        neighbours.push(neighbour);
    }
    let mut all: [Figures; 4] = Default::default();
    for round in 0..=rounds {
        for (index, ((name, _), figures)) in NEIGHBOURS.iter().zip(&mut all).enumerate() {
            let job = &mut jobs[if shared { index } else { 0 }];
            order(&daemon, name, "resume")?;
            let before = job.status()?.compressed_page_accesses;
            let timed = job.time()?;
            order(&daemon, name, "pause")?;
            thread::sleep(STATUS_DELAY);
            let accesses = job.status()?.compressed_page_accesses - before;
            if round > 0 {
                figures.speed.push(timed.rate());
                figures
                    .accesses
                    .push(accesses as f64 * 1e6 / timed.accesses as f64);
            }
        }
    }
    for ((name, _), neighbour) in NEIGHBOURS.iter().zip(&mut neighbours) {
        let status = neighbour.status()?;
        println!(
            "  the {name} neighbour has {} compressed and {} spilled",
            mib(status.compressed_original_bytes),
            mib(status.spilled_bytes)
        );
    }
    jobs.iter_mut().try_for_each(Guest::finish_workload)?;
    Ok(all)
}
