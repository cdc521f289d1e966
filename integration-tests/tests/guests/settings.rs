//! Hosts that are set up differently. These tests change the host, so they run only in the lab.

use std::fs;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Cgroup, Daemon, Host, MIB, note, output, swap_device};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::swap::Swap;

const MEMORY: u64 = 256 * MIB;
const DRAM: u64 = 40 * MIB;
const STEPS: &str = "fill:size=64M wait run:access=skewed,hot=16M,writes=20,seconds=2 verify";

pub fn without_a_cgroup_only_writes_are_tracked_and_nothing_is_swapped(host: &Host) -> Result<()> {
    let swap = Swap::turn_on(&swap_device().context("this is not the lab")?)?;
    output(Command::new("umount").arg("/sys/fs/cgroup"))?;
    let mut vm = host.vm(MEMORY, DRAM).boot_bare(STEPS)?;
    let status = vm.settle()?;
    note!("{}", status.cgroup_reason.context("there is no reason")?);
    ensure!(status.cgroup.is_none() && status.tracking == "writes");
    ensure!(vm.finish_bare()?.status.compressed_page_accesses > 0);
    swap.expect_unused()
}

pub fn huge_shared_pages_break_neither_data_nor_limit(host: &Host) -> Result<()> {
    swap_device().context("this is not the lab")?;
    for setting in ["always", "force"] {
        note!("shmem_enabled={setting}");
        fs::write("/sys/kernel/mm/transparent_hugepage/shmem_enabled", setting)?;
        let mut vm = host.vm(MEMORY, DRAM).boot_bare(STEPS)?;
        ensure!(vm.settle()?.compressed_original_bytes > 64 * MIB - DRAM);
        vm.finish_bare()?;
    }
    Ok(())
}

/// The test does what systemd does for the packaged unit.
pub fn a_delegated_cgroup_holds_the_blocks_through_a_restart(host: &Host) -> Result<()> {
    swap_device().context("this is not the lab")?;
    let (root, path) = (
        Path::new("/sys/fs/cgroup"),
        c"/sys/fs/cgroup/bellows.service",
    );
    let folder = Path::new(path.to_str()?);
    let (root, unit) = (Cgroup::new(root), Cgroup::new(folder));
    root.write("cgroup.subtree_control", "+memory")?;
    fs::create_dir(folder)?;
    let (name, value) = (c"trusted.delegate", c"1");
    // SAFETY: the kernel only reads these strings.
    let set = unsafe { libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), 1, 0) };
    ensure!(set == 0, "the cgroup cannot be marked as delegated");
    unit.write("cgroup.procs", 0)?;
    let daemon = Daemon::start_durable(host, 256 * MIB, "")?;
    root.write("cgroup.procs", 0)?;
    let mut vm = daemon.boot_bare(json!({"name": "vm", "memory": "64M"}), "wait")?;
    let block = vm.status()?.cgroup.context("there is no cgroup")?;
    ensure!(block.parent() == Some(folder), "{block:?}");

    daemon.end(Signal::SIGTERM)?;
    unit.write("cgroup.subtree_control", "-memory")?;
    let mut serve = daemon.serve_command();
    let procs = fs::File::options()
        .write(true)
        .open(folder.join("cgroup.procs"))?;
    // SAFETY: the hook makes one system call.
    unsafe { serve.pre_exec(move || (&procs).write_all(b"0")) };
    daemon.restart_with(serve)?;
    ensure!(Cgroup::new(&block).read("memory.swap.max")? == "0");
    vm.reconnect()?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}
