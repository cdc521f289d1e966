//! A daemon's books, through sales, refusals and deletions.

use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use bellows_integration_tests::{Client, Daemon, Host, MIB, RESERVED_PER_VM, number, scratch};
use bellows_workload::Event;
use serde_json::{Value, json};

/// What only a request can change.
pub fn books(api: &Client) -> Result<Value> {
    let pick = |answer: &Value, fields: &[&str]| -> Value {
        fields.iter().map(|&field| answer[field].clone()).collect()
    };
    let list = |path| -> Result<Value> {
        let entries: Vec<Value> = serde_json::from_value(api.get(path)?)?;
        Ok(entries
            .iter()
            .map(|entry| pick(entry, &["name", "dram_bytes", "vms"]))
            .collect())
    };
    let sums = [
        "sold_bytes",
        "reserved_bytes",
        "returning_bytes",
        "available_bytes",
    ];
    let host = pick(&api.get("/v1/host")?, &sums);
    Ok(json!([host, list("/v1/blocks")?, list("/v1/vms")?]))
}

pub fn a_vm_pauses_resumes_and_leaves_nothing(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 128 * MIB, "")?;
    let api = daemon.api();
    let empty = books(api)?;
    let mut vm = daemon.boot_bare(
        json!({"name": "vm", "memory": "256M", "dram": "48M"}),
        "fill:size=96M,data=mixed wait verify wait",
    )?;
    ensure!(api.post("/v1/vms/vm/pause", &Value::Null)?["state"] == "paused");
    vm.send("")?;
    let log = api.text("/v1/vms/vm/log")?;
    thread::sleep(Duration::from_millis(700));
    ensure!(log.contains("step=fill"), "the log is {log:?}");
    ensure!(api.text("/v1/vms/vm/log")? == log, "a paused guest ran");

    ensure!(api.post("/v1/vms/vm/resume", &Value::Null)?["state"] == "running");
    vm.await_event(Event::Waiting)?;
    ensure!(vm.status()?.spilled_bytes > 0 && !daemon.traces()?.is_empty());
    vm.expect_peak_within(48 * MIB)?;

    drop(vm);
    api.delete("/v1/vms/vm")?;
    ensure!(api.request("GET", "/v1/vms/vm", &Value::Null)?.status == 404);
    ensure!(books(api)? == empty);
    daemon.wait_for("the VM's traces to go", || Ok(daemon.traces()?.is_empty()))?;
    daemon.finish()
}

pub fn a_refused_vm_changes_nothing(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 2 * (64 * MIB + RESERVED_PER_VM), "")?;
    let api = daemon.api();
    let request = |name| json!({"name": name, "memory": "128M", "dram": "64M"});
    let mut first = daemon.boot_bare(request("first"), "fill:size=16M wait verify")?;
    let before = (books(api)?, daemon.traces()?);

    let dir = scratch()?;
    let (missing, text) = (dir.path().join("missing"), dir.path().join("text"));
    fs::write(&text, "This is no kernel.\n")?;
    for (field, value, status) in [
        ("dram", json!(64 * MIB + 4096), 409),
        ("name", json!("first"), 409),
        ("name", json!("../second"), 422),
        ("colour", json!("red"), 422),
        ("kernel", json!(missing), 422),
        // This one is refused only after it has been admitted.
        ("kernel", json!(text), 422),
    ] {
        let mut body = daemon.bare_request(request("second"), "wait")?;
        body[field] = value;
        let response = api.request("POST", "/v1/vms", &body)?;
        ensure!(response.status == status, "{body} got {response:?}");
        ensure!(books(api)? == before.0, "{body} changed the books");
    }
    daemon.wait_for("the refused VM's traces to go", || {
        Ok(daemon.traces()? == before.1)
    })?;

    // All that was for sale still is.
    drop(daemon.boot_bare(request("second"), "wait")?);
    ensure!(api.get("/v1/host")?["available_bytes"] == 0);
    first.finish_workload()?;
    drop(first);
    daemon.finish()
}

