//! A daemon that is killed, restarted or upgraded under its VMs.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, GRACE, Host, MIB, Reading, note, number, output, scratch};
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::selling::books;

const DRAM: u64 = 64 * MIB;
const REWRITE: &str = "run:access=uniform,writes=50,seconds=2";

fn pick(daemon: &Daemon, vm: &str, fields: &[&str]) -> Result<Value> {
    let status = daemon.api().get(&format!("/v1/vms/{vm}"))?;
    Ok(fields.iter().map(|&field| status[field].clone()).collect())
}

pub fn vms_run_on_without_the_daemon_and_are_adopted(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 512 * MIB, "")?;
    let api = daemon.api();
    let request = |name| json!({"name": name, "memory": "256M", "dram": DRAM});
    let mut ended = daemon.boot_bare(request("ended"), "wait")?;
    ended.finish_workload()?;
    ended.await_end()?;
    let mut paused = daemon.boot_bare(json!({"name": "paused", "memory": "64M"}), "wait")?;
    api.post("/v1/vms/paused/pause", &Value::Null)?;
    // It has pages that are resident, compressed, spilled and ballooned.
    let steps = format!(
        "fill:size=112M,data=mixed wait {REWRITE} fill:size=16M,data=random wait \
         {REWRITE} wait verify wait reboot"
    );
    let mut vm = daemon.boot_bare(request("vm"), &steps)?;
    vm.await_status("the balloon", |status| status.balloon_bytes > 32 * MIB)?;
    api.patch("/v1/blocks/vm", &json!({"pages_per_visit": 7}))?;
    let survey = || -> Result<Value> {
        let fields = ["state", "reason", "vmm", "block", "memory_bytes"];
        let vms = ["ended", "paused", "vm"].map(|vm| pick(&daemon, vm, &fields));
        let visit = &api.get("/v1/blocks/vm")?["pages_per_visit"];
        Ok(json!([
            books(api)?,
            visit,
            vms.into_iter().collect::<Result<Value>>()?
        ]))
    };
    let (before, first) = (survey()?, vm.settle()?);
    let pager = first.pager_pid.context("there is no pager")?;

    // With no daemon, the guest works and prints, and its pager holds it to the limit.
    let spill_file = daemon.spill_file(pager)?;
    vm.send("")?;
    vm.next_record()?;
    daemon.end(Signal::SIGKILL)?;
    let grown = first.spilled_bytes + 12 * MIB;
    daemon.wait_for("the guest to fill more", || {
        ensure!(Reading::of_pager(pager)?.total() <= DRAM + GRACE);
        Ok(fs::metadata(&spill_file)?.len() >= grown)
    })?;
    daemon.restart()?;
    ensure!(survey()? == before, "{} was {before}", survey()?);
    vm.reconnect()?;
    vm.await_event(Event::Waiting)?;
    let second = vm.settle()?;
    ensure!((second.vmm_pid, second.pager_pid) == (first.vmm_pid, first.pager_pid));
    ensure!(second.uptime_seconds > first.uptime_seconds && second.balloon_bytes > 16 * MIB);
    vm.expect_peak_within(DRAM)?;

    // With neither a daemon nor a pager, it waits.
    vm.send("")?;
    vm.next_record()?;
    daemon.end(Signal::SIGTERM)?;
    daemon.kill(pager)?;
    thread::sleep(Duration::from_millis(300));
    daemon.restart()?;
    vm.reconnect()?;
    vm.await_event(Event::Waiting)?;
    ensure!(survey()? == before && vm.status()?.pager_pid != Some(pager));
    vm.advance()?;

    // What an adopted VM can do.
    vm.advance()?;
    ensure!(vm.settle()?.reboots == 1);
    api.post("/v1/vms/paused/resume", &Value::Null)?;
    paused.reconnect()?;
    paused.finish_workload()?;
    ensure!(paused.await_end()?.state == "stopped");
    drop((ended, paused, vm));
    daemon.finish()
}

pub fn a_daemon_killed_in_mid_request_leaves_no_stray_vm(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 512 * MIB, "")?;
    let (api, mut rng) = (daemon.api(), fastrand::Rng::with_seed(3));
    let empty = books(api)?;
    let request = json!({"name": "vm", "memory": "128M", "dram": DRAM});
    let request = daemon.bare_request(request, "sleep:seconds=600")?;
    let mut adopted = 0;
    for _ in 0..30 {
        thread::scope(|scope| {
            scope.spawn(|| -> Result<()> {
                loop {
                    api.request("POST", "/v1/vms", &request)?;
                    api.patch("/v1/blocks/vm", &json!({"dram": 2 * DRAM}))?;
                    api.delete("/v1/vms/vm")?;
                }
            });
            thread::sleep(Duration::from_micros(rng.u64(..300_000)));
            daemon.end(Signal::SIGKILL)
        })?;
        daemon.restart()?;
        let vms: Vec<Value> = serde_json::from_value(api.get("/v1/vms")?)?;
        let known: Result<Vec<_>> = vms.iter().map(|vm| number(vm, "vmm_pid")).collect();
        ensure!(
            daemon.vmms()? == known?,
            "{vms:?} are not the VMMs that run"
        );
        ensure!(vms.iter().all(|vm| vm["state"] == "running"), "{vms:?}");
        ensure!(!vms.is_empty() || books(api)? == empty, "{}", books(api)?);
        adopted += vms.len();
    }
    note!("{adopted} of 30 kills left a VM to adopt");
    daemon.finish()
}

pub fn running_vms_move_to_a_new_pager_program(host: &Host) -> Result<()> {
    let (daemon, dir) = (Daemon::start(host, 256 * MIB, "")?, scratch()?);
    let request = json!({"name": "vm", "memory": "256M", "dram": DRAM});
    let steps = format!("fill:size=128M,data=mixed wait {REWRITE} wait verify");
    let mut vm = daemon.boot_bare(request, &steps)?;
    let upgrade = |program: &std::path::Path| {
        let mut command = daemon.command("upgrade");
        output(command.arg("--pager").arg(program))
    };
    let first = vm.status()?.pager_pid;
    for unfit in ["/bin/true", "/etc/passwd", "/no/such"] {
        let refusal = upgrade(unfit.as_ref()).err().context("it was taken")?;
        ensure!(
            refusal
                .to_string()
                .contains(&format!("cannot use {unfit:?}"))
        );
        ensure!(vm.status()?.pager_pid == first);
    }

    let program = dir.path().join("new bellows");
    output(Command::new("cp").arg(host.binary()).arg(&program))?;
    vm.send("")?;
    vm.next_record()?;
    ensure!(upgrade(&program)?.contains("moved 1 block"));
    let moved = vm.await_status("a new pager", |status| status.pager_pid != first)?;
    let runs = |pid: Option<u32>| fs::read_link(format!("/proc/{}/exe", pid.unwrap_or(0)));
    ensure!(runs(moved.pager_pid)? == program && moved.pager_restarts == 0);

    // Its replacement is the same program, though the file is gone.
    fs::remove_file(&program)?;
    daemon.kill(moved.pager_pid.context("there is no pager")?)?;
    let replaced = vm.await_status("another", |status| status.pager_pid != moved.pager_pid)?;
    ensure!(runs(replaced.pager_pid)?.starts_with(dir.path()));
    vm.await_event(Event::Waiting)?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}
