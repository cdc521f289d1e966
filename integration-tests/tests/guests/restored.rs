//! Stock Linux under a wrapped Cloud Hypervisor or Firecracker, before and after a snapshot.

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Cgroup, Daemon, Guest, Host, MIB, Skip, Status, Tenant, Vm, Vmm};

use crate::kvm::{DRAM, MEMORY, NO_PROGRESS, confirm_limit};
use crate::snapshot::Snapshot;
use crate::vmm::{Stock, wrap_in};

fn confirm(vm: &mut Vm<Tenant>) -> Result<()> {
    let status = vm.await_status("the DRAM", |status| status.used_bytes <= DRAM)?;
    let why = format!(
        "there is no cgroup: {}",
        status.cgroup_reason.unwrap_or_default()
    );
    confirm_limit(vm, &Cgroup::new(&status.cgroup.ok_or(Skip(why))?))?;
    vm.expect_peak_within(DRAM)
}

pub fn linux_holds_twice_its_dram_through_a_dead_pager_and_a_snapshot(host: &Host) -> Result<()> {
    let memory = match host.vmm() {
        Vmm::Firecracker => (MEMORY / MIB).to_string(),
        _ => format!("--memory size={MEMORY}"),
    };
    let (source, daemon) = (
        Stock::linux_on_kvm(host, &memory)?,
        Daemon::start(host, 512 * MIB, "")?,
    );
    let (mut child, terminal) = source.spawn(wrap_in(daemon.command("wrap"), "source", DRAM))?;
    let mut vm = daemon
        .follow_linux("source", terminal)
        .with_context(|| source.errors())?;
    // What does not compress calls for the balloon.
    let fills = format!(
        "fill:size={}M fill:size=24M,data=random",
        2 * DRAM / MIB - 24
    );
    vm.start_workload(&format!(
        "{fills} wait fill:size=12M,data=random wait verify {NO_PROGRESS}"
    ))?;
    let is_inflated = |status: &Status| status.peak_balloon_bytes > 0;
    let status = vm.await_status("the balloon", is_inflated)?;
    ensure!(status.guest_available_bytes.is_some() || host.vmm() != Vmm::Firecracker);
    confirm(&mut vm)?;

    daemon.kill(status.pager_pid.context("there is no pager")?)?;
    let is_new = |now: &Status| now.pager_pid.is_some() && now.pager_pid != status.pager_pid;
    daemon.meter(&vm.await_status("a new pager", is_new)?)?;
    let mut snapshot = Snapshot::take(host, &source)?;
    confirm(&mut vm)?;
    child.kill()?;
    child.wait()?;
    drop(vm);

    snapshot.dram = DRAM;
    let (_target, mut child, mut vm) = snapshot.restore(&daemon, "target", Guest::Linux)?;
    vm.advance()?;
    vm.await_status("the balloon", is_inflated)?;
    confirm(&mut vm)?;
    vm.finish_workload()?;
    vm.expect_no_oom_kill()?;
    vm.expect_peak_within(DRAM)?;
    child.kill()?;
    child.wait()?;
    drop(vm);
    daemon.finish()
}
