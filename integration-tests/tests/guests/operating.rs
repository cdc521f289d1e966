//! What an operator is told about VMs: their bill, why they are slow, and what they hold.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, Guest, Host, MIB, note, number, output};
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::vmm::{Stock, wrap};

fn figure(answer: &Value, field: &str) -> Result<f64> {
    let figure = answer[field].as_f64();
    figure.with_context(|| format!("{answer} has no {field}"))
}

pub fn usage_covers_sharers_a_killed_daemon_and_a_reused_name(host: &Host) -> Result<()> {
    const ABSENCE: Duration = Duration::from_secs(2);
    let (daemon, started) = (Daemon::start_durable(host, 512 * MIB, "")?, Instant::now());
    let api = daemon.api();
    let create = |mut request: Value| {
        request["memory"] = json!("128M");
        daemon.boot_bare(request, "fill:size=16M wait").map(drop)
    };
    let rows = || -> Result<Vec<Value>> {
        let mut usage = api.get("/v1/usage?from=yesterday")?;
        Ok(serde_json::from_value(usage["rows"].take())?)
    };
    let pool = json!({"name": "pool", "dram": "128M", "labels": {"tenant": "x", "app": "none"}});
    api.post("/v1/blocks", &pool)?;
    create(json!({"name": "a", "block": "pool", "labels": {"app": "a"}}))?;
    create(json!({"name": "b", "block": "pool"}))?;
    create(json!({"name": "own", "dram": "64M", "labels": {"tenant": "y"}}))?;
    daemon.end(Signal::SIGKILL)?;
    thread::sleep(ABSENCE);
    daemon.restart()?;
    thread::sleep(ABSENCE / 2);
    ensure!(rows()?.len() == 4);
    api.delete("/v1/vms/own")?;
    create(json!({"name": "own", "dram": "48M", "labels": {"tenant": "y"}}))?;

    let (rows, elapsed) = (rows()?, started.elapsed());
    note!("{}", output(&mut daemon.command("usage"))?);
    let expected = [
        ("a", json!({"tenant": "x", "app": "a"}), 128.0, 0.0),
        ("b", pool["labels"].clone(), 128.0, 0.0),
        ("own", json!({"tenant": "y"}), 128.0, 64.0),
        ("own", json!({"tenant": "y"}), 128.0, 48.0),
        ("pool", pool["labels"].clone(), 0.0, 128.0),
    ];
    ensure!(rows.len() == expected.len(), "{rows:?}");
    for (row, (name, labels, memory, bought)) in rows.iter().zip(expected) {
        ensure!(row["name"] == name && row["labels"] == labels, "{row}");
        let (hours, unmeasured) = (figure(row, "hours")?, figure(row, "unmeasured_hours")?);
        let mean_mib = |field| anyhow::Ok(figure(row, field)? * 1024.0 / hours);
        ensure!(
            (mean_mib("memory_gib_hours")? - memory).abs() < 1e-6,
            "{row}"
        );
        ensure!(
            (mean_mib("dram_bought_gib_hours")? - bought).abs() < 1e-6,
            "{row}"
        );
        let used = mean_mib("dram_used_gib_hours")?;
        ensure!((used > 0.0) == (memory > 0.0) && used < 48.0, "{row}");
        ensure!(hours * 3600.0 <= elapsed.as_secs_f64(), "{row}");
        match bought {
            48.0 => ensure!(unmeasured == 0.0, "{row}"),
            _ => ensure!(unmeasured * 3600.0 >= ABSENCE.as_secs_f64(), "{row}"),
        }
    }
    daemon.finish()
}

