//! Hosts that are set up differently. These tests change the host, so they run only in the lab.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, note, output, swap_device};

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
