//! A VM that is stopped and started again.

use std::fs;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, RESERVED_PER_VM, Vmm, number, output, scratch,
};
use bellows_workload::Event;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::kvm;

const DRAM: u64 = 64 * MIB;

/// Runs a command of `bellows` that must succeed.
pub fn run(daemon: &Daemon, line: &str) -> Result<String> {
    let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
    output(daemon.command(command).args(rest.split_whitespace()))
}

/// Ends the daemon and every VMM, as a power failure would.
pub fn cut_power(daemon: &Daemon) -> Result<()> {
    daemon.end(Signal::SIGKILL)?;
    for vmm in daemon.vmms()? {
        kill(Pid::from_raw(vmm.try_into()?), Signal::SIGKILL)?;
    }
    daemon.wait_for("the VMMs to go", || Ok(daemon.vmms()?.is_empty()))
}

pub fn await_state(daemon: &Daemon, name: &str, state: &str) -> Result<Value> {
    let path = format!("/v1/vms/{name}");
    daemon.wait_for(state, || Ok(daemon.api().get(&path)?["state"] == state))?;
    daemon.api().get(&path)
}

fn request(name: &str) -> Value {
    json!({"name": name, "memory": "256M", "dram": "64M", "labels": {"team": "a"}})
}

pub fn a_stopped_vm_holds_no_dram_and_starts_through_admission(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, DRAM + RESERVED_PER_VM, "")?;
    let (api, dir) = (daemon.api(), scratch()?);
    let disk = dir.path().join("disk");
    fs::write(&disk, [0; 1 << 16])?;
    let mut first = request("first");
    first["disks"] = json!([disk]);
    let mut vm = daemon.boot_bare(first, "fill:size=128M verify wait")?;
    let before = vm.settle()?;
    drop(vm);

    // The bare guest has no power button.
    ensure!(run(&daemon, "stop first --timeout 1")?.contains("first: stopped"));
    ensure!(number(&api.get("/v1/host")?, "available_bytes")? == DRAM + RESERVED_PER_VM);
    let is_left = |trace: &String| trace.starts_with("process") || trace.starts_with("memfd");
    daemon.wait_for("all its memory to go", || {
        Ok(!daemon.traces()?.iter().any(is_left))
    })?;
    drop(daemon.boot_bare(request("second"), "wait")?);
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    let refusal = api.request("POST", "/v1/vms/first/start", &Value::Null)?;
    ensure!(
        refusal.status == 409 && refusal.body.contains("for sale"),
        "{refusal:?}"
    );
    run(&daemon, "rm second")?;

    // A start that fails leaves it as it was. And no header that a guest writes changes a disk's format.
    fs::remove_file(&disk)?;
    ensure!(
        run(&daemon, "start first")
            .is_err_and(|error| error.to_string().contains("cannot use disk"))
    );
    ensure!(
        api.get("/v1/vms/first")?["state"] == "stopped" && api.get("/v1/host")?["sold_bytes"] == 0
    );
    // Cloud Hypervisor refuses such a raw disk by itself.
    let header = if host.vmm() == Vmm::CloudHypervisor {
        b"data"
    } else {
        b"QFI\xfb"
    };
    fs::write(&disk, header.repeat(1 << 14))?;
    for line in ["start first", "start first", "reboot first --timeout 0"] {
        ensure!(run(&daemon, line)?.contains("first: running"));
    }
    let mut vm = daemon.attach("first", Guest::Bare)?;
    let status = vm.await_status("its data", |it| it.compressed_original_bytes > DRAM)?;
    ensure!(status.vmm_pid != before.vmm_pid && (status.dram_bytes, status.reboots) == (DRAM, 1));
    ensure!(api.get("/v1/vms/first")?["labels"] == json!({"team": "a"}));
    vm.expect_peak_within(DRAM)?;
    drop(vm);
    daemon.finish()
}

