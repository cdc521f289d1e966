//! Stock Linux on KVM, through its whole life in one run.

use std::fs::File;

use anyhow::{Result, bail, ensure};
use bellows_integration_tests::{
    Cgroup, GRACE, Host, Link, MIB, Skip, Vm, mib, note, scratch, swap_device,
};

use crate::swap::Swap;
use crate::{disk, tap};

// In the lab a page takes about a millisecond to touch, so the sizes are as small as Linux allows.
pub const MEMORY: u64 = 320 * MIB;
pub const DRAM: u64 = 80 * MIB;
/// With what compresses, this much that does not is more than the DRAM, whatever the boot has left behind.
const DISK: u64 = 40 * MIB;
/// In the lab, printing progress records would take much of the CPU.
pub const NO_PROGRESS: &str = "| grep -v progress";
/// In the lab, timer ticks would too. With its TSC overstated, Linux sets each timer several times
/// too far ahead. The rest leaves out what is dear to emulate.
const FOR_THE_LAB: &str =
    "tsc_early_khz=12000000 clocksource=kvm-clock nowatchdog mitigations=off nokaslr noxsave";
/// The heaps, stacks and page tables of the VMM and the pager, and KVM's own tables.
const PROCESSES: u64 = 16 * MIB;
/// The kernel gathers a cgroup's counters in batches.
const BATCHING: u64 = 2 * MIB;

/// What to add to Linux's command line here.
pub fn parameters() -> &'static str {
    swap_device().map_or("", |_| FOR_THE_LAB)
}

pub fn linux_lives_within_its_cgroup(host: &Host) -> Result<()> {
    let swap = swap_device().map(|path| Swap::turn_on(&path)).transpose()?;
    tap::create()?;
    let dir = scratch()?;
    let image = dir.path().join("disk.img");
    File::create(&image)?.set_len(DISK)?;
    let mut vm = host
        .vm(MEMORY, DRAM)
        .flag("--cpus", "2")
        .flag("--disk", &image)
        .flag("--net", tap::NET)
        .flag("--format", "zstd")
        .kernel_parameter(parameters())
        .boot()?;
    note!("booted after {:.0} s", vm.status()?.uptime_seconds);
    ensure!(vm.shell("nproc")? == "2");
    tap::connect(&mut vm)?;
    let booted = vm.status()?;
    let cgroup = booted.cgroup.as_deref().map(Cgroup::new);
    let no_cgroup = format!("no cgroup: {}", booted.cgroup_reason.unwrap_or_default());
    if swap.is_some() {
        ensure!(cgroup.is_some(), no_cgroup);
        ensure!(booted.tracking == "reads_and_writes");
    }

    let size = 2 * DRAM / MIB;
    let file = format!("path=/dev/vda,size={}M,data=random", DISK / MIB);
    vm.start_workload(&format!(
        "--seed 7 fill:size={size}M wait write-file:{file} wait verify {NO_PROGRESS}"
    ))?;
    // A pager that shares one CPU with the guest can look still before it has caught up.
    vm.await_status("the DRAM", |status| status.used_bytes <= DRAM)?;
    let status = vm.settle()?;
    ensure!(status.compressed_original_bytes > DRAM);
    ensure!(status.used_bytes <= DRAM && status.spilled_bytes == 0);
    if let Some(cgroup) = &cgroup {
        confirm_limit(&mut vm, &[cgroup])?;
        if swap.is_some() {
            cgroup.reclaim_all()?;
            confirm_limit(&mut vm, &[cgroup])?;
        }
    }
    tap::ping_guest(10)?;

    // The disk's page cache does not compress. It raises a fault, if the fill has not already.
    vm.advance()?;
    // By now the balloon may have freed enough, and have deflated again.
    let status = vm.await_status("the balloon", |status| status.peak_balloon_bytes > 0)?;
    ensure!(status.compressed_memory_faults > 0);
    if let Some(cgroup) = &cgroup {
        confirm_limit(&mut vm, &[cgroup])?;
    }
    vm.finish_workload()?;
    disk::expect_written(&image, 7, DISK)?;

    // With its page cache gone, the guest must read the device.
    vm.reboot()?;
    vm.send(&format!(
        "bellows-workload --seed 7 verify-file:{file} {NO_PROGRESS}"
    ))?;
    vm.await_intact()?;
    let last = vm.status()?;
    ensure!((&last.cgroup, &last.tracking) == (&booted.cgroup, &booted.tracking));
    ensure!(vm.power_off()?.status.reboots == 1);
    if let Some(swap) = swap {
        swap.expect_unused()?;
    }
    if cgroup.is_none() {
        bail!(Skip(format!("all else passed, but there is {no_cgroup}")));
    }
    Ok(())
}

/// `cgroups` are those of the VMM and the pager, which are two if the VMM is wrapped.
pub fn confirm_limit(vm: &mut Vm<impl Link>, cgroups: &[&Cgroup]) -> Result<()> {
    let status = vm.settle()?;
    let mut members = String::new();
    for cgroup in cgroups {
        members += &(cgroup.read("cgroup.procs")? + "\n");
        ensure!(cgroup.read("memory.swap.max")? == "0");
    }
    for pid in [status.vmm_pid, status.pager_pid] {
        ensure!(
            members.lines().any(|member| member.parse().ok() == pid),
            "process {pid:?} is not among {members:?}"
        );
    }
    // The balloon may move again at any time, so the files are read on both sides of the charge.
    let files = vm.files()?;
    let (before, mut charge) = (files.read()?, cgroups[0].charge()?);
    for cgroup in &cgroups[1..] {
        charge = charge + cgroup.charge()?;
    }
    let after = files.read()?;
    let held = charge.current.saturating_sub(charge.page_cache);
    note!(
        "memory.current {}: shmem {}, page cache {}, processes {}",
        mib(charge.current),
        mib(charge.shmem),
        mib(charge.page_cache),
        mib(held.saturating_sub(charge.shmem))
    );
    let (before, after) = (before.total(), after.total());
    ensure!(
        (before.min(after) - BATCHING..=before.max(after) + BATCHING).contains(&charge.shmem),
        "the VM's files held {before} bytes, then {after}, but its cgroup has {charge:?}"
    );
    ensure!(charge.shmem <= DRAM + GRACE, "{charge:?}");
    ensure!(held <= charge.shmem + PROCESSES, "{charge:?}");
    ensure!(charge.swap == 0, "{charge:?}");
    Ok(())
}
