//! The ordinary ways in which a run starts again or ends.

use anyhow::{Result, ensure};
use bellows_integration_tests::{Host, MIB, Run};

use crate::{DRAM, MEMORY};

pub fn a_compressed_guest_reboots(host: &Host) -> Result<()> {
    let mut vm = host.vm(MEMORY, DRAM).boot()?;
    // A file in the guest's tmpfs keeps its memory after the workload has gone.
    vm.send("bellows-workload write-file:path=/tmp/held,size=400M")?;
    vm.await_intact()?;
    ensure!(vm.settle()?.compressed_original_bytes > 400 * MIB - DRAM);
    vm.reboot()?;
    vm.shell("test ! -e /tmp/held")?;
    vm.start_workload("--seed 2 fill:size=400M wait verify")?;
    vm.settle()?;
    vm.finish_workload()?;
    ensure!(vm.power_off()?.status.reboots == 1);
    Ok(())
}

pub fn ctrl_c_leaves_nothing_behind(host: &Host) -> Result<()> {
    let mut vm = host.vm(MEMORY, DRAM / 2).boot()?;
    vm.send("bellows-workload fill:size=256M,data=mixed run:seconds=3600")?;
    vm.await_status("pages to spill", |status| status.spilled_bytes > 0)?;
    vm.interrupt()?;
    ensure!(vm.finish(130)?.status.state == "stopped");
    Ok(())
}

pub fn the_demo_succeeds(host: &Host) -> Result<()> {
    let ending = Run::demo(host, "linux", DRAM)?.finish(0)?;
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