pub fn autostart_brings_back_only_what_was_not_stopped_on_purpose(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 5 * (DRAM + RESERVED_PER_VM), "")?;
    for name in ["killed", "manual", "off", "paused-for-shutdown", "stopped"] {
        let mut request = request(name);
        request["autostart"] = json!(name != "killed");
        let mut vm = daemon.boot_bare(request, "wait")?;
        if name == "off" {
            vm.send("")?;
            vm.await_end()?;
        }
    }
    ensure!(run(&daemon, "set killed --autostart on")? == "killed: autostart on\n");
    run(&daemon, "set manual --autostart off")?;
    run(&daemon, "stop stopped --timeout 0")?;
    run(&daemon, "pause paused-for-shutdown")?;
    run(&daemon, "stop paused-for-shutdown --temporary --timeout 0")?;
    cut_power(&daemon)?;
    daemon.restart()?;
    for name in ["killed", "paused-for-shutdown"] {
        ensure!(await_state(&daemon, name, "running")?["autostart"] == true);
        daemon
            .attach(name, Guest::Bare)?
            .await_event(Event::Waiting)?;
    }
    let states = || {
        let vms = daemon.api().get("/v1/vms")?;
        let vms = vms.as_array().context("it is no list")?.iter();
        anyhow::Ok(
            vms.filter_map(|vm| vm["state"].as_str())
                .collect::<Vec<_>>()
                .join(" "),
        )
    };
    ensure!(
        states()? == "running failed stopped running stopped",
        "{}",
        states()?
    );
    ensure!(run(&daemon, "stop --all --timeout 0")?.lines().count() == 2);
    ensure!(daemon.api().get("/v1/host")?["reserved_bytes"] == 0);
    daemon.finish()
}

pub fn a_daemon_that_dies_while_it_starts_a_vm_leaves_it_whole_or_down(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, DRAM + RESERVED_PER_VM, "")?;
    drop(daemon.boot_bare(request("vm"), "wait")?);
    for milliseconds in [0, 5, 10, 20, 40, 80] {
        run(&daemon, "stop vm --timeout 0")?;
        let mut start = daemon.command("start");
        let mut start = start
            .arg("vm")
            .stdout(std::process::Stdio::null())
            .stderr(std::process::Stdio::null())
            .spawn()?;
        std::thread::sleep(std::time::Duration::from_millis(milliseconds));
        daemon.end(Signal::SIGKILL)?;
        let has_started = start.wait()?.success();
        daemon.restart()?;
        let vm = daemon.api().get("/v1/vms/vm")?;
        ensure!(
            vm["state"] == "running" || (!has_started && vm["state"] == "stopped"),
            "{vm}"
        );
        let expected = usize::from(vm["state"] == "running");
        daemon.wait_for("no stray VMM", || Ok(daemon.vmms()?.len() == expected))?;
    }
    daemon.finish()
}

pub fn linux_shuts_down_when_it_is_asked(host: &Host) -> Result<()> {
    host.require_linux()?;
    let daemon = Daemon::start_durable(host, 512 * MIB, "")?;
    let cmdline = format!(
        "{} {}",
        bellows_integration_tests::linux_cmdline(),
        kvm::parameters()
    );
    let request = json!({"name": "vm", "memory": "256M", "dram": "256M", "vmm": host.vmm().name(), "cmdline": cmdline});
    daemon.api().post("/v1/vms", &request)?;
    let mut vm = daemon.attach("vm", Guest::Linux)?;
    run(&daemon, "reboot vm --timeout 3600")?;
    vm.await_boot()?;
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    let said = run(&daemon, "stop vm --timeout 3600")?;
    ensure!(said.contains("the guest shut down on request"), "{said}");
    ensure!(vm.status()?.reboots == 1);
    drop(vm);
    daemon.finish()
}

pub fn a_guest_that_resets_boots_again_under_a_new_daemon(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, DRAM + RESERVED_PER_VM, "")?;
    let mut vm = daemon.boot_bare(request("vm"), "fill:size=128M verify wait reboot")?;
    vm.advance()?;
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    vm.reconnect()?;
    vm.advance()?;
    let status = vm.settle()?;
    ensure!(
        status.state == "running" && status.reboots == 2,
        "{status:?}"
    );
    vm.expect_peak_within(DRAM)?;
    drop(vm);
    daemon.finish()
}
