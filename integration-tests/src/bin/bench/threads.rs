//! Several vCPUs that fault at once. Guests that share a block share a pager, as one guest's vCPUs do.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bellows_integration_tests::{Daemon, MIB, SmallDisk, Status, number};
use bellows_workload::Event;
use serde_json::json;

use crate::rig::{Bench, RANDOM, STATUS_DELAY, cpu_time, plan};
use crate::stats::Sample;

const FOOTPRINT: u64 = 256 * MIB;
const MEMORY: u64 = FOOTPRINT + 32 * MIB;
const ROUNDS: usize = 5;

/// Against as many guests with a bare handler each.
pub fn vcpus(bench: &Bench) -> Result<()> {
    const COUNTS: [usize; 3] = [1, 2, 4];
    let (daemon, dram) = (bench.daemon()?, 5 * MEMORY);
    let plan = plan(FOOTPRINT, &[RANDOM], COUNTS.len() * ROUNDS);
    (daemon.api()).post("/v1/blocks", &json!({"name": "all", "dram": dram}))?;
    let (mut guests, mut bare) = (Vec::new(), Vec::new());
    for index in 0..4 {
        let request =
            json!({"name": format!("g{index}"), "memory": MEMORY, "block": "all", "format": "lz4"});
        guests.push(bench.guest(&daemon, request, &plan)?);
        bare.push(bench.baseline(MEMORY, &plan)?);
        guests[index].advance()?;
        bare[index].advance()?;
    }
    let pager = guests[0].status()?.pager_pid;
    let figure = |field| number(&daemon.api().get("/v1/blocks/all")?, field);
    let keep_unused = |bytes| {
        let patch = json!({"keep_unused": bytes, "pages_per_visit": 4096});
        daemon.api().patch("/v1/blocks/all", &patch)
    };
    for count in COUNTS.into_iter().filter(|count| bench.wants(count)) {
        let (guests, bare) = (&mut guests[..count], &mut bare[..count]);
        let [mut ours, mut theirs, mut cost] = <[Sample; 3]>::default();
        for _ in 0..ROUNDS {
            keep_unused(dram)?;
            let mut used = 0;
            daemon.wait_for("compression to end", || {
                thread::sleep(Duration::from_millis(500));
                Ok(std::mem::replace(&mut used, figure("used_bytes")?) == used)
            })?;
            keep_unused(0)?;
            bare.iter_mut().try_for_each(|vm| vm.page_out())?;

            let (before, since) = (
                bare.iter().map(|vm| vm.faults()).sum::<u64>(),
                Instant::now(),
            );
            bare.iter_mut().try_for_each(|vm| vm.send(""))?;
            (bare.iter_mut()).try_for_each(|vm| vm.await_event(Event::Waiting))?;
            let faults = bare.iter().map(|vm| vm.faults()).sum::<u64>() - before;
            theirs.push(faults as f64 / since.elapsed().as_secs_f64() / 1e3);

            let (before, cpu_before) = (figure("compressed_page_accesses")?, cpu_time(pager)?);
            let since = Instant::now();
            guests.iter_mut().try_for_each(|vm| vm.send(""))?;
            (guests.iter_mut()).try_for_each(|vm| vm.await_event(Event::Waiting))?;
            let (seconds, busy) = (since.elapsed().as_secs_f64(), cpu_time(pager)? - cpu_before);
            thread::sleep(STATUS_DELAY);
            let faults = (figure("compressed_page_accesses")? - before) as f64;
            ours.push(faults / seconds / 1e3);
            cost.push(busy.as_secs_f64() * 1e6 / faults);
        }
        println!(
            "{count} vCPUs: {ours:.0} thousand faults a second, {} of bare handlers'; {cost:.1} µs of the pager's CPU each",
            ours.percent_of(&theirs)
        );
    }
    Ok(())
}

/// One vCPU's faults on compressed pages, while another's wait for the spill disk.
pub fn slow_spill(bench: &Bench) -> Result<()> {
    // Its mounts end with the thread.
    thread::scope(|scope| {
        scope
            .spawn(|| beside_a_slow_disk(bench))
            .join()
            .expect("it does not panic")
    })
}

fn beside_a_slow_disk(bench: &Bench) -> Result<()> {
    let (disk, slow) = SmallDisk::on_slow_disk(1024 * MIB)?;
    let config = format!("spill_dir = {:?}", disk.path());
    let mut daemon = Daemon::start(&bench.host, 1 << 40, &config)?;
    daemon.meter_slowly();
    (daemon.api()).post("/v1/blocks", &json!({"name": "both", "dram": 256 * MIB}))?;
    let request = |name| json!({"name": name, "memory": MEMORY, "block": "both", "format": "lz4"});
    let noise = format!(
        "fill:size=256M,data=random{}",
        format!(" wait {RANDOM}").repeat(ROUNDS)
    );
    let noise = format!("bellows.balloon=off wait {noise} wait");
    let mut other = daemon.boot_bare(request("noise"), &noise)?;
    let mut vm = bench.guest(
        &daemon,
        request("text"),
        &plan(FOOTPRINT, &[RANDOM], 2 * ROUNDS + 2),
    )?;
    other.advance()?;
    (0..3).try_for_each(|_| vm.advance())?;
    slow.delay_reads(Duration::from_millis(20));
    let slow_faults = |status: Status| status.fault_latency.buckets[15..].iter().sum::<u64>();
    let [mut alone, mut beside, mut waits] = <[Sample; 3]>::default();
    for _ in 0..ROUNDS {
        let mut p99 =
            || anyhow::Ok(vm.time()?.latency.context("nothing was timed")?.p99_ns as f64 / 1e3);
        alone.push(p99()?);
        let before = slow_faults(other.status()?);
        other.send("")?;
        beside.push(p99()?);
        other.await_event(Event::Waiting)?;
        thread::sleep(STATUS_DELAY);
        waits.push((slow_faults(other.status()?) - before) as f64);
    }
    println!(
        "p99 alone {alone:.0} µs, and beside the disk {beside:.0} µs: {} times",
        beside.over(&alone)
    );
    println!("In each round of 1 s, {waits:.0} of the other guest's faults took over 16 ms");
    slow.delay_reads(Duration::ZERO);
    vm.finish_workload()
}
