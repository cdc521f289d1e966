//! What is particular to a wrapped Firecracker.

use std::fs;
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::net::UnixListener;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, Status, installed, output, raw_terminal, scratch, spawn_tied,
    status_field,
};
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::snapshot::Snapshot;
use crate::vmm::{Stock, wrap};
use crate::wrapping::{alone, await_exit, join};

const DRAM: u64 = 64 * MIB;
const NOBODY: u32 = 65534;

fn balloon(mib: u64) -> Value {
    json!({"amount_mib": mib, "deflate_on_oom": true, "stats_polling_interval_s": 1})
}

/// Describes the bare guest through the API, and starts it.
fn start_by_api(stock: &Stock, steps: &str, more: &[(&str, Value)]) -> Result<Value> {
    stock.await_api()?;
    let boot = json!({"kernel_image_path": bellows_images::bare_image()?, "boot_args": steps});
    stock.call("PUT", "boot-source", boot)?;
    stock.call(
        "PUT",
        "machine-config",
        json!({"vcpu_count": 1, "mem_size_mib": 256}),
    )?;
    for (endpoint, body) in more {
        stock.call("PUT", endpoint, body.clone())?;
    }
    stock.call("PUT", "actions", json!({"action_type": "InstanceStart"}))
}

pub fn one_that_its_api_describes_keeps_its_operators_balloon(host: &Host) -> Result<()> {
    let (daemon, stock) = (Daemon::start(host, 256 * MIB, "")?, Stock::empty(host)?);
    let (mut child, terminal) = stock.spawn(wrap(daemon.command("wrap"), "vm"))?;
    stock.await_api()?;
    ensure!(daemon.api().get("/v1/vms")? == json!([]));
    let steps = "fill:size=80M,data=random wait verify free wait reboot";
    start_by_api(&stock, steps, &[("balloon", balloon(8))])?;
    let mut vm = daemon.follow("vm", terminal, Guest::Bare)?;
    vm.await_event(Event::Waiting)?;
    let status = vm.await_status("the balloon", |status| status.balloon_bytes > 32 * MIB)?;
    ensure!(status.memory_bytes == 256 * MIB && status.guest_available_bytes.is_some());
    vm.advance()?;
    stock.call("PATCH", "balloon", json!({"amount_mib": 201}))?;
    vm.await_status("the operator's size", |status| {
        status.balloon_bytes == 201 * MIB
    })?;
    vm.expect_peak_within(DRAM)?;
    vm.send("")?;
    ensure!(await_exit(host, &mut child)?.success());
    drop(vm);
    daemon.finish()
}

pub fn what_its_api_adds_past_the_pager_is_refused_by_name(host: &Host) -> Result<()> {
    let (endpoint, body) = ("hotplug/memory", json!({"total_size_mib": 128}));
    let stock = Stock::empty(host)?;
    let (mut child, _terminal) = stock.spawn(alone(host, "vm"))?;
    ensure!(start_by_api(&stock, "wait", &[(endpoint, body)]).is_err());
    ensure!(await_exit(host, &mut child)?.code() == Some(1));
    ensure!(
        stock.errors().contains("memory-hotplug"),
        "{}",
        stock.errors()
    );
    Ok(())
}

pub fn a_copy_that_would_lack_pages_is_refused(host: &Host) -> Result<()> {
    let source = Stock::new(host, "fill:size=128M wait")?;
    let (mut child, _vm) = source.boot(alone(host, "vm"))?;
    let snapshot = Snapshot::take(host, &source)?;
    let diff = json!({"snapshot_type": "Diff", "snapshot_path": "state", "mem_file_path": "diff"});
    let refusal = source
        .call("PUT", "snapshot/create", diff)
        .err()
        .context("it took a diff")?;
    ensure!(refusal.to_string().contains("mincore"), "{refusal}");
    child.kill()?;
    child.wait()?;

    let target = snapshot.target()?;
    let _handler = UnixListener::bind(target.path("handler"))?;
    let (mut child, _terminal) = target.spawn(alone(host, "vm"))?;
    target.await_api()?;
    let backend = json!({"backend_type": "Uffd", "backend_path": "handler"});
    let load = json!({"snapshot_path": snapshot.files()["snapshot_path"], "mem_backend": backend});
    ensure!(target.call("PUT", "snapshot/load", load).is_err());
    ensure!(!await_exit(host, &mut child)?.success());
    Ok(())
}