pub fn why_names_the_cause_and_an_ended_vm_holds_nothing(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let why = |name: &str| -> Result<Value> {
        let text = output(daemon.command("why").args([name, "--seconds=1", "--json"]))?;
        note!("{text}");
        Ok(text.parse()?)
    };
    for (name, data, cause, absent) in [
        ("text", "", "compressed_percent", "spill_percent"),
        ("noise", ",data=random", "spill_percent", "blocked_percent"),
    ] {
        let mut vm = daemon.boot_bare(
            json!({"name": name, "memory": "256M", "dram": "64M"}),
            &format!("fill:size=96M{data} wait run:access=uniform,seconds=5 wait"),
        )?;
        vm.settle()?;
        let idle = why(name)?;
        ensure!(idle["verdict"] == "not_slow" || idle["verdict"] == "unknown");
        vm.send("")?;
        let busy = why(name)?;
        ensure!(figure(&busy, cause)? > 0.0 && figure(&busy, absent)? == 0.0);
        ensure!(busy["advice"].to_string().contains("DRAM"));
        note!(
            "{}",
            output(daemon.command("why").args([name, "--seconds=1"]))?
        );
        vm.await_event(Event::Waiting)?;
        vm.finish_workload()?;
        let path = format!("/v1/vms/{name}");
        daemon.wait_for("the power-off", || {
            Ok(daemon.api().get(&path)?["state"] == "stopped")
        })?;

        let ended = daemon.api().get(&path)?;
        let fields = ended.as_object().into_iter().flatten();
        let held =
            fields.filter(|(key, value)| key.ends_with("_bytes") && value.as_u64() > Some(0));
        let lasting = ["memory_", "dram_", "reserved_", "spill_quota_", "peak_"];
        for (key, _) in held {
            ensure!(
                lasting.iter().any(|it| key.starts_with(it)),
                "{key}: {ended}"
            );
        }
        ensure!(number(&ended, "peak_used_bytes")? > 32 * MIB && ended["rung"] == "within");
        let refusal = daemon.command("why").arg(name).output()?;
        ensure!(String::from_utf8(refusal.stderr)?.contains("powered off"));
    }
    let used = |path| number(&daemon.api().get(path)?, "used_bytes");
    daemon.wait_for("the blocks to use nothing", || {
        Ok(used("/v1/host")? + used("/v1/blocks/text")? == 0)
    })?;
    let list = output(&mut daemon.command("ls"))?;
    ensure!(
        list.matches("64 MiB   0 B      -      0 B      0 B")
            .count()
            == 2,
        "{list}"
    );
    daemon.finish()
}

pub fn why_says_what_blocks_a_vm(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let request = json!({"name": "vm", "memory": "128M", "dram": "40M", "spill_quota": "1M"});
    let mut vm = daemon.boot_bare(request, "wait fill:size=64M,data=random wait")?;
    vm.send("")?;
    let status = vm.await_status("it to be blocked", |status| status.blocked)?;
    let text = output(daemon.command("why").args(["vm", "--seconds=1"]))?;
    note!("{text}");
    let reason = status.reason.unwrap_or_default();
    ensure!(text.contains(&format!("vm stands still for memory ({reason})")));
    ensure!(text.contains("%  blocked"));
    ensure!(figure(&daemon.api().get("/v1/vms/vm")?, "room_wait_seconds")? > 0.0);
    drop(vm);
    daemon.finish()
}

pub fn saving_a_vm_leaves_its_ratio_as_it_was(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let stock = Stock::new(host, "fill:size=96M wait verify wait")?;
    let (mut child, terminal) = stock.spawn(wrap(daemon.command("wrap"), "vm"))?;
    let mut vm = daemon.follow("vm", terminal, Guest::Bare)?;
    vm.await_event(Event::Waiting)?;
    vm.settle()?;
    stock.qmp("migrate", json!({"uri": "exec:cat >/dev/null"}))?;
    daemon.wait_for("the migration", || {
        Ok(stock.qmp("query-migrate", json!({}))?["status"] == "completed")
    })?;
    // The status is a sample, which may be from the middle of the migration.
    vm.settle()?;
    let status = daemon.api().get("/v1/vms/vm")?;
    note!("{}", output(&mut daemon.command("ls"))?);
    ensure!(number(&status, "zero_bytes")? > 64 * MIB, "{status}");
    let compressed = number(&status, "compressed_original_bytes")?;
    ensure!((32 * MIB..100 * MIB).contains(&compressed), "{status}");
    child.kill()?;
    ensure!(child.wait()?.signal() == Some(Signal::SIGKILL as i32));
    daemon.wait_for("it to leave", || {
        Ok(daemon.api().get("/v1/vms")? == json!([]))
    })?;
    drop(vm);
    daemon.finish()
}
