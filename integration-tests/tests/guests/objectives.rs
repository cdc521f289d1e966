//! Objectives that change while a VM runs, and the ring that carries them out.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Client, Daemon, GRACE, Host, MIB, PAGE, RESERVED_PER_VM, Tenant, Vm, mib, note, number,
};
use bellows_workload::Event;
use serde_json::json;

const BLOCK: &str = "/v1/blocks/vm";

pub fn a_vm_follows_its_dram_down_and_up(host: &Host) -> Result<()> {
    const LARGE: u64 = 700 * MIB;
    const SMALL: u64 = 256 * MIB;
    const DATA: u64 = 660 * MIB;
    let daemon = Daemon::start(host, LARGE + RESERVED_PER_VM, "")?;
    let api = daemon.api();
    // Compression alone cannot fit this in the smaller size.
    let mut vm = daemon.boot_bare(
        json!({"name": "vm", "memory": "1G", "dram": "700M"}),
        "fill:size=460M fill:size=200M,data=random wait \
         run:access=uniform,writes=20,seconds=1 wait verify wait",
    )?;
    ensure!(vm.settle()?.compressed_original_bytes == 0);
    ensure!(vm.block_reading()?.ram >= DATA);

    vm.send("")?;
    api.patch(BLOCK, &json!({"dram": "256M"}))?;
    // A buyer asks for all the difference again and again. It must have left the VM by then.
    let (buyer, mut refusals) = (json!({"name": "buyer", "dram": LARGE - SMALL}), 0);
    daemon.wait_for("the DRAM to be for sale", || {
        let available = number(&api.get("/v1/host")?, "available_bytes")?;
        let held = vm.block_reading()?.total();
        ensure!(
            held + available <= LARGE + GRACE,
            "{} is for sale while the VM holds {}",
            mib(available),
            mib(held)
        );
        let response = api.request("POST", "/v1/blocks", &buyer)?;
        ensure!([201, 409].contains(&response.status), "{response:?}");
        refusals += u32::from(response.status == 409);
        Ok(response.status == 201)
    })?;
    let held = vm.block_reading()?.total();
    note!(
        "sold after {refusals} refusals, with the VM at {}",
        mib(held)
    );
    ensure!(held <= SMALL + GRACE);
    vm.expect_peak_within(LARGE)?;
    vm.await_event(Event::Waiting)?;
    vm.await_status("the balloon and the spill file", |status| {
        status.balloon_bytes > 0 && status.spilled_bytes > 0
    })?;
    vm.settle()?;
    ensure!((SMALL * 90 / 100..=SMALL).contains(&vm.block_reading()?.total()));
    vm.expect_peak_within(SMALL)?;

    let raise = json!({"dram": "700M"});
    ensure!(api.request("PATCH", BLOCK, &raise)?.status == 409);
    api.delete("/v1/blocks/buyer")?;
    api.patch(BLOCK, &raise)?;
    // The guest is idle, so none of this is its own doing.
    vm.await_status("the balloon and the spill file to empty", |status| {
        status.balloon_bytes == 0 && status.spilled_bytes == 0
    })?;
    vm.advance()?;
    ensure!(vm.settle()?.rung == "within");
    ensure!(vm.block_reading()?.ram >= DATA);
    vm.expect_peak_within(LARGE)?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn keep_unused_compresses_and_never_faults(host: &Host) -> Result<()> {
    const DRAM: u64 = 128 * MIB;
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, "")?;
    let mut vm = daemon.boot_bare(
        json!({"name": "vm", "memory": "256M", "dram": DRAM}),
        "fill:size=96M wait verify wait",
    )?;
    daemon.api().patch(BLOCK, &json!({"keep_unused": "64M"}))?;
    vm.await_status("64M to be unused", |status| status.used_bytes <= 64 * MIB)?;
    vm.settle()?;
    ensure!((56 * MIB..=64 * MIB).contains(&vm.block_reading()?.total()));

    // No compression can leave this much.
    daemon.api().patch(BLOCK, &json!({"keep_unused": "124M"}))?;
    vm.advance()?;
    vm.await_status("nearly all to be compressed", |status| {
        status.resident_bytes < 16 * MIB
    })?;
    let status = vm.settle()?;
    ensure!(status.used_bytes > 4 * MIB);
    ensure!(status.compressed_memory_faults == 0, "{status:?}");
    ensure!(status.peak_balloon_bytes == 0 && status.peak_spilled_bytes == 0);
    vm.expect_peak_within(DRAM)?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn min_uncompressed_raises_a_fault_and_the_balloon(host: &Host) -> Result<()> {
    const DRAM: u64 = 96 * MIB;
    const FLOOR: u64 = 64 * MIB;
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, "")?;
    let mut vm = daemon.boot_bare(
        json!({"name": "vm", "memory": "512M", "dram": DRAM, "format": "lz4"}),
        "fill:size=200M wait verify wait",
    )?;
    let before = vm.settle()?;
    ensure!(before.resident_bytes < FLOOR && before.compressed_memory_faults == 0);

    daemon
        .api()
        .patch(BLOCK, &json!({"min_uncompressed": FLOOR}))?;
    vm.advance()?;
    // The bare guest has no cache to give its balloon, so the spill file takes what is left over.
    vm.await_status("the balloon", |status| status.peak_balloon_bytes > 0)?;
    let status = vm.settle()?;
    ensure!(status.compressed_memory_faults > 0);
    ensure!(vm.block_reading()?.ram >= FLOOR, "{status:?}");
    vm.expect_peak_within(DRAM)?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn the_ring_is_fair_and_keeps_to_its_budget(host: &Host) -> Result<()> {
    const PERCENT: u32 = 5;
    const SHARES: [(&str, u64); 2] = [("small", 64), ("large", 192)];
    let config = format!("ring_cpu_percent = {PERCENT}");
    let daemon = Daemon::start(host, 2 * (160 * MIB + RESERVED_PER_VM), &config)?;
    let api = daemon.api();
    let mut vms = Vec::new();
    for (name, _) in SHARES {
        let request = json!({"name": name, "memory": "256M", "dram": "160M"});
        vms.push(daemon.boot_bare(request, "fill:size=112M wait verify")?);
    }
    let ask_for = |keep_unused: u64| {
        SHARES.iter().try_for_each(|(name, pages)| {
            let patch = json!({"keep_unused": keep_unused, "pages_per_visit": pages});
            api.patch(&format!("/v1/blocks/{name}"), &patch).map(drop)
        })
    };
    let settled = |vm: &mut Vm<Tenant>| Ok(vm.settle()?.resident_bytes);
    let resident: Vec<_> = vms.iter_mut().map(settled).collect::<Result<_>>()?;
    ensure!(ring(api)?.0 == 0, "the ring visits blocks that fit");
    let started = Instant::now();
    ask_for(150 * MIB)?;
    daemon.wait_for("100 visits", || Ok(ring(api)?.0 >= 100))?;
    let (cpu, elapsed) = (ring(api)?.1, started.elapsed().as_secs_f64());
    ask_for(0)?;

    let mut turns = Vec::new();
    for ((vm, before), (_, pages)) in vms.iter_mut().zip(resident).zip(SHARES) {
        turns.push((before - settled(vm)?) / PAGE / pages);
    }
    let visits = ring(api)?.0;
    note!("{visits} visits, {turns:?} by the pages that left; {cpu:.3} s of CPU in {elapsed:.2} s");
    for turns in turns {
        ensure!(turns.abs_diff(visits / 2) <= visits / 10);
    }
    // A slower machine only makes this easier. The last visit's rest is still to come.
    ensure!(cpu > 0.0 && cpu <= 1.1 * elapsed * f64::from(PERCENT) / 100.0);
    for mut vm in vms {
        vm.finish_workload()?;
    }
    daemon.finish()
}

/// The ring's visits and CPU seconds so far.
fn ring(api: &Client) -> Result<(u64, f64)> {
    let host = api.get("/v1/host")?;
    let cpu = host["ring_cpu_seconds"].as_f64().context("no CPU time")?;
    Ok((number(&host, "ring_visits")?, cpu))
}
