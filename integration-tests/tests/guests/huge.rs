//! Huge pages, as the kernel counts them in the VMM.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, Host, MIB, Skip, mib, note};
use procfs_core::FromRead;
use procfs_core::process::SmapsRollup;
use serde_json::json;

use crate::vmm::Stock;
use crate::wrapping::{await_exit, join};

fn require_huge_pages(host: &Host) -> Result<()> {
    let report = Command::new(host.binary()).arg("doctor").output()?.stdout;
    let report = String::from_utf8(report)?;
    let line = report.lines().find(|line| line.contains(" huge pages "));
    match line.context("`doctor` says nothing of huge pages")? {
        line if line.starts_with("ok") => Ok(()),
        line => Err(Skip(format!("`doctor` says: {line}")).into()),
    }
}

fn mapped_as_huge(vmm: u32) -> Result<u64> {
    let sums = SmapsRollup::from_file(format!("/proc/{vmm}/smaps_rollup"))?.memory_map_rollup;
    let huge = (sums.iter()).find_map(|map| map.extension.map.get("ShmemPmdMapped"));
    huge.copied().context("the kernel does not say")
}

pub fn a_guest_has_them_whenever_it_fits(host: &Host) -> Result<()> {
    require_huge_pages(host)?;
    let daemon = Daemon::start(host, 512 * MIB, "")?;
    let request = json!({"name": "vm", "memory": "256M", "dram": "256M"});
    let steps = "bellows.balloon=off fill:size=96M wait verify wait verify";
    let mut vm = daemon.boot_bare(request, steps)?;
    let vmm = vm.status()?.vmm_pid.context("there is no VMM")?;
    let await_huge = || daemon.wait_for("huge pages", || Ok(mapped_as_huge(vmm)? >= 90 * MIB));
    await_huge()?;
    ensure!(vm.settle()?.huge_bytes >= 90 * MIB);

    (daemon.api()).patch("/v1/blocks/vm", &json!({"dram": "48M"}))?;
    vm.await_status("the lower limit", |it| it.used_bytes <= 48 * MIB)?;
    note!("in 48 MiB, {} is huge", mib(mapped_as_huge(vmm)?));
    ensure!(mapped_as_huge(vmm)? <= 48 * MIB);

    (daemon.api()).patch("/v1/blocks/vm", &json!({"dram": "256M"}))?;
    vm.advance()?;
    await_huge()?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn so_does_a_wrapped_one(host: &Host) -> Result<()> {
    require_huge_pages(host)?;
    let daemon = Daemon::start(host, 512 * MIB, "")?;
    let stock = Stock::new(host, "wait fill:size=24M wait")?;
    let (mut child, mut vm) = join(&daemon, &stock, "vm")?;
    vm.advance()?;
    daemon.wait_for("huge pages", || Ok(mapped_as_huge(child.id())? >= 20 * MIB))?;
    drop(vm);
    child.kill()?;
    await_exit(host, &mut child)?;
    daemon.finish()
}
