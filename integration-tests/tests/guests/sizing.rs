//! How much DRAM a VM needs: advice, the automatic mode, and what compression costs.

use std::process::Command;

use anyhow::{Result, ensure};
use bellows_integration_tests::{
    Daemon, Host, MIB, PAGE, RESERVED_PER_VM, Tenant, Vm, mib, note, number, output,
};
use bellows_workload::Event;
use serde_json::{Value, json};

const BLOCK: &str = "/v1/blocks/vm";
/// Roomy enough that no page is unmapped for tracking, and so hidden from `analyze`.
const DRAM: u64 = 240 * MIB;
const DATA: u64 = 192 * MIB;
const HOT: u64 = 24 * MIB;

fn json_of(command: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&output(command.arg("--json"))?)?)
}

/// A guest that fits, and that reads only a part of its data for `seconds`.
fn mostly_idle<'a>(daemon: &'a Daemon, seconds: u32) -> Result<Vm<Tenant<'a>>> {
    let mut vm = daemon.boot_bare(
        json!({"name": "vm", "memory": "256M", "dram": DRAM}),
        &format!(
            "fill:size=192M wait run:access=skewed,hot=24M,outside=1000000000,seconds={seconds} \
             wait verify wait"
        ),
    )?;
    vm.settle()?;
    Ok(vm)
}

pub fn advice_is_the_hot_set_and_the_rest_compressed(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, "")?;
    let mut vm = mostly_idle(&daemon, 10)?;
    let pid = vm.status()?.vmm_pid.unwrap_or_default().to_string();
    let mut analyze = Command::new(host.binary());
    let analysis = json_of(analyze.args(["analyze", "--sample", "16M", "--pid", &pid]))?;
    ensure!(
        number(&analysis, "nonzero_bytes")? >= DATA * 9 / 10,
        "{analysis}"
    );

    vm.send("")?;
    let advice = json_of(daemon.command("advise").args(["vm", "--seconds", "4"]))?;
    let advised = number(&advice, "advised_bytes")?;
    note!("advised {}", mib(advised));
    // This data compresses between three and eight times.
    let expected = HOT + (DATA - HOT) / 8..HOT + (DATA - HOT) / 3 + 8 * MIB;
    ensure!(expected.contains(&advised), "{advice}");
    ensure!(number(&advice, "current_bytes")? == DRAM);
    ensure!(advice["curve"][0]["slowdown_percent"].as_f64() > Some(5.0));
    ensure!(vm.status()?.compressed_original_bytes < DATA / 12);

    let path = "/v1/vms/vm/advice";
    let refusal = daemon.api().request("POST", path, &json!({"seconds": 0}))?;
    ensure!(refusal.status == 422, "{refusal:?}");
    vm.await_event(Event::Waiting)?;
    vm.advance()?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn the_host_takes_cold_dram_and_returns_it(host: &Host) -> Result<()> {
    const TARGET_PERCENT: u64 = 10;
    let core = nix::sched::sched_getcpu()?;
    let config = format!("offload_cpus = \"{core}\"");
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, &config)?;
    let (api, mut vm) = (daemon.api(), mostly_idle(&daemon, 8)?);
    let before = vm.block_reading()?.total();
    vm.send("")?;
    let target = TARGET_PERCENT.to_string();
    output(
        daemon
            .command("set")
            .args(["vm", "--promotion-target", &target]),
    )?;
    daemon.wait_for("a third of the DRAM to be taken from use", || {
        Ok(vm.block_reading()?.total() <= before - DRAM / 3)
    })?;
    vm.await_event(Event::Waiting)?;
    let (block, status) = (api.get(BLOCK)?, vm.status()?);
    let (reclaimed, promoted) = (
        number(&block, "reclaimed_bytes")?,
        status.promoted_pages * PAGE,
    );
    note!("took {} for {} promoted", mib(reclaimed), mib(promoted));
    let allowed = (DRAM * TARGET_PERCENT / 100) as f64 * (status.uptime_seconds + 15.0) / 60.0;
    ensure!(
        reclaimed >= DRAM / 3 && promoted as f64 <= allowed,
        "{block}"
    );
    ensure!(number(&block, "offloaded_batches")? > 0);
    let buyer = json!({"name": "buyer", "dram": "1M"});
    ensure!(api.request("POST", "/v1/blocks", &buyer)?.status == 409);

    let cost = json_of(daemon.command("cost").args(["--seconds", "1"]))?;
    let saved = cost["load"]["saved_gb"].as_f64().unwrap_or_default() * 1e9;
    let by_the_kernel = before.saturating_sub(vm.block_reading()?.total()) as f64;
    ensure!((0.7..1.1).contains(&(saved / by_the_kernel)), "{cost}");

    vm.advance()?;
    daemon.wait_for("the DRAM to be returned", || {
        Ok(number(&api.get("/v1/host")?, "reclaimed_bytes")? == 0)
    })?;
    let status = vm.settle()?;
    ensure!(vm.block_reading()?.ram > DATA * 2 / 3, "{status:?}");
    ensure!(status.compressed_memory_faults == 0 && status.peak_balloon_bytes == 0);
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}
