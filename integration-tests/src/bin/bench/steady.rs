//! Guests that seldom or never fault, against the same VMM on huge pages with no pager.

use anyhow::Result;
use bellows_integration_tests::{Baseline, MIB, Skip, mib};
use serde_json::json;

use crate::rig::{Bench, cpu_time};
use crate::stats::Sample;

const FOOTPRINT: u64 = 1024 * MIB;
const MEMORY: u64 = 1280 * MIB;
/// Where its pages happen to lie moves a guest's speed by more than a pager does, so each set of
/// guests is used for a few rounds only.
const SETS: usize = 4;
const ROUNDS: usize = 4;

pub fn run(bench: &Bench) -> Result<()> {
    bellows_pager::huge_pages().map_err(|why| Skip(format!("no huge pages: {why}")))?;
    if bench.wants(&"fits") {
        println!("A guest that fits:");
        compare(bench, MEMORY, "fill", "uniform", 1)?;
    }
    if bench.wants(&"hot set") {
        println!("DRAM at half the footprint, 1 access in 100,000 outside the hot set:");
        let access = "skewed,hot=128M,outside=100000";
        compare(bench, FOOTPRINT / 2, "load", access, 15)?;
    }
    Ok(())
}

/// Prints the speed of a `first` step and of following pointers in a pattern of `access`, with `dram`.
fn compare(
    bench: &Bench,
    dram: u64,
    first: &str,
    access: &str,
    warm_up_seconds: u32,
) -> Result<()> {
    let plan = |warm_up: u32| {
        let step = |seconds| format!(" wait run:access={access},read=word,seconds={seconds}");
        let (size, steps) = (FOOTPRINT / MIB, step(warm_up) + &step(1).repeat(ROUNDS));
        format!("bellows.balloon=off wait {first}:size={size}M{steps} wait verify")
    };
    let baseline = |huge_pages| {
        let (memory, disk, cgroup) = (MEMORY, bench.corpus.mixture()?, None);
        let guest = Baseline {
            memory,
            disk,
            huge_pages,
            cgroup,
        };
        guest.boot(&bench.host, &plan(1))
    };
    // Of Bellows, of no pager on huge pages, and of none on small ones.
    let (mut touching, mut chasing) = <([Sample; 3], [Sample; 3])>::default();
    let (mut busy, mut huge_bytes) = (Sample::default(), 0);
    for _ in 0..SETS {
        let daemon = bench.daemon()?;
        let request = json!({"name": "steady", "memory": MEMORY, "dram": dram});
        let mut paged = bench.guest(&daemon, request, &plan(warm_up_seconds))?;
        let mut unpaged = [baseline(true)?, baseline(false)?];
        warm_free_memory();
        touching[0].push(paged.time()?.rate());
        for (vm, touching) in unpaged.iter_mut().zip(&mut touching[1..]) {
            warm_free_memory();
            touching.push(vm.time()?.rate());
            vm.advance()?;
        }
        paged.advance()?;
        let pager = paged.status()?.pager_pid;
        for _ in 0..ROUNDS {
            let before = cpu_time(pager)?;
            chasing[0].push(paged.time()?.rate());
            busy.push(100.0 * (cpu_time(pager)? - before).as_secs_f64());
            for (vm, chasing) in unpaged.iter_mut().zip(&mut chasing[1..]) {
                chasing.push(vm.time()?.rate());
            }
        }
        huge_bytes = paged.status()?.huge_bytes;
        paged.finish_workload()?;
    }
    for (name, [ours, huge, small]) in [(first, touching), ("following pointers", chasing)] {
        let (ours, small) = (ours.percent_of(&huge), small.percent_of(&huge));
        println!("  {name}: {ours}; with no pager on small pages, {small}");
    }
    let huge = mib(huge_bytes);
    println!("  meanwhile the pager took {busy:.1}% of a core, and {huge} was on huge pages");
    Ok(())
}

/// A host that is a VM itself may have handed its free memory back. Getting that again would take
/// longer than all else in a first touch.
fn warm_free_memory() {
    let mut memory = memmap2::MmapMut::map_anon(2 << 30).expect("the host has that much");
    let _ = memory.advise(memmap2::Advice::HugePage);
    memory.iter_mut().step_by(4096).for_each(|byte| *byte = 1);
    std::hint::black_box(&memory);
}
