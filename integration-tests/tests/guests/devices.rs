//! Disks, vCPUs and the network, each while the guest is being paged.

use std::fs::File;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Host, MIB, for_each_page, note, scratch};
use bellows_workload::Header;

use crate::sizes::{DRAM, MEMORY};
use crate::{disk, tap};

pub fn a_disk_path_may_have_a_comma_and_a_space(host: &Host) -> Result<()> {
    const SIZE: u64 = 192 * MIB;
    let dir = scratch()?;
    let disk = dir.path().join("my disk,readonly=on, too.img");
    File::create(&disk)?.set_len(SIZE)?;
    let mut vm = host.vm(MEMORY, DRAM / 2).flag("--disk", &disk).boot()?;
    let file = format!("path=/dev/vda,size={}M", SIZE / MIB);
    // The second workload finds no page cache, so the device writes into paged memory.
    for step in ["write-file", "verify-file"] {
        vm.send(&format!("bellows-workload --seed 7 {step}:{file}"))?;
        vm.await_intact()?;
    }
    ensure!(vm.power_off()?.status.compressed_page_accesses > 0);
    disk::expect_written(&disk, 7, SIZE)
}

pub fn two_vcpus_use_memory_above_4_gib(host: &Host) -> Result<()> {
    const GIB: u64 = 1024 * MIB;
    let mut vm = host.vm(5 * GIB, DRAM).flag("--cpus", "2").boot()?;
    ensure!(vm.shell("nproc")? == "2");
    let total: u64 = vm
        .shell("awk '/MemTotal/ { print $2 }' /proc/meminfo")?
        .parse()?;
    ensure!(total * 1024 > 4 * GIB + GIB / 2);
    vm.start_workload(
        "--threads 2 fill:size=500M run:access=uniform,writes=50,seconds=2 wait verify",
    )?;
    ensure!(vm.settle()?.compressed_original_bytes > 500 * MIB - DRAM);
    let mut high_pages = 0;
    for_each_page::<{ Header::BYTES }>(&vm.files()?.ram, |offset, _| {
        high_pages += u64::from(offset >= 4 * GIB);
        Ok(())
    })?;
    note!("{high_pages} pages are resident beyond 4 GiB of the RAM file");
    ensure!(high_pages > 0);
    vm.finish_workload()?;
    vm.power_off().map(drop)
}

pub fn a_tap_carries_pings_while_the_guest_is_paged(host: &Host) -> Result<()> {
    tap::create()?;
    let mut vm = host.vm(MEMORY, DRAM / 2).flag("--net", tap::NET).boot()?;
    tap::connect(&mut vm)?;

    // The fill pushes the card's idle receive buffers into the store.
    vm.start_workload("fill:size=200M wait run:seconds=2")?;
    ensure!(vm.settle()?.compressed_original_bytes > 0);
    vm.send("")?;
    tap::ping_guest(40)?;
    vm.await_intact()?;
    vm.power_off().map(drop)
}
