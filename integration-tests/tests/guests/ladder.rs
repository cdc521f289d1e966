//! Each rung of the ladder, and what stays resident.

use std::collections::HashSet;
use std::fs::File;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, PAGE, Skip, Vm, for_each_page, mib, note, scratch};
use bellows_workload::{Event, Header, Place};

use crate::{DRAM, MEMORY};

pub fn a_guest_that_fits_has_nothing_compressed(host: &Host) -> Result<()> {
    let mut vm = host.vm(MEMORY, DRAM).boot()?;
    vm.start_workload("fill:size=64M verify wait verify")?;
    let settled = vm.settle()?;
    ensure!(settled.resident_bytes > 64 * MIB);
    vm.finish_workload()?;
    for status in [settled, vm.power_off()?.status] {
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
    let mut vm = host.vm(MEMORY, DRAM).boot()?;
    vm.start_workload("fill:size=600M verify wait run:access=uniform,writes=20,seconds=2 verify")?;
    let status = vm.settle()?;
    ensure!(
        (DRAM * 95 / 100..=DRAM).contains(&status.used_bytes),
        "{status:?}"
    );
    ensure!(status.compressed_original_bytes >= 600 * MIB - DRAM);
    vm.finish_workload()?;
    ensure!(vm.power_off()?.status.peak_spilled_bytes == 0);
    Ok(())
}

pub fn the_balloon_reclaims_incompressible_page_cache(host: &Host) -> Result<()> {
    let dir = scratch()?;
    let disk = dir.path().join("disk.img");
    File::create(&disk)?.set_len(2 * DRAM)?;
    let mut vm = host.vm(MEMORY, DRAM).flag("--disk", &disk).boot()?;
    let file = format!("path=/dev/vda,size={}M,data=random", 2 * DRAM / MIB);
    vm.start_workload(&format!("write-file:{file} verify-file:{file} wait"))?;
    vm.await_status("the spill file to empty", |status| {
        status.spilled_bytes == 0
    })?;
    let status = vm.settle()?;
    note!(
        "{} compressed-memory faults; spill peaked at {}",
        status.compressed_memory_faults,
        mib(status.peak_spilled_bytes)
    );
    ensure!(status.compressed_memory_faults > 0);
    ensure!(status.balloon_bytes > DRAM);
    ensure!(status.balloon_bytes <= MEMORY - DRAM);
    ensure!(status.spilled_bytes == 0);

    // The guest drops the device's page cache when the workload closes it.
    vm.finish_workload()?;
    vm.await_status("the balloon to deflate", |status| status.balloon_bytes == 0)?;
    ensure!(vm.settle()?.rung == "within");
    vm.power_off().map(drop)
}

pub fn incompressible_memory_spills_without_a_balloon(host: &Host) -> Result<()> {
    let mut vm = host
        .vm(MEMORY, DRAM)
        .kernel_parameter("bellows.balloon=off")
        .boot()?;
    let size = 2 * DRAM / MIB;
    vm.start_workload(&format!("fill:size={size}M,data=random wait verify"))?;
    let status = vm.settle()?;
    ensure!(status.spilled_bytes >= DRAM - 10 * MIB);
    ensure!(status.compressed_memory_faults >= 2);
    vm.finish_workload()?;
    ensure!(vm.power_off()?.status.peak_balloon_bytes == 0);
    Ok(())
}

pub fn a_hot_set_that_is_only_read_survives_a_scan(host: &Host) -> Result<()> {
    const SIZE: u64 = 500 * MIB;
    const HOT: u64 = 48 * MIB;
    let mut vm = host.vm(MEMORY, DRAM).boot()?;
    if vm.status()?.tracking != "reads_and_writes" {
        vm.power_off()?;
        return Err(
            Skip("reads are not tracked: the host has swap, or this is not root".into()).into(),
        );
    }
    // The fill leaves the hot set compressed, and the first scan brings it back.
    let scan = format!("run:access=scan,hot={}M,passes", HOT / MIB);
    vm.start_workload(&format!("fill:size={}M {scan}=1 wait {scan}=3", SIZE / MIB))?;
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
    vm.await_intact()?;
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
    vm.power_off().map(drop)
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

pub fn redis_keeps_its_digest_after_postgres_displaces_it(host: &Host) -> Result<()> {
    const REDIS: u64 = 64 * MIB;
    let image = bellows_images::database_image()?;
    let dir = scratch()?;
    let disk = dir.path().join("root.img");
    image.copy_disk_to(&disk)?;
    let mut vm = host
        .vm(MEMORY, DRAM)
        .flag("--kernel", &image.kernel)
        .flag("--initrd", &image.initrd)
        .flag("--disk", &disk)
        .kernel_parameter("bellows.root=/dev/vda")
        .boot()?;
    vm.shell(&format!("redis-start && redis-load {}", REDIS / MIB))?;
    let digest = answer(&mut vm, "redis-digest")?;
    // An empty database's digest is all zeros.
    ensure!(
        digest.len() == 40 && digest != "0".repeat(40),
        "{digest:?} is no digest of data"
    );

    vm.shell("postgres-start && postgres-load 250")?;
    let table = answer(&mut vm, "postgres-scan")?;
    let before = vm.status()?;
    ensure!(answer(&mut vm, "redis-digest")? == digest);
    let promoted = (vm.status()?.promoted_pages - before.promoted_pages) * PAGE;
    note!(
        "{} compressed to {}; digest {digest} brought back {} for Redis's {}",
        mib(before.compressed_original_bytes),
        mib(before.compressed_bytes),
        mib(promoted),
        mib(REDIS)
    );
    ensure!(
        promoted >= REDIS * 3 / 4,
        "PostgreSQL did not push Redis into the store"
    );
    ensure!(answer(&mut vm, "postgres-scan")? == table);
    vm.power_off().map(drop)
}

/// Runs a command that prints `COMMAND: ANSWER`.
fn answer(vm: &mut Vm, command: &str) -> Result<String> {
    let (output, prefix) = (vm.shell(command)?, format!("{command}: "));
    let answer = output.lines().find_map(|line| line.strip_prefix(&prefix));
    Ok(answer
        .with_context(|| format!("{command} printed {output:?}"))?
        .to_owned())
}
