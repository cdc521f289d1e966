//! One VM's trouble, or malice, stays its own.

use std::fs::File;
use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, Host, MIB, PAGE, SmallDisk, Tenant, Vm, note};
use bellows_workload::Event;
use serde_json::json;

const DRAM: u64 = 64 * MIB;

pub fn a_guest_that_thrashes_and_lies_changes_nothing_next_door(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    // The cold tier would go on shrinking the neighbour by itself.
    let request = |name| json!({"name": name, "memory": "256M", "dram": DRAM, "format": "lz4"});
    let hot = "run:access=skewed,hot=8M,outside=4000000000,seconds=1";
    let round = format!("run:access=uniform,passes=1 wait {hot} wait {hot} wait");
    let steps = format!("fill:size=128M run:access=uniform,passes=1 wait {round} {round} verify");
    let mut neighbour = daemon.boot_bare(request("neighbour"), &steps)?;
    // Returns the faults of a pass over all of its memory, and has it work on what is resident.
    let mut work = || -> Result<u64> {
        let start = neighbour.settle()?.compressed_page_accesses;
        neighbour.advance()?;
        let faults = neighbour.settle()?.compressed_page_accesses - start;
        neighbour.advance()?;
        let before = (neighbour.settle()?, neighbour.block_reading()?.total());
        neighbour.advance()?;
        let after = (neighbour.settle()?, neighbour.block_reading()?.total());
        note!(
            "{faults} faults; DRAM went from {} to {}",
            before.1,
            after.1
        );
        // The step's first access is its only one outside the hot set.
        ensure!(after.0.compressed_page_accesses - before.0.compressed_page_accesses <= 1);
        // That fault can set off a batch of evictions and a compaction, with or without a liar.
        ensure!(after.1.abs_diff(before.1) <= 128 * PAGE && after.1 > DRAM * 9 / 10);
        ensure!((after.0.balloon_bytes, after.0.spilled_bytes) == (0, 0));
        Ok(faults)
    };
    let alone = work()?;

    let steps = "bellows.balloon=lie fill:size=128M,data=random wait \
                 run:access=uniform,writes=50,seconds=600";
    let mut liar = daemon.boot_bare(request("liar"), steps)?;
    liar.send("")?;
    let start = liar.await_status("its lies", |status| {
        status.agent_connected && status.peak_balloon_bytes >= 256 * MIB
    })?;
    let beside = work()?;
    ensure!(beside.abs_diff(alone) <= alone / 25);
    let end = liar.status()?;
    ensure!(end.state == "running" && end.promoted_pages > start.promoted_pages + 1000);
    ensure!(end.balloon_target_bytes <= 256 * MIB - DRAM);
    liar.expect_peak_within(DRAM)?;
    neighbour.expect_peak_within(DRAM)?;
    neighbour.finish_workload()?;
    drop((liar, neighbour));
    daemon.finish()
}

pub fn a_spill_disk_that_fails_pauses_only_the_vm_that_needs_it(host: &Host) -> Result<()> {
    let disk = SmallDisk::mount(256 * MIB)?;
    let config = format!("spill_dir = {:?}", disk.path());
    let daemon = Daemon::start(host, 256 * MIB, &config)?;
    let request = |name| json!({"name": name, "memory": "256M", "dram": DRAM});
    let steps = format!("fill:size=96M {}", "wait verify ".repeat(3));
    let mut neighbour = daemon.boot_bare(request("neighbour"), &steps)?;
    let steps = "bellows.balloon=off wait fill:size=96M,data=random wait verify wait verify";
    let mut vm = daemon.boot_bare(request("vm"), steps)?;
    let file = daemon.spill_file(vm.status()?.pager_pid.context("there is no pager")?)?;
    let expect_pause = |vm: &mut Vm<Tenant>, damage: &dyn Fn() -> Result<()>, cause: &str| {
        // After the damage, a write in the background can pause the guest before it is set to work.
        vm.await_status("the guest to run", |status| status.state == "running")?;
        vm.settle()?;
        damage()?;
        vm.send("")?;
        let status = vm.await_status("a pause", |status| status.state == "paused")?;
        let reason = status.reason.unwrap_or_default();
        note!("{reason}");
        ensure!(status.blocked && reason.contains("spill file") && reason.contains(cause));
        vm.expect_peak_within(DRAM)
    };

    expect_pause(&mut vm, &|| disk.fill(), "No space left")?;
    neighbour.advance()?;
    disk.empty()?;
    vm.await_event(Event::Waiting)?;

    // A file system cannot be made read-only under an open file, but the file can.
    let file = File::open(file)?;
    expect_pause(&mut vm, &|| set_immutable(&file, true), "not permitted")?;
    neighbour.advance()?;
    set_immutable(&file, false)?;
    vm.await_event(Event::Waiting)?;

    expect_pause(&mut vm, &|| shut_down(&file), "Input/output error")?;
    neighbour.finish_workload()?;
    ensure!(vm.status()?.state == "paused");
    drop((vm, neighbour, file));
    daemon.finish()
}

nix::ioctl_read!(get_flags, b'f', 1, nix::libc::c_long);
nix::ioctl_write_ptr!(set_flags, b'f', 2, nix::libc::c_long);
nix::ioctl_read!(shut_down_file_system, b'X', 125, u32);

fn set_immutable(file: &File, on: bool) -> Result<()> {
    const IMMUTABLE: nix::libc::c_long = 0x10;
    let mut flags = 0;
    // SAFETY: each call reads or writes one integer, which outlives it.
    unsafe {
        get_flags(file.as_raw_fd(), &mut flags)?;
        flags = flags & !IMMUTABLE | if on { IMMUTABLE } else { 0 };
        set_flags(file.as_raw_fd(), &flags)?;
    }
    Ok(())
}

/// Makes every later read and write on the file's file system fail, as a dead disk would.
fn shut_down(file: &File) -> Result<()> {
    // SAFETY: the call reads one integer, which outlives it.
    unsafe { shut_down_file_system(file.as_raw_fd(), &mut 2) }?;
    Ok(())
}
