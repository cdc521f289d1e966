//! Three Linux guests on one host: the expected results of the DMU paper's appendix F.

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, Host, MIB, RESERVED_PER_VM, Tenant, Vm, mib, note};
use bellows_workload::Event;
use serde_json::json;

// Linux touches up to 135 MiB as it boots, and has to fit.
const GROWER: u64 = 176 * MIB;
const QUIET: u64 = 160 * MIB;
const OFFENDER: u64 = 160 * MIB;
const HOST: u64 = GROWER + QUIET + OFFENDER + 3 * RESERVED_PER_VM;

type Guest<'a> = Vm<Tenant<'a>>;

pub fn each_gets_what_it_bought_and_together_they_hold_thrice_the_host(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, HOST, "")?;
    let boot = |name, memory, dram, steps| -> Result<Guest<'_>> {
        let request = json!({"name": name, "memory": memory, "dram": dram, "format": "zstd"});
        let mut vm = daemon.boot_linux(request)?;
        vm.start_workload(steps)?;
        Ok(vm)
    };
    let mut grower = boot(
        "grower",
        "832M",
        GROWER,
        "fill:size=16M wait fill:size=624M wait verify",
    )?;
    let mut quiet = boot(
        "quiet",
        "768M",
        QUIET,
        "fill:size=8M wait fill:size=552M wait verify",
    )?;
    let mut offender = boot(
        "offender",
        "768M",
        OFFENDER,
        "wait fill:size=160M,data=random wait verify free wait fill:size=528M wait verify",
    )?;
    ensure!(daemon.api().get("/v1/host")?["available_bytes"] == 0);

    note!("all three fit");
    for vm in [&mut grower, &mut quiet, &mut offender] {
        expect_uncompressed(vm)?;
    }

    note!("one outgrows its DRAM, and one fills it with what does not compress");
    grower.send("")?;
    offender.advance()?;
    offender.await_status("the balloon and the spill file", |status| {
        status.balloon_bytes > 0 && status.spilled_bytes > 0
    })?;
    let mut held = await_held(&mut grower)?;
    expect_to_have(&mut grower, GROWER)?;
    expect_to_have(&mut offender, OFFENDER)?;
    expect_uncompressed(&mut quiet)?;

    note!("all three fill up with what does compress");
    quiet.send("")?;
    offender.advance()?;
    offender.await_status("the offender to recover", |status| {
        status.balloon_bytes == 0
    })?;
    offender.send("")?;
    held += await_held(&mut quiet)? + await_held(&mut offender)?;
    let mut guests = [(grower, GROWER), (quiet, QUIET), (offender, OFFENDER)];
    for (vm, dram) in &mut guests {
        expect_to_have(vm, *dram)?;
        held -= vm.status()?.spilled_bytes;
    }
    // The guests' kernels, and pages that are free or spilled, do not count.
    let ratio = held as f64 / HOST as f64;
    note!(
        "the workloads hold {} in {}: {ratio:.2} times",
        mib(held),
        mib(HOST)
    );
    ensure!((3.0..=4.0).contains(&ratio));

    for (vm, _) in &mut guests {
        vm.send("")?;
    }
    for (vm, dram) in &mut guests {
        vm.await_intact()?;
        vm.expect_no_oom_kill()?;
        vm.expect_peak_within(*dram)?;
    }
    for (bystander, _) in &mut guests[..2] {
        let status = bystander.status()?;
        ensure!(status.compressed_memory_faults == 0, "{status:?}");
        ensure!(status.peak_balloon_bytes == 0 && status.peak_spilled_bytes == 0);
    }
    drop(guests);
    daemon.finish()
}

/// What the workload holds when it next waits.
fn await_held(vm: &mut Guest<'_>) -> Result<u64> {
    loop {
        let record = vm.next_record()?;
        if record.event == Event::Waiting {
            return Ok(record.held_bytes);
        }
    }
}

fn expect_uncompressed(vm: &mut Guest<'_>) -> Result<()> {
    let status = vm.status()?;
    ensure!(status.compressed_original_bytes == 0, "{status:?}");
    ensure!(status.compressed_page_accesses == 0, "{status:?}");
    ensure!(vm.block_reading()?.arena == 0);
    Ok(())
}

/// Checks by the kernel's figures that a VM which wants more than `dram` has that much.
fn expect_to_have(vm: &mut Guest<'_>, dram: u64) -> Result<()> {
    let status = vm.settle()?;
    let held = vm.block_reading()?.total();
    ensure!(
        (dram * 90 / 100..=dram + status.grace_bytes).contains(&held),
        "the kernel counts {} of {}: {status:?}",
        mib(held),
        mib(dram)
    );
    Ok(())
}
