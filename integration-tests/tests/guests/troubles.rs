//! A daemon's VMs, when a VMM, a pager or the daemon itself is in trouble.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::thread;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, GRACE, Host, MIB, Reading, note, output};
use bellows_process::PidFd;
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

fn small(name: &str) -> Value {
    json!({"name": name, "memory": "128M"})
}

pub fn a_vm_outlives_a_monitor_that_fails_or_hangs(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let mut vm = daemon.boot_bare(small("vm"), "fill:size=8M wait verify")?;
    let pid = vm.status()?.vmm_pid.context("there is no VMM")?;
    let (vmm, line) = (
        PidFd::open(pid)?,
        fs::read_to_string(format!("/proc/{pid}/cmdline"))?,
    );
    let monitor = line
        .split('\0')
        .find_map(|word| word.strip_prefix("socket,id=monitor,fd="));
    let mut monitor = File::from(vmm.copy_descriptor(monitor.context("no monitor")?.parse()?)?);
    monitor.write_all(b"This is not JSON.\n")?;
    daemon.wait_for("the log", || Ok(daemon.log()?.contains("malformed JSON")))?;
    vm.await_status("the error to pass", |status| status.reason.is_none())?;

    vmm.signal(Signal::SIGSTOP);
    let answer = daemon
        .api()
        .request("POST", "/v1/vms/vm/pause", &Value::Null);
    vmm.signal(Signal::SIGCONT);
    let answer = answer?;
    ensure!(
        answer.status == 409 && answer.body.contains("does not answer"),
        "{answer:?}"
    );
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn a_vm_that_the_pager_refuses_waits_alone(host: &Host) -> Result<()> {
    const DRAM: u64 = 80 * MIB;
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    daemon
        .api()
        .post("/v1/blocks", &json!({"name": "both", "dram": DRAM}))?;
    let request = |name| json!({"name": name, "memory": "128M", "block": "both"});
    let mut refused = daemon.boot_bare(request("refused"), "fill:size=32M wait verify")?;
    let files = refused.files()?;
    let mut other = daemon.boot_bare(request("other"), "wait fill:size=80M wait verify")?;
    files.notes.write_all_at(b"?", 0)?;
    let victim = other.status()?.pager_pid.context("there is no pager")?;
    daemon.kill(victim)?;
    let status = refused.await_status("the refusal", |status| status.blocked)?;
    ensure!(
        status
            .reason
            .is_some_and(|reason| reason.contains("notes are damaged"))
    );

    other.advance()?;
    let status = other.settle()?;
    let held = Reading::of_pager(status.pager_pid.context("there is no pager")?)?.total();
    ensure!(status.pager_restarts == 1 && held + files.read()?.total() <= DRAM + GRACE);
    files.notes.write_all_at(b"B", 0)?;
    refused.await_status("its pager", |status| status.state == "running")?;
    refused.finish_workload()?;
    other.finish_workload()?;
    ensure!(daemon.log()?.contains("the pager was killed"));
    drop((refused, other));
    daemon.finish()
}

pub fn a_guest_that_has_printed_is_no_boot_loop_to_the_next_daemon(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 256 * MIB, "")?;
    let mut vm = daemon.boot_bare(small("vm"), "wait sleep:seconds=1 reboot")?;
    while vm.status()?.reboots < 4 {
        vm.advance()?;
    }
    // With the daemon gone, the test types in its place, and reads what it would have read.
    let pid = vm.status()?.vmm_pid.context("there is no VMM")?;
    let console = File::open(format!("/proc/{pid}/fd/1"))?;
    vm.send("")?;
    vm.next_record()?;
    daemon.end(Signal::SIGKILL)?;
    let mut lines = BufReader::new(console).lines().map_while(Result::ok);
    ensure!(lines.any(|line| line.contains("waiting")));
    daemon.restart()?;
    vm.await_status("the reboot", |status| status.reboots >= 5)?;
    vm.reconnect()?;
    vm.send("")?;
    vm.await_event(Event::Waiting)?;
    drop(vm);
    daemon.finish()
}

pub fn an_upgrade_passes_over_a_vm_that_is_deleted(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let mut vm = daemon.boot_bare(small("kept"), "fill:size=8M wait verify")?;
    let (api, request) = (daemon.api(), daemon.bare_request(small("brief"), "wait")?);
    let mut upgrades = 0;
    for _ in 0..25 {
        api.post("/v1/vms", &request)?;
        thread::scope(|scope| {
            let deletion = scope.spawn(|| api.delete("/v1/vms/brief"));
            while !deletion.is_finished() {
                api.post("/v1/upgrade", &json!({}))?;
                upgrades += 1;
            }
            deletion.join().expect("it does not panic")
        })?;
    }
    note!("{upgrades} upgrades");
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}

pub fn running_out_of_descriptors_is_the_hosts_failure(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 256 * MIB, "")?;
    let mut vm = daemon.boot_bare(small("kept"), "fill:size=8M wait verify")?;
    let (api, request) = (daemon.api(), daemon.bare_request(small("new"), "wait")?);
    let open = fs::read_dir(format!("/proc/{}/fd", daemon.pid()))?.count();
    let limit = |soft: usize| {
        let arguments = [
            format!("--pid={}", daemon.pid()),
            format!("--nofile={soft}:"),
        ];
        output(Command::new("prlimit").args(arguments))
    };
    for spare in (4..24).step_by(2) {
        limit(open + spare)?;
        let answer = api.request("POST", "/v1/vms", &request)?;
        ensure!(
            answer.status == 500 && answer.body.contains("open files"),
            "{answer:?}"
        );
    }
    limit(1024)?;

    daemon.end(Signal::SIGTERM)?;
    let serve = daemon.serve_command();
    let mut starved = Command::new("prlimit");
    starved
        .arg("--nofile=16")
        .arg(serve.get_program())
        .args(serve.get_args());
    let refusal = output(&mut starved).err().context("the daemon started")?;
    ensure!(refusal.to_string().contains("ulimit -n"), "{refusal}");
    daemon.restart()?;
    vm.reconnect()?;
    vm.finish_workload()?;
    drop(vm);
    daemon.finish()
}
