//! Stock Linux under a wrapped Cloud Hypervisor or Firecracker, before and after a snapshot.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Cgroup, Daemon, Guest, Host, MIB, Status, Tenant, Vm, Vmm};

use crate::kvm::{DRAM, MEMORY, NO_PROGRESS, confirm_limit};
use crate::snapshot::Snapshot;
use crate::vmm::{Stock, wrap_in};

/// A wrapped VMM stays in the cgroup that it was started in. Only the lab's may be changed.
fn in_cgroup(daemon: &Daemon, name: &str) -> Result<(Cgroup, Command)> {
    let path = Path::new("/sys/fs/cgroup").join(name);
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    fs::create_dir(&path)?;
    let (cgroup, mut command) = (Cgroup::new(&path), Command::new("sh"));
    cgroup.write("memory.swap.max", 0)?;
    command
        .args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#])
        .arg(path);
    command
        .arg(daemon.command("wrap").get_program())
        .args(["wrap", "--socket"])
        .arg(daemon.socket());
    Ok((cgroup, wrap_in(command, name, DRAM)))
}

fn confirm(vm: &mut Vm<Tenant>, own: &Cgroup) -> Result<()> {
    let status = vm.await_status("the DRAM", |status| status.used_bytes <= DRAM)?;
    let block = Cgroup::new(&status.cgroup.context("the pager has no cgroup")?);
    confirm_limit(vm, &[own, &block])?;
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
    let (cgroup, command) = in_cgroup(&daemon, "source")?;
    let (mut child, terminal) = source.spawn(command)?;
    let mut vm = daemon
        .follow_linux("source", terminal)
        .with_context(|| source.errors())?;
    // What does not compress calls for the balloon.
    let fills = format!(
        "fill:size={}M fill:size=44M,data=random",
        2 * DRAM / MIB - 44
    );
    vm.start_workload(&format!(
        "{fills} wait fill:size=12M,data=random wait verify {NO_PROGRESS}"
    ))?;
    let is_inflated = |status: &Status| status.peak_balloon_bytes > 0;
    let status = vm.await_status("the balloon", is_inflated)?;
    ensure!(status.guest_available_bytes.is_some() || host.vmm() != Vmm::Firecracker);
    confirm(&mut vm, &cgroup)?;

    daemon.kill(status.pager_pid.context("there is no pager")?)?;
    let is_new = |now: &Status| now.pager_pid.is_some() && now.pager_pid != status.pager_pid;
    daemon.meter(&vm.await_status("a new pager", is_new)?)?;
    confirm(&mut vm, &cgroup)?;
    let snapshot = Snapshot::take(host, &source)?;
    vm.expect_peak_within(DRAM)?;
    child.kill()?;
    child.wait()?;
    drop(vm);

    let (cgroup, command) = in_cgroup(&daemon, "target")?;
    let (_target, mut child, mut vm) =
        snapshot.restore_by(command, &daemon, "target", Guest::Linux)?;
    vm.advance()?;
    vm.await_status("the balloon", is_inflated)?;
    confirm(&mut vm, &cgroup)?;
    vm.finish_workload()?;
    vm.expect_no_oom_kill()?;
    vm.expect_peak_within(DRAM)?;
    child.kill()?;
    child.wait()?;
    drop(vm);
    daemon.finish()
}
