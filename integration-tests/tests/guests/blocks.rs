//! Blocks that are not one VM's own.

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, Host, MIB, RESERVED_PER_VM, mib, note};
use serde_json::json;

pub fn vms_in_one_block_share_its_limit(host: &Host) -> Result<()> {
    const DRAM: u64 = 160 * MIB;
    let daemon = Daemon::start(host, DRAM + 2 * RESERVED_PER_VM, "")?;
    let api = daemon.api();
    api.post("/v1/blocks", &json!({"name": "team", "dram": DRAM}))?;
    let boot = |name, seed| {
        daemon.boot_bare(
            json!({"name": name, "memory": "256M", "block": "team"}),
            &format!("--seed {seed} fill:size=128M wait verify wait"),
        )
    };
    let mut idle = boot("idle", 1)?;
    ensure!(idle.settle()?.compressed_original_bytes == 0);

    // Either fits alone. Together they do not, and the older pages go, whoever owns them.
    let mut busy = boot("busy", 2)?;
    busy.advance()?;
    idle.await_status("the idle VM to make room", |status| {
        status.resident_bytes < 64 * MIB
    })?;
    daemon.wait_for("the block to be within its DRAM", || {
        Ok(busy.block_reading()?.total() <= DRAM)
    })?;
    let (status, held) = (busy.status()?, busy.block_reading()?.total());
    note!(
        "{} together; the busy VM has {} resident",
        mib(held),
        mib(status.resident_bytes)
    );
    ensure!(held >= DRAM * 90 / 100 && status.resident_bytes > DRAM / 2);
    ensure!(status.pager_pid == idle.status()?.pager_pid);
    ensure!(api.get("/v1/blocks/team")?["vms"] == json!(["busy", "idle"]));

    // The block outlives a VM, whose DRAM goes to the other.
    drop(busy);
    api.delete("/v1/vms/busy")?;
    idle.advance()?;
    ensure!(idle.settle()?.resident_bytes >= 128 * MIB);
    idle.expect_peak_within(DRAM)?;
    idle.finish_workload()?;
    drop(idle);
    daemon.finish()
}

pub fn the_implicit_block_shrinks_when_dram_is_sold(host: &Host) -> Result<()> {
    const UNSOLD: u64 = 192 * MIB;
    const LEFT: u64 = 80 * MIB;
    const SOLD: u64 = UNSOLD - LEFT - RESERVED_PER_VM;
    let daemon = Daemon::start(host, UNSOLD + RESERVED_PER_VM, "")?;
    let api = daemon.api();
    let mut lodger = daemon.boot_bare(
        json!({"name": "lodger", "memory": "256M"}),
        "fill:size=160M wait verify wait",
    )?;
    ensure!(lodger.block_reading()?.ram >= 160 * MIB);

    // The buyer takes its DRAM at once, so the lodger must be gone from it by then.
    let mut buyer = daemon.boot_bare(
        json!({"name": "buyer", "memory": "256M", "dram": SOLD}),
        "fill:size=128M wait verify wait",
    )?;
    ensure!(api.get("/v1/blocks/implicit")?["dram_bytes"] == LEFT);
    ensure!(lodger.block_reading()?.total() <= LEFT);
    buyer.advance()?;
    buyer.expect_peak_within(SOLD)?;

    drop(buyer);
    api.delete("/v1/vms/buyer")?;
    lodger.await_status("the DRAM to return", |status| status.dram_bytes == UNSOLD)?;
    lodger.advance()?;
    ensure!(lodger.block_reading()?.ram >= 160 * MIB);
    lodger.expect_peak_within(UNSOLD)?;
    lodger.finish_workload()?;
    drop(lodger);
    daemon.finish()
}
