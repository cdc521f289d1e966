//! `bellows wrap`.

use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, ExitStatus};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, GRACE, Guest, Host, MIB, RESERVED_PER_VM, Reading, Server, Skip, Tenant, Vm, Vmm,
    children, installed, mib, note, pager_of, qemu_major, status_field,
};
use bellows_workload::Event;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::selling::books;
use crate::snapshot::Snapshot;
use crate::vmm::{Stock, wrap};

const DRAM: u64 = 64 * MIB;

pub fn alone(host: &Host, name: &str) -> Command {
    let mut command = Command::new(host.binary());
    command.args(["wrap", "--socket", "absent"]);
    wrap(command, name)
}

pub fn join<'a>(daemon: &'a Daemon, stock: &Stock, name: &str) -> Result<(Child, Vm<Tenant<'a>>)> {
    let (child, terminal) = stock.spawn(wrap(daemon.command("wrap"), name))?;
    let vm = daemon.follow(name, terminal, Guest::Bare);
    let mut vm = vm.with_context(|| stock.errors())?;
    vm.await_event(Event::Waiting)?;
    Ok((child, vm))
}

pub fn await_exit(host: &Host, child: &mut Child) -> Result<ExitStatus> {
    host.wait_for("the VMM to exit", || Ok(child.try_wait()?.is_some()))?;
    Ok(child.wait()?)
}

