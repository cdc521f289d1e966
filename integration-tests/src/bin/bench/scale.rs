//! The same work in a guest of 1.5 GiB and in one of 15 GiB, and on more and more vCPUs.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellows_integration_tests::{MIB, Skip, number};
use bellows_workload::Event;
use procfs_core::{FromRead, Meminfo};
use serde_json::json;

use crate::rig::{Bench, RANDOM, STATUS_DELAY, cpu_time, plan};
use crate::stats::Sample;

const ROUNDS: usize = 9;
const SMALL: u64 = 1536 * MIB;
const IDLE: Duration = Duration::from_secs(10);

pub fn run(bench: &Bench) -> Result<()> {
    if Meminfo::from_file("/proc/meminfo")?.mem_available < Some(10 << 30) {
        return Err(Skip("it needs 10 GiB of free memory".into()).into());
    }
    let daemon = bench.daemon()?;
    let mut guests = Vec::new();
    for memory in [SMALL, 10 * SMALL] {
        // The cold tier would store each repeat of the mixture once, so the sizes would not compare.
        let request = json!({"name": format!("g{memory}"), "memory": memory, "dram": memory / 2, "format": "lz4"});
        let mut vm = bench.guest(&daemon, request, &plan(memory / 16 * 15, &[RANDOM], ROUNDS))?;
        vm.advance()?;
        guests.push((vm, Sample::default(), Sample::default()));
    }
    for _ in 0..ROUNDS {
        for (vm, wall, cpu) in &mut guests {
            let before = vm.settle()?;
            let cpu_before = cpu_time(before.pager_pid)?;
            let seconds = vm.time()?.seconds;
            let busy = cpu_time(before.pager_pid)? - cpu_before;
            let faults =
                (vm.settle()?.compressed_page_accesses - before.compressed_page_accesses) as f64;
            wall.push(seconds * 1e6 / faults);
            cpu.push(busy.as_secs_f64() * 1e6 / faults);
        }
    }
    let mut pagers = Vec::new();
    for (vm, ..) in &mut guests {
        let pager = vm.status()?.pager_pid;
        pagers.push((pager, cpu_time(pager)?));
    }
    thread::sleep(IDLE);
    for ((size, (_, wall, cpu)), (pager, before)) in ["1.5", "15"].iter().zip(&guests).zip(pagers) {
        let idle = 100.0 * (cpu_time(pager)? - before).as_secs_f64() / IDLE.as_secs_f64();
        println!(
            "{size} GiB: a fault takes {wall:.1} µs, and {cpu:.1} µs of the pager's CPU; idle, the pager takes {idle:.2}% of a core"
        );
    }
    let (small, large) = (&guests[0], &guests[1]);
    println!(
        "Large over small: time {}, CPU {}",
        large.1.over(&small.1),
        large.2.over(&small.2)
    );
    for (size, (vm, ..)) in ["1.5", "15"].iter().zip(&mut guests) {
        let mut waits = Sample::default();
        for _ in 0..5 {
            let (victim, since) = (vm.status()?.pager_pid, Instant::now());
            daemon.kill(victim.context("there is no pager")?)?;
            daemon.wait_for("a new pager", || Ok(vm.status()?.pager_pid != victim))?;
            waits.push(since.elapsed().as_secs_f64() * 1e3);
            thread::sleep(Duration::from_millis(530));
        }
        println!("{size} GiB: a killed pager shows as replaced after {waits:.0} ms");
    }
    Ok(())
}

/// Guests that share a block share a pager, as one guest's vCPUs do.
pub fn vcpus(bench: &Bench) -> Result<()> {
    const COUNTS: [usize; 4] = [1, 2, 4, 8];
    const FOOTPRINT: u64 = 256 * MIB;
    let daemon = bench.daemon()?;
    daemon
        .api()
        .post("/v1/blocks", &json!({"name": "all", "dram": 9 * FOOTPRINT}))?;
    let mut guests = Vec::new();
    for index in 0..8 {
        let request = json!({"name": format!("g{index}"), "memory": FOOTPRINT + 32 * MIB, "block": "all", "format": "lz4"});
        guests.push(bench.guest(&daemon, request, &plan(FOOTPRINT, &[RANDOM], COUNTS.len()))?);
        guests[index].advance()?;
    }
    let pager = guests[0].status()?.pager_pid;
    let figure = |field| number(&daemon.api().get("/v1/blocks/all")?, field);
    let keep_unused = |bytes| {
        daemon.api().patch(
            "/v1/blocks/all",
            &json!({"keep_unused": bytes, "pages_per_visit": 4096}),
        )
    };
    for count in COUNTS {
        keep_unused(9 * FOOTPRINT)?;
        let mut used = 0;
        daemon.wait_for("compression to end", || {
            thread::sleep(Duration::from_millis(500));
            Ok(std::mem::replace(&mut used, figure("used_bytes")?) == used)
        })?;
        keep_unused(0)?;
        let (before, cpu_before) = (figure("compressed_page_accesses")?, cpu_time(pager)?);
        let started = Instant::now();
        guests[..count]
            .iter_mut()
            .try_for_each(|guest| guest.send(""))?;
        guests[..count]
            .iter_mut()
            .try_for_each(|guest| guest.await_event(Event::Waiting))?;
        let (seconds, busy) = (
            started.elapsed().as_secs_f64(),
            cpu_time(pager)? - cpu_before,
        );
        thread::sleep(STATUS_DELAY);
        let faults = (figure("compressed_page_accesses")? - before) as f64;
        println!(
            "{count} vCPUs: {:.0} thousand faults a second, {:.1} µs of the pager's CPU each",
            faults / seconds / 1e3,
            busy.as_secs_f64() * 1e6 / faults
        );
    }
    Ok(())
}
