//! The same work in a guest of 1.5 GiB and in one of 15 GiB, and a guest of 512 GiB that touches little.

use std::io::IoSliceMut;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellows_integration_tests::{Daemon, MIB, Skip, mib};
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::{Pid, Whence, lseek};
use procfs_core::process::{MemoryMap, MemoryMaps};
use procfs_core::{FromRead, Meminfo};
use serde_json::json;

use crate::rig::{Bench, Guest, RANDOM, cpu_time, plan};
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
        kill_pagers(&daemon, vm, &format!("{size} GiB"))?;
    }
    Ok(())
}

pub fn sparse(bench: &Bench) -> Result<()> {
    const MEMORY: u64 = 512 << 30;
    let (daemon, plan) = (bench.daemon()?, plan(1024 * MIB, &[], 0));
    let request = json!({"name": "sparse", "memory": MEMORY, "dram": 512 * MIB});
    let (mut ours, mut theirs) = (Sample::default(), Sample::default());
    for round in 1..=5 {
        let since = Instant::now();
        let unpaged = bench.baseline(MEMORY, &plan)?;
        theirs.push(since.elapsed().as_secs_f64());
        drop(unpaged);
        let since = Instant::now();
        let mut vm = bench.guest(&daemon, request.clone(), &plan)?;
        ours.push(since.elapsed().as_secs_f64());
        if round == 5 {
            println!("512 GiB: the guest runs after {ours} s, and with no pager after {theirs} s");
            vm.advance()?;
            let status = vm.settle()?;
            let [peak, metadata] = [status.peak_used_bytes, status.metadata_bytes].map(mib);
            println!("With 1 GiB loaded: a peak of {peak}, with {metadata} of metadata");
            vm.expect_peak_within(512 * MIB)?;
            kill_pagers(&daemon, &mut vm, "512 GiB")?;
            vm.finish_workload()?;
        }
        drop(vm);
        daemon.api().delete("/v1/vms/sparse")?;
    }
    Ok(())
}

/// Times a read of an evicted page, made through the VMM's mapping just after its pager is killed.
fn kill_pagers(daemon: &Daemon, vm: &mut Guest, name: &str) -> Result<()> {
    let vmm = vm.status()?.vmm_pid.context("there is no VMM")?;
    let maps = MemoryMaps::from_file(format!("/proc/{vmm}/maps"))?;
    let is_ram = |map: &&MemoryMap| format!("{:?}", map.pathname).contains("bellows-ram");
    let base = maps.iter().filter(is_ram).find(|map| map.offset == 0);
    let (base, ram) = (base.context("it has no RAM")?.address.0, vm.files()?.ram);
    let (mut served, mut replaced) = (Sample::default(), Sample::default());
    for round in 0..5 {
        // The guest has loaded pages all over this part.
        let hole = lseek(&ram, (128 + 64 * round) << 20, Whence::SeekHole)?.cast_unsigned();
        let (base, len) = ((base + hole).try_into()?, 1);
        let (victim, since) = (vm.status()?.pager_pid, Instant::now());
        daemon.kill(victim.context("there is no pager")?)?;
        // A dying pager's other threads could still serve it.
        thread::sleep(Duration::from_millis(1));
        let (pid, mut byte) = (Pid::from_raw(vmm.cast_signed()), [0]);
        process_vm_readv(
            pid,
            &mut [IoSliceMut::new(&mut byte)],
            &[RemoteIoVec { base, len }],
        )?;
        served.push(since.elapsed().as_secs_f64() * 1e3);
        while vm.status()?.pager_pid == victim {
            thread::sleep(Duration::from_millis(5));
        }
        replaced.push(since.elapsed().as_secs_f64() * 1e3);
        thread::sleep(Duration::from_millis(530));
    }
    println!(
        "{name}: after a kill, a fault is served in {served:.0} ms, and the new pager shows in {replaced:.0} ms"
    );
    Ok(())
}