pub fn the_process_is_the_vmm_and_keeps_to_its_dram(host: &Host) -> Result<()> {
    let steps = "wait fill:size=64M fill:size=64M,data=random wait verify wait";
    let stock = Stock::new(host, steps)?;
    let name = format!("alone-{}-{}", host.vmm().name(), std::process::id());
    // The shell gives it a descriptor of which Bellows knows nothing.
    let mut shell = Command::new("sh");
    let command = alone(host, &name);
    shell.args(["-c", r#"exec "$@" 7>extra"#, "sh"]);
    shell.arg(command.get_program()).args(command.get_args());
    let (mut child, mut vm) = stock.boot(shell)?;
    let pid = child.id();
    let link = |entry: &str| fs::read_link(format!("/proc/{pid}/{entry}"));
    ensure!(link("exe")? == host.stock_program()?.canonicalize()?);
    ensure!(link("fd/7")? == stock.path("extra").canonicalize()?);
    ensure!(children(pid).count() == 0 && status_field(pid, "TracerPid:") == Some(0));

    let pager = pager_of(&name).context("there is no pager")?;
    let tracer = u32::try_from(status_field(pager, "PPid:").context("the pager has gone")?)?;
    let mut peak = 0;
    vm.send("")?;
    host.wait_for("the balloon that was added", || {
        peak = peak.max(Reading::of_pager(pager)?.total());
        Ok(stock.guest_bytes()? <= 224 * MIB)
    })?;
    vm.await_event(Event::Waiting)?;
    vm.advance()?;
    peak = peak.max(Reading::of_pager(pager)?.total());
    note!("peak {} of {}", mib(peak), mib(DRAM));
    ensure!((DRAM / 2..=DRAM + GRACE).contains(&peak));

    // Firecracker dies of this signal, and the others take it for a request to shut down.
    kill(Pid::from_raw(pid.cast_signed()), Signal::SIGTERM)?;
    let exit = await_exit(host, &mut child)?;
    ensure!(
        exit.success() == (host.vmm() != Vmm::Firecracker),
        "{}",
        stock.errors()
    );
    let has_gone = |pid| status_field(pid, "RssAnon:").is_none();
    host.wait_for(
        "the pager to go",
        || Ok(has_gone(pager) && has_gone(tracer)),
    )?;
    ensure!(!stock.errors().contains("error"), "{}", stock.errors());
    Ok(())
}

pub fn a_vmm_that_fails_does_so_in_its_own_words(host: &Host) -> Result<()> {
    let stock = Stock::new(host, "wait")?.with("--no-such-option");
    let (mut bare, _terminal) = stock.spawn(Command::new("env"))?;
    let (status, words) = (await_exit(host, &mut bare)?, stock.errors());
    ensure!(!status.success() && words.contains("no-such-option"));
    let (mut wrapped, _terminal) = stock.spawn(alone(host, "vm"))?;
    ensure!(await_exit(host, &mut wrapped)? == status);
    let errors = stock.errors();
    ensure!(
        errors.contains("no-such-option") && !errors.contains("bellows: error"),
        "{errors}"
    );
    Ok(())
}

pub fn it_joins_a_daemon_and_leaves_when_it_ends(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 96 * MIB + RESERVED_PER_VM, "")?;
    let (api, is_qemu) = (daemon.api(), host.vmm() == Vmm::Qemu);
    let empty = books(api)?;
    let steps = "fill:size=128M wait fill:size=64M,data=random wait verify wait";
    let stock = match host.vmm() {
        Vmm::Qemu => Stock::new(host, steps)?
            .with("-daemonize -pidfile pid -device virtio-balloon,deflate-on-oom=on"),
        // It ends when its guest resets.
        Vmm::Firecracker => Stock::new(host, &format!("{steps} reboot"))?
            .configure("balloon", json!({"amount_mib": 0, "deflate_on_oom": true}))?,
        _ => Stock::new(host, steps)?.with("--balloon size=0,deflate_on_oom=on"),
    };
    let (mut child, mut vm) = join(&daemon, &stock, "vm")?;
    let first = vm.settle()?;
    ensure!(first.state == "running" && first.compressed_original_bytes > 64 * MIB);
    if is_qemu {
        ensure!(await_exit(host, &mut child)?.success());
        let pid = fs::read_to_string(stock.path("pid"))?.trim().parse()?;
        ensure!(first.vmm_pid == Some(pid) && pid != child.id());
    }

    // A second one is refused before its guest starts.
    let other = Stock::new(host, "wait")?;
    let (mut refused, _terminal) = other.spawn(wrap(daemon.command("wrap"), "other"))?;
    ensure!(await_exit(host, &mut refused)?.code() == Some(1));
    ensure!(other.errors().contains("for sale"));
    ensure!(other.path("monitor").exists() == (host.vmm() == Vmm::Firecracker));

    // Its run state is its own monitor's, also for the next daemon.
    ensure!(
        api.request("POST", "/v1/vms/vm/pause", &Value::Null)?
            .status
            == 409
    );
    stock.set_running(false)?;
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    vm.await_status("its pause", |status| status.state == "paused")?;
    ensure!(vm.settle()?.state == "paused");
    stock.set_running(true)?;
    vm.advance()?;
    vm.await_status("its own balloon", |status| status.peak_balloon_bytes > 0)?;
    vm.expect_peak_within(DRAM)?;
    api.patch("/v1/blocks/vm", &json!({"dram": "96M"}))?;
    vm.advance()?;
    vm.await_status("the new DRAM", |status| status.used_bytes > DRAM + GRACE)?;

    vm.send("")?;
    daemon.wait_for("its DRAM to be free", || Ok(books(api)? == empty))?;
    ensure!(
        await_exit(host, &mut child)?.success(),
        "{}",
        stock.errors()
    );
    drop(vm);
    daemon.finish()
}

pub fn a_copy_of_a_compressed_vm_is_whole(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 2 * (DRAM + RESERVED_PER_VM), "")?;
    let steps = "fill:size=96M fill:size=64M,data=random wait verify wait";
    let source = Stock::new(host, steps)?;
    let (mut child, mut vm) = join(&daemon, &source, "source")?;
    let status = vm.settle()?;
    ensure!(status.compressed_original_bytes > DRAM && status.spilled_bytes > 0);
    match host.vmm() {
        Vmm::Qemu => migrate(host, &daemon, &source, steps)?,
        _ => check_restored(host, &daemon, &Snapshot::take(host, &source)?)?,
    }
    vm.expect_peak_within(DRAM)?;
    child.kill()?;
    ensure!(child.wait()?.signal() == Some(Signal::SIGKILL as i32));
    daemon.wait_for("both to leave", || {
        Ok(daemon.api().get("/v1/vms")? == json!([]))
    })?;
    drop(vm);
    daemon.finish()
}

/// Moves the guest to another wrapped QEMU, where it checks its data.
fn migrate(host: &Host, daemon: &Daemon, source: &Stock, steps: &str) -> Result<()> {
    let target = Stock::new(host, steps)?.with("-incoming unix:incoming");
    let (mut child, terminal) = target.spawn(wrap(daemon.command("wrap"), "target"))?;
    let mut vm = daemon.follow("target", terminal, Guest::Bare)?;
    let socket = target.path("incoming");
    daemon.wait_for("the target to listen", || Ok(socket.exists()))?;
    let refusal = target.enable(&["postcopy-ram"]).err();
    ensure!(refusal.is_some_and(|error| error.to_string().contains("Postcopy")));
    // With this, a QEMU that took its RAM for shared would send none of it.
    source
        .enable(&["x-ignore-shared"])
        .and(target.enable(&["x-ignore-shared"]))?;
    source.qmp(
        "migrate",
        json!({"uri": format!("unix:{}", socket.display())}),
    )?;
    vm.await_status("the guest", |status| status.state == "running")?;
    vm.advance()?;
    vm.expect_peak_within(DRAM)?;
    target.qmp("quit", json!({})).ok();
    ensure!(await_exit(host, &mut child)?.success());
    Ok(())
}