/// After a restore it frees pages with `mmap`, and before with `madvise`.
pub fn a_discard_outlasts_its_pager_and_frees_its_pages(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 256 * MIB, "")?;
    let steps = "fill:size=32M,data=random wait free wait fill:size=32M,data=random verify wait";
    let source = Stock::new(host, steps)?.configure("balloon", balloon(0))?;
    let (first_child, first) = join(&daemon, &source, "source")?;
    let snapshot = Snapshot::take(host, &source)?;
    source.set_running(true)?;
    let (target, second_child, second) = snapshot.restore(&daemon, "target")?;
    daemon.end(Signal::SIGTERM)?;
    let mut slow = daemon.serve_command();
    slow.env("FAILPOINTS", "discard.read=1*sleep(2000)");
    daemon.restart_with(slow)?;
    output(&mut daemon.command("upgrade"))?;

    let calls = [libc::SYS_madvise, libc::SYS_mmap];
    let vms = [
        (&source, first_child, first),
        (&target, second_child, second),
    ];
    for ((stock, mut child, mut vm), call) in vms.into_iter().zip(calls) {
        let is_slow = |pid| {
            fs::read(format!("/proc/{pid}/environ")).is_ok_and(|it| it.starts_with(b"FAILPOINTS"))
        };
        vm.await_status("the slow pager", |status| {
            status.pager_pid.is_some_and(is_slow)
        })?;
        let before = vm.settle()?;
        ensure!(before.used_bytes > 32 * MIB);
        vm.send("")?;
        stock.call("PATCH", "balloon", json!({"amount_mib": 240}))?;
        let waiting = || {
            Ok::<_, anyhow::Error>(
                fs::read_to_string(format!("/proc/{}/syscall", child.id()))?
                    .starts_with(&format!("{call} ")),
            )
        };
        daemon.wait_for("a discard", waiting)?;
        let pager = before.pager_pid.context("there is no pager")?;
        daemon.wait_for("the pager to have read it", || {
            let call = fs::read_to_string(format!("/proc/{pager}/syscall"))?;
            Ok(call.starts_with(&format!("{} ", libc::SYS_clock_nanosleep)))
        })?;
        daemon.kill(pager)?;
        let is_new = |status: &Status| status.pager_pid.is_some_and(|pid| pid != pager);
        daemon.meter(&vm.await_status("a new pager", is_new)?)?;
        vm.await_event(Event::Waiting)?;
        vm.await_status("the balloon", |status| status.balloon_bytes == 240 * MIB)?;
        let left = vm.settle()?;
        ensure!(
            left.resident_bytes + left.compressed_original_bytes <= 16 * MIB,
            "{left:?}"
        );
        stock.call("PATCH", "balloon", json!({"amount_mib": 0}))?;
        vm.await_status("the balloon to go", |status| status.balloon_bytes == 0)?;
        vm.advance()?;
        child.kill()?;
        child.wait()?;
    }
    daemon.finish()
}

pub fn it_is_paged_in_its_jail_with_its_filter_on(host: &Host) -> Result<()> {
    let (jailer, program, dir) = (
        installed("jailer")?,
        host.stock_program()?.canonicalize()?,
        scratch()?,
    );
    let daemon = Daemon::start_durable(host, 256 * MIB, "")?;
    for (id, options) in [
        ("plain", &[][..]),
        ("hidden", &["--new-pid-ns", "--daemonize"]),
    ] {
        let root = dir
            .path()
            .join(program.file_name().context("it has no name")?)
            .join(id)
            .join("root");
        fs::create_dir_all(&root)?;
        fs::copy(bellows_images::bare_image()?, root.join("kernel"))?;
        let steps = "fill:size=96M fill:size=64M,data=random verify run:seconds=3600";
        let config = json!({
            "boot-source": {"kernel_image_path": "kernel", "boot_args": steps}, "drives": [],
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
        });
        fs::write(root.join("config.json"), config.to_string())?;
        for file in ["kernel", "config.json"].map(|name| root.join(name)) {
            chown(&file, Some(NOBODY), None)?;
            fs::set_permissions(file, fs::Permissions::from_mode(0o400))?;
        }
        let mut command = daemon.command("wrap");
        command
            .args(["--dram", "64M", "--"])
            .arg(&jailer)
            .args(["--id", id])
            .args(options);
        command.args(["--uid", &NOBODY.to_string(), "--gid", &NOBODY.to_string()]);
        command
            .arg("--exec-file")
            .arg(&program)
            .arg("--chroot-base-dir")
            .arg(dir.path());
        command.args(["--", "--no-api", "--config-file", "/config.json"]);
        let (ours, theirs) = raw_terminal()?;
        let mut child = spawn_tied(command.stdin(theirs.try_clone()?).stdout(theirs))?;
        let mut vm = daemon.follow(id, ours, Guest::Bare)?;
        let status = vm.await_status("the balloon", |it| {
            it.peak_balloon_bytes > 0 && it.spilled_bytes > 0
        })?;
        let pid = status.vmm_pid.context("there is no VMM")?;
        ensure!((pid == child.id()) == options.is_empty());
        ensure!(status_field(pid, "Uid:") == Some(NOBODY.into()));
        // Ours deny and hold, and the third is its own.
        ensure!(
            status_field(pid, "Seccomp_filters:")
                == status_field(std::process::id(), "Seccomp_filters:").map(|it| it + 3)
        );
        ensure!(fs::read_dir(root.join("run"))?.count() == 0);

        daemon.end(Signal::SIGKILL)?;
        daemon.restart()?;
        ensure!(vm.status()?.vmm_pid == Some(pid));
        vm.await_status("faults", |it| {
            it.compressed_page_accesses > status.compressed_page_accesses
        })?;
        if options.is_empty() {
            while vm.next_record()?.step != bellows_workload::StepKind::Run {}
        }
        vm.expect_peak_within(DRAM)?;
        daemon.api().delete(&format!("/v1/vms/{id}"))?;
        await_exit(host, &mut child)?;
    }
    daemon.finish()
}
