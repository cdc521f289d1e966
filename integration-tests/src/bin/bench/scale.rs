//! The same work in a guest of 1.5 GiB and in one of 15 GiB.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use bellows_integration_tests::{MIB, Skip, counter};
use serde_json::json;

use crate::Bench;
use crate::rig::{RANDOM, cpu_time, plan};
use crate::stats::Sample;

const ROUNDS: usize = 9;
const SMALL: u64 = 1536 * MIB;
const IDLE: Duration = Duration::from_secs(20);

pub fn run(bench: &Bench) -> Result<()> {
    let meminfo = std::fs::read_to_string("/proc/meminfo")?;
    let lines = meminfo.lines().map(|line| {
        line.split_whitespace()
            .take(2)
            .collect::<Vec<_>>()
            .join(" ")
    });
    if counter(&lines.collect::<Vec<_>>().join("\n"), "MemAvailable:")? < 10 << 20 {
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
    Ok(())
}