/// Restores the guest in another wrapped VMM, where it checks its data.
fn check_restored(host: &Host, daemon: &Daemon, snapshot: &Snapshot) -> Result<()> {
    let (_target, mut child, mut vm) = snapshot.restore(daemon, "target")?;
    vm.advance()?;
    vm.expect_peak_within(DRAM)?;
    child.kill()?;
    await_exit(host, &mut child).map(drop)
}

/// A mapped-ram file is read straight into guest RAM, through a descriptor with `O_DIRECT`.
pub fn a_direct_restore_is_whole(host: &Host) -> Result<()> {
    host.require_pin_test()?;
    ensure!(qemu_major()? >= 9, Skip("mapped-ram needs QEMU 9".into()));
    let daemon = Daemon::start(host, 2 * (DRAM + RESERVED_PER_VM), "")?;
    let steps = "fill:size=128M fill:size=32M,data=random wait verify wait";
    let source = Stock::new(host, steps)?;
    let target = Stock::new(host, steps)?.with("-incoming defer");
    let prepare = |stock: &Stock, writing: bool| {
        for flags in [0, libc::O_DIRECT] {
            let mut options = fs::File::options();
            options.read(!writing).write(writing).create(writing);
            stock.add_fd(1, &options.custom_flags(flags).open(source.path("saved"))?)?;
        }
        stock.enable(&["mapped-ram", "multifd"])?;
        let parameters = json!({"direct-io": true, "multifd-channels": 4});
        stock.qmp("migrate-set-parameters", parameters)
    };
    let file = json!({"uri": "file:/dev/fdset/1"});
    let (mut first, vm) = join(&daemon, &source, "source")?;
    prepare(&source, true)?;
    source.qmp("migrate", file.clone())?;
    daemon.wait_for("the save", || {
        Ok(source.qmp("query-migrate", json!({}))?["status"] == "completed")
    })?;
    drop(vm);

    let (mut second, terminal) = target.spawn(wrap(daemon.command("wrap"), "target"))?;
    let mut vm = daemon.follow("target", terminal, Guest::Bare)?;
    prepare(&target, false)?;
    target.qmp("migrate-incoming", file)?;
    vm.await_status("the guest", |status| status.state == "running")?;
    vm.advance()?;
    vm.expect_peak_within(DRAM)?;
    drop(vm);
    daemon.finish()?;
    await_exit(host, &mut first)
        .and(await_exit(host, &mut second))
        .map(drop)
}

pub fn its_monitor_cannot_hand_its_ram_to_another_process(host: &Host) -> Result<()> {
    let has_cpr = qemu_major()? >= 10;
    let stock = Stock::new(host, "wait load:size=4K")?.with("-M pc -S");
    let stock = stock.with(if has_cpr { "-M aux-ram-share=on" } else { "" });
    fs::File::create(stock.path("disk"))?.set_len(MIB)?;
    let export = "vhost-user-blk,id=e,node-name=d,addr.type=unix,addr.path=vhost";
    let mut command = Command::new(installed("qemu-storage-daemon")?);
    command.args([
        "--blockdev",
        "file,node-name=d,filename=disk",
        "--export",
        export,
    ]);
    let log = stock.path("back-end");
    let back_end = Server::start(command.current_dir(stock.path("")), &log)?;
    let (mut child, _terminal) = stock.spawn(alone(host, "vm"))?;
    host.wait_for("both to listen", || {
        Ok(stock.path("vhost").exists() && stock.qmp("query-status", json!({})).is_ok())
    })?;
    if has_cpr {
        let transfer = || {
            stock.qmp("migrate-set-parameters", json!({"mode": "cpr-transfer"}))?;
            let channel = |kind| json!({"channel-type": kind, "addr": {"transport": "socket", "type": "unix", "path": kind}});
            stock.qmp(
                "migrate",
                json!({"channels": [channel("main"), channel("cpr")]}),
            )
        };
        let refusal = transfer().err().context("cpr-transfer began")?;
        ensure!(refusal.to_string().contains("pc.ram"), "{refusal}");
    }
    let address = json!({"type": "unix", "data": {"path": "vhost"}});
    let socket = json!({"type": "socket", "data": {"addr": address, "server": false}});
    stock.qmp("chardev-add", json!({"id": "vhost", "backend": socket}))?;
    stock.qmp(
        "device_add",
        json!({"driver": "vhost-user-blk-pci", "chardev": "vhost"}),
    )?;
    stock.set_running(true)?;
    // Either QEMU declines to pass the RAM on, or the back end cannot map it.
    host.wait_for("the device to fail", || {
        let words = stock.errors() + &fs::read_to_string(&log)?;
        Ok(words.contains("vhost-user memory map") || words.contains("mmap error"))
    })?;
    child.kill()?;
    child.wait()?;
    back_end.finish();
    Ok(())
}
