//! What only Linux and its programs can show about memory.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, PAGE, Vm, mib, note, scratch};
use serde_json::Value;

use crate::lifecycle;
use crate::sizes::{DRAM, MEMORY};

pub fn the_demo_succeeds(host: &Host) -> Result<()> {
    lifecycle::expect_demo_to_succeed(host, "linux")
}

/// The other tests run on `auto`.
pub fn each_format_keeps_a_guest_intact(host: &Host) -> Result<()> {
    for format in ["lz4", "zstd", "mxt", "compresso"] {
        let builder = host.vm(384 * MIB, 128 * MIB);
        let mut vm = builder.flag("--format", format).boot()?;
        vm.start_workload("fill:size=96M,data=numbers wait verify")?;
        let status = vm.settle()?;
        ensure!(status.compressed_original_bytes > 32 * MIB, "{status:?}");
        vm.finish_workload()?;
        vm.power_off()?;
    }
    Ok(())
}

pub fn a_compressed_guest_reboots(host: &Host) -> Result<()> {
    let mut vm = host.vm(MEMORY, DRAM).boot()?;
    // A file in the guest's tmpfs keeps its memory after the workload has gone.
    vm.send("bellows-workload write-file:path=/tmp/held,size=400M")?;
    vm.await_intact()?;
    ensure!(vm.settle()?.compressed_original_bytes > 400 * MIB - DRAM);
    expect_the_agent_to_report(&mut vm)?;
    vm.reboot()?;
    vm.shell("test ! -e /tmp/held")?;
    vm.start_workload("--seed 2 fill:size=400M wait verify")?;
    vm.settle()?;
    vm.finish_workload()?;
    tenant_status(&mut vm)?;
    ensure!(vm.power_off()?.status.reboots == 1);
    Ok(())
}

/// What `bellows-guest status` says, once its figures are current.
fn tenant_status(vm: &mut Vm) -> Result<Value> {
    let output = vm.shell(
        "for _ in $(seq 30); do bellows-guest status --json >/tmp/status && break; sleep 1; done; \
         cat /tmp/status",
    )?;
    let json = output.lines().last().unwrap_or_default();
    let status: Value = serde_json::from_str(json).with_context(|| output.clone())?;
    ensure!(status["state"] == "current", "{status}");
    Ok(status)
}

fn expect_the_agent_to_report(vm: &mut Vm) -> Result<()> {
    // The host sends figures only in answer to a report.
    let tenant = tenant_status(vm)?;
    ensure!(
        tenant["memory_bytes"] == MEMORY && tenant["dram_bytes"] == DRAM,
        "{tenant}"
    );
    for (key, least) in [
        ("compression_ratio", 2.0),
        ("faults", 1.0),
        ("stalled_ns", 1.0),
    ] {
        ensure!(tenant[key].as_f64() >= Some(least), "{key} in {tenant}");
    }
    note!("{}", vm.shell("bellows-guest status")?);
    ensure!(
        vm.shell("cat /proc/$(pidof bellows-guest)/oom_score_adj")?
            .ends_with("-1000")
    );

    vm.shell("kill $(pidof bellows-guest); while pidof bellows-guest; do sleep 1; done")?;
    ensure!(
        vm.shell("! bellows-guest status")?
            .contains("the agent is not running")
    );
    Ok(())
}

pub fn the_balloon_reclaims_incompressible_page_cache(host: &Host) -> Result<()> {
    let dir = scratch()?;
    let disk = dir.path().join("disk.img");
    File::create(&disk)?.set_len(2 * DRAM)?;
    let builder = host.vm(MEMORY, DRAM).flag("--disk", &disk);
    let mut vm = builder.kernel_parameter("bellows.agent=off").boot()?;
    let file = format!("path=/dev/vda,size={}M,data=random", 2 * DRAM / MIB);
    // The burst wants more than the balloon has left the guest.
    let burst = "fill:size=448M verify free";
    vm.start_workload(&format!(
        "write-file:{file} verify-file:{file} wait {burst}"
    ))?;
    // It must not settle first: a guest that is idle and has room gets its whole balloon back.
    let status = vm.await_status("the spill file to empty", |status| {
        status.spilled_bytes == 0
    })?;
    note!(
        "{} compressed-memory faults; spill peaked at {}",
        status.compressed_memory_faults,
        mib(status.peak_spilled_bytes)
    );
    ensure!(status.compressed_memory_faults > 0);
    ensure!(status.balloon_bytes > DRAM);
    ensure!(status.balloon_bytes <= MEMORY - DRAM);
    ensure!(status.balloon_bytes + 448 * MIB > MEMORY);

    // The guest drops the device's page cache when the workload closes it.
    vm.finish_workload()?;
    vm.await_status("the balloon to deflate", |status| status.balloon_bytes == 0)?;
    ensure!(vm.settle()?.rung == "within");
    vm.power_off().map(drop)
}

pub fn the_agent_drops_incompressible_page_cache(host: &Host) -> Result<()> {
    const FILE: u64 = 3 * DRAM;
    let dir = scratch()?;
    let disk = dir.path().join("disk.img");
    let mut noise = vec![0; usize::try_from(FILE)?];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    std::fs::write(&disk, noise)?;
    let builder = host.vm(MEMORY, DRAM).flag("--disk", &disk);
    // With no balloon driver there is no free page reporting either, so the agent works alone.
    let mut vm = builder.kernel_parameter("bellows.balloon=off").boot()?;
    // Linux drops a disk's cache when the last program closes it.
    vm.shell("exec 3</dev/vda; dd if=/dev/vda of=/dev/null bs=1M")?;
    let cached = vm.shell("awk '/^Buffers:/ { print $2 }' /proc/meminfo")?;
    let cached = cached.parse::<u64>()? * 1024;
    let spilled = vm.settle()?.peak_spilled_bytes;
    note!("{} cached, {} spilled", mib(cached), mib(spilled));
    ensure!((DRAM / 8..DRAM * 3 / 2).contains(&cached));
    ensure!(spilled < (FILE - DRAM) / 2);
    vm.power_off().map(drop)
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
    tenant_status(&mut vm)?;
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