pub fn racing_buyers_get_exactly_16384_blocks(host: &Host) -> Result<()> {
    const BLOCKS: u64 = 16_384;
    const EACH: u64 = 64 << 10;
    const BUYERS: u64 = 4;
    let daemon = Daemon::start(host, BLOCKS * EACH, "")?;
    let api = daemon.api();
    let empty = books(api)?;
    let buy_all = |buyer: u64| -> Result<Vec<String>> {
        let mut names = Vec::new();
        loop {
            let name = format!("b{buyer}-{}", names.len());
            let block = json!({"name": name, "dram": EACH});
            let response = api.request("POST", "/v1/blocks", &block)?;
            if response.status == 409 {
                return Ok(names);
            }
            ensure!(response.status == 201, "{response:?}");
            ensure!(
                names.len() < usize::try_from(BLOCKS)?,
                "the host is oversold"
            );
            names.push(name);
        }
    };
    let bought = in_parallel(0..BUYERS, buy_all)?;
    let mut names = bought.concat();
    ensure!(names.len() as u64 == BLOCKS, "{} were sold", names.len());
    let status = api.get("/v1/host")?;
    ensure!(number(&status, "blocks")? == BLOCKS);
    ensure!(status["sold_bytes"] == BLOCKS * EACH && status["available_bytes"] == 0);

    // What one block gives up, another can have, and no more.
    let [giver, taker] = [0, 1].map(|index| format!("/v1/blocks/{}", names[index]));
    api.patch(&giver, &json!({"dram": EACH / 2}))?;
    ensure!(
        api.request("PATCH", &taker, &json!({"dram": 2 * EACH}))?
            .status
            == 409
    );
    api.patch(&taker, &json!({"dram": EACH + EACH / 2}))?;

    names.push("implicit".to_owned());
    names.sort_unstable();
    let listed: Vec<Value> = serde_json::from_value(api.get("/v1/blocks")?)?;
    ensure!(listed.iter().map(|block| &block["name"]).eq(&names));

    in_parallel(bought.iter(), |names| {
        names
            .iter()
            .try_for_each(|name| api.delete(&format!("/v1/blocks/{name}")))
    })?;
    ensure!(books(api)? == empty);
    daemon.finish()
}

fn in_parallel<T: Send, R: Send>(
    items: impl Iterator<Item = T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.map(|item| scope.spawn(|| work(item))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().expect("it does not panic"))
            .collect()
    })
}

pub fn a_large_guest_is_charged_its_tables_and_no_guest_the_whole_daemon(
    host: &Host,
) -> Result<()> {
    const TABLES_PER_GIB: u64 = 27 * MIB / 4;
    let reserved = RESERVED_PER_VM + 7 * TABLES_PER_GIB;
    let daemon = Daemon::start(host, 128 * MIB + reserved + 64 * MIB + RESERVED_PER_VM, "")?;
    let api = daemon.api();
    let empty = books(api)?;
    let mut large = daemon.boot_bare(
        json!({"name": "large", "memory": "8G", "dram": "128M"}),
        "wait",
    )?;
    let alone = large.await_status("its overhead", |status| status.overhead_bytes > 0)?;
    ensure!((alone.kernel_table_bytes, alone.reserved_bytes) == (8 * TABLES_PER_GIB, reserved));
    ensure!(api.get("/v1/host")?["reserved_bytes"] == reserved);

    let request = |memory| json!({"name": "small", "memory": memory, "dram": "64M"});
    let refusal = api.request(
        "POST",
        "/v1/vms",
        &daemon.bare_request(request("2G"), "wait")?,
    )?;
    ensure!(refusal.status == 409, "{refusal:?}");
    drop(daemon.boot_bare(request("1G"), "wait")?);
    large.await_status("half of the daemon", |status| {
        status.overhead_bytes < alone.overhead_bytes * 3 / 4
    })?;
    drop(large);
    api.delete("/v1/vms/large")
        .and(api.delete("/v1/vms/small"))?;
    ensure!(books(api)? == empty);
    daemon.finish()
}
