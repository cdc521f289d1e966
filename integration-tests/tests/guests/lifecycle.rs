//! The ordinary ways in which a run pauses, starts again or ends.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, Run, note, output};
use bellows_workload::Event;

use crate::sizes::{DRAM, MEMORY, SMALL_DRAM};

pub fn a_compressed_guest_reboots(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .boot_bare("fill:size=160M verify wait reboot")?;
    for reboots in 0..3 {
        if reboots > 0 {
            vm.advance()?;
        }
        let status = vm.settle()?;
        ensure!(status.compressed_original_bytes > 160 * MIB - SMALL_DRAM);
        ensure!(status.reboots == reboots);
    }
    // These steps never end by themselves.
    vm.interrupt()?;
    vm.finish(130).map(drop)
}

pub fn a_guest_reboots_while_inflated(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(256 * MIB, SMALL_DRAM)
        .boot_bare("fill:size=80M,data=random verify wait reboot")?;
    for reboots in 0..2 {
        if reboots > 0 {
            vm.advance()?;
        }
        vm.await_status("the balloon", |status| {
            status.reboots == reboots && status.balloon_bytes > 32 * MIB
        })?;
    }
    vm.interrupt()?;
    vm.finish(130).map(drop)
}

pub fn a_failing_spill_file_pauses_the_vm_until_it_works(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .kernel_parameter("bellows.balloon=off")
        .boot_bare("wait fill:size=128M,data=random wait verify")?;
    let pager = vm.status()?.pager_pid.context("there is no pager")?;
    let limit_files = |soft_limit: &str| {
        let arguments = [format!("--pid={pager}"), format!("--fsize={soft_limit}:")];
        output(Command::new("prlimit").args(arguments))
    };
    limit_files("0")?;
    vm.send("")?;
    vm.await_status("a pause", |status| status.state == "paused")?;
    let status = vm.settle()?;
    let reason = status.reason.unwrap_or_default();
    note!("{reason}");
    ensure!(status.state == "paused" && reason.contains("spill"));
    ensure!(status.spilled_bytes == 0);

    limit_files("unlimited")?;
    vm.await_event(Event::Waiting)?;
    let status = vm.settle()?;
    ensure!(status.state == "running" && status.spilled_bytes > 0);
    ensure!(vm.finish_bare()?.status.pager_restarts == 0);
    Ok(())
}

pub fn ctrl_c_leaves_nothing_behind(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .boot_bare("wait fill:size=160M,data=mixed run:seconds=3600")?;
    vm.send("")?;
    vm.await_status("pages to spill", |status| status.spilled_bytes > 0)?;
    vm.interrupt()?;
    ensure!(vm.finish(130)?.status.state == "stopped");
    Ok(())
}

pub fn the_demo_succeeds(host: &Host) -> Result<()> {
    expect_demo_to_succeed(host, "bare")
}

pub fn expect_demo_to_succeed(host: &Host, guest: &str) -> Result<()> {
    let ending = Run::demo(host, guest, DRAM)?.finish(0)?;
    let report: serde_json::Value = serde_json::from_str(&ending.report)?;
    ensure!(
        report["data_intact"] == true && report["limit_held"] == true,
        "{report}"
    );
    ensure!(
        report["workload_bytes"].as_u64() > Some(2 * DRAM),
        "{report}"
    );
    ensure!(ending.status.compressed_page_accesses > 0);
    Ok(())
}
