//! Each rung of the ladder, and what stays resident.

use std::collections::HashSet;
use std::fs::File;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Host, MIB, PAGE, Skip, for_each_page, mib, note};
use bellows_workload::{Event, Header, Place};

use crate::sizes::{DRAM, MEMORY, SMALL_DRAM};

pub fn a_guest_that_fits_has_nothing_compressed(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, DRAM)
        .boot_bare("fill:size=64M verify wait verify")?;
    let settled = vm.settle()?;
    ensure!(settled.resident_bytes > 64 * MIB);
    for status in [settled, vm.finish_bare()?.status] {
        ensure!(status.compressed_original_bytes == 0);
        ensure!(status.compressed_bytes == 0);
        ensure!(status.compressed_page_accesses == 0);
        ensure!(status.compressed_memory_faults == 0);
        ensure!(status.peak_balloon_bytes == 0);
        ensure!(status.peak_spilled_bytes == 0);
    }
    Ok(())
}

pub fn compressible_data_is_compressed_no_more_than_needed(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, DRAM)
        .boot_bare("fill:size=600M wait run:access=uniform,writes=20,seconds=1 verify")?;
    let status = vm.settle()?;
    ensure!(
        (DRAM * 95 / 100..=DRAM).contains(&status.used_bytes),
        "{status:?}"
    );
    ensure!(status.compressed_original_bytes >= 600 * MIB - DRAM);
    ensure!(vm.finish_bare()?.status.peak_spilled_bytes == 0);
    Ok(())
}

pub fn the_balloon_answers_a_fault_and_deflates_after_it(host: &Host) -> Result<()> {
    let size = (DRAM + DRAM / 4) / MIB;
    let mut vm = host.vm(MEMORY, DRAM).boot_bare(&format!(
        "fill:size={size}M,data=random wait verify free wait fill:size=400M verify"
    ))?;
    let status = vm.await_status("the balloon", |status| status.peak_balloon_bytes > 0)?;
    ensure!(status.compressed_memory_faults > 0);
    ensure!(vm.settle()?.balloon_bytes <= MEMORY - DRAM);

    vm.advance()?;
    vm.await_status("the balloon to deflate", |status| status.balloon_bytes == 0)?;
    let status = vm.settle()?;
    ensure!(status.rung == "within");
    // The guest has reported its free pages.
    ensure!(status.used_bytes + status.spilled_bytes < DRAM / 4);
    // The rest of the grace is for the pager's own heap, which the status leaves out.
    ensure!(vm.finish_bare()?.status.peak_used_bytes <= DRAM + 8 * MIB);
    Ok(())
}

pub fn incompressible_memory_spills_without_a_balloon(host: &Host) -> Result<()> {
    let size = 2 * SMALL_DRAM / MIB;
    let mut vm = host
        .vm(MEMORY, SMALL_DRAM)
        .kernel_parameter("bellows.balloon=off")
        .boot_bare(&format!("fill:size={size}M,data=random wait verify"))?;
    vm.await_status("the balloon's excuse", |status| {
        let reason = status.balloon_reason.as_deref().unwrap_or_default();
        reason.contains("no balloon driver")
    })?;
    let status = vm.settle()?;
    ensure!(status.spilled_bytes >= SMALL_DRAM - 10 * MIB);
    ensure!(status.compressed_memory_faults >= 2);
    ensure!(vm.finish_bare()?.status.peak_balloon_bytes == 0);
    Ok(())
}

pub fn a_hot_set_that_is_only_read_survives_a_scan(host: &Host) -> Result<()> {
    const SIZE: u64 = 500 * MIB;
    const HOT: u64 = 48 * MIB;
    // The fill leaves the hot set compressed, and the first scan brings it back.
    let scan = format!("run:access=scan,hot={}M,passes", HOT / MIB);
    let steps = format!("fill:size={}M {scan}=1 wait {scan}=3 wait", SIZE / MIB);
    let mut vm = host.vm(MEMORY, DRAM).boot_bare(&steps)?;
    if vm.status()?.tracking != "reads_and_writes" {
        vm.interrupt()?;
        vm.finish(130)?;
        return Err(
            Skip("reads are not tracked: the host has swap, or this is not root".into()).into(),
        );
    }
    let ram = vm.files()?.ram;
    let before = vm.status()?.promoted_pages;
    vm.send("")?;
    vm.await_event(Event::Done)?;

    // A hot page that is evicted comes back within one loop, so a single look would prove little.
    let mut samples = Vec::new();
    loop {
        let ended = vm.next_record()?.event == Event::Done;
        let resident = resident_pages(&ram)?;
        let hot = resident.iter().filter(|&&page| page < HOT / PAGE).count();
        let cold = (resident.len() - hot) as u64 * PAGE;
        ensure!(cold < (SIZE - HOT) / 2, "the scanned pages stayed resident");
        samples.push(hot as f64 / (HOT / PAGE) as f64);
        if ended {
            break;
        }
    }
    vm.await_event(Event::Waiting)?;
    let promoted = (vm.settle()?.promoted_pages - before) * PAGE;
    let mean = samples.iter().sum::<f64>() / samples.len() as f64;
    note!(
        "hot set resident: mean {:.1}%, least {:.1}% in {} looks; {} promoted to scan {}",
        mean * 100.0,
        samples.iter().copied().fold(1.0, f64::min) * 100.0,
        samples.len(),
        mib(promoted),
        mib(3 * (SIZE - HOT))
    );
    ensure!(
        promoted > 2 * DRAM,
        "the scan did not stream through the DRAM"
    );
    ensure!(
        mean >= 0.95,
        "only {:.1}% of the hot set was resident",
        mean * 100.0
    );
    vm.finish_bare().map(drop)
}

/// The numbers of the workload's pages that are uncompressed.
fn resident_pages(ram: &File) -> Result<HashSet<u64>> {
    let mut pages = HashSet::new();
    for_each_page::<{ Header::BYTES }>(ram, |_, bytes| {
        let header = Header::parse(bytes).filter(|header| header.place == Place::Memory);
        pages.extend(header.map(|header| header.page));
        Ok(())
    })?;
    Ok(pages)
}

pub fn memory_above_4_gib_is_paged(host: &Host) -> Result<()> {
    const GIB: u64 = 1024 * MIB;
    // The guest fills its RAM from the bottom, and leaves the last pages resident.
    let mut vm = host
        .vm(5 * GIB, 3 * GIB / 2)
        .boot_bare("fill:size=4200M wait verify")?;
    ensure!(vm.settle()?.compressed_original_bytes > 2 * GIB);
    let mut high_pages = 0;
    for_each_page::<{ Header::BYTES }>(&vm.files()?.ram, |offset, bytes| {
        high_pages += u64::from(offset >= 4 * GIB && Header::parse(bytes).is_some());
        Ok(())
    })?;
    ensure!(high_pages > 0, "no data is beyond 4 GiB of the RAM file");
    vm.finish_bare().map(drop)
}
