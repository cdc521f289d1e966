//! Balloons that a wrapped VM brings with it, and that its operator sets too.

use std::fs;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, RESERVED_PER_VM, Status, Tenant, Vm, linux_cmdline, mib, note,
};
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::sizes::{DRAM, MEMORY};
use crate::vmm::Stock;
use crate::wrapping::await_exit;

const FILE: u64 = 3 * DRAM;

fn start<'a>(
    daemon: &'a Daemon,
    stock: &Stock,
    flags: &str,
    guest: Guest,
) -> Result<(Child, Vm<Tenant<'a>>)> {
    let mut wrap = daemon.command("wrap");
    wrap.args(flags.split(' ')).args(["--name", "vm", "--"]);
    let (child, terminal) = stock.spawn(wrap)?;
    let mut vm = (daemon.follow("vm", terminal, guest)).with_context(|| stock.errors())?;
    vm.await_boot()?;
    Ok((child, vm))
}

/// Linux with the balloon that libvirt gives it by default, and a disk that does not compress.
fn linux(host: &Host) -> Result<Stock<'_>> {
    let stock = Stock::new(host, &linux_cmdline())?;
    let image = bellows_images::default_image()?;
    fs::copy(image.kernel, stock.path("kernel"))?;
    fs::copy(image.initrd, stock.path("initrd"))?;
    let mut noise = vec![0; usize::try_from(FILE)?];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    fs::write(stock.path("disk"), noise)?;
    Ok(stock.with(&format!(
        "-m {}M -cpu max,la57=off -initrd initrd -device virtio-balloon-pci \
         -drive file=disk,format=raw,if=virtio",
        MEMORY / MIB
    )))
}

/// Linux drops a disk's cache when the last program closes it.
const READ_THE_DISK: &str = "exec 3</dev/vda; dd if=/dev/vda of=/dev/null bs=1M";
const ALLOCATE_ZEROS: &str = "dd if=/dev/zero of=/dev/null bs=750M count=1";

fn says(status: &Status, words: &str) -> bool {
    (status.balloon_reason.as_ref()).is_some_and(|reason| reason.contains(words))
}

pub fn one_without_deflate_on_oom_costs_no_allocation_and_migrates(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, "")?;
    let source = linux(host)?;
    let (mut child, mut vm) = start(&daemon, &source, "--dram 256M", Guest::Linux)?;
    vm.shell(READ_THE_DISK)?;
    let status = vm.settle()?;
    ensure!(status.compressed_memory_faults > 0 && status.spilled_bytes > 0);
    ensure!(
        says(&status, "deflate-on-oom=on") && !says(&status, "stale"),
        "{status:?}"
    );
    vm.shell(ALLOCATE_ZEROS)?;
    vm.expect_no_oom_kill()?;
    ensure!(vm.status()?.peak_balloon_bytes == 0);

    vm.shell("rmmod virtio_balloon")?;
    vm.await_status("stale statistics", |status| says(status, "stale"))?;
    ensure!(daemon.api().get("/v1/vms/vm")?["guest_available_bytes"].is_null());
    vm.shell("modprobe virtio_balloon")?;
    vm.await_status("fresh statistics", |status| !says(status, "stale"))?;

    // The operator's size is left alone, and goes along.
    source.qmp("balloon", json!({"value": MEMORY - 16 * MIB}))?;
    vm.await_status("their size", |status| {
        status.balloon_target_bytes == 16 * MIB
    })?;
    vm.start_workload("fill:size=64M wait verify")?;
    let target = linux(host)?.with("-incoming unix:incoming");
    let (mut unwrapped, terminal) = target.spawn(Command::new("env"))?;
    let socket = target.path("incoming");
    daemon.wait_for("the target to listen", || Ok(socket.exists()))?;
    source.qmp(
        "migrate",
        json!({"uri": format!("unix:{}", socket.display())}),
    )?;
    daemon.wait_for("the guest to arrive", || {
        let state = target.qmp("query-status", json!({}));
        Ok(state.with_context(|| target.errors())?["running"] == true)
    })?;
    vm.expect_peak_within(DRAM)?;
    let mut moved = daemon.follow("vm", terminal, Guest::Linux)?;
    moved.finish_workload()?;
    ensure!(target.guest_bytes()? == MEMORY - 16 * MIB);
    unwrapped.kill()?;
    unwrapped.wait()?;
    drop((vm, moved));
    daemon.finish()?;
    await_exit(host, &mut child).map(drop)
}

pub fn the_agent_drops_the_cache_in_its_place(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, "")?;
    let stock = linux(host)?;
    let (mut child, mut vm) = start(&daemon, &stock, "--dram 256M --agent", Guest::Linux)?;
    vm.await_status("the agent", |status| status.agent_connected)?;
    vm.shell(READ_THE_DISK)?;
    ensure!(vm.settle()?.peak_spilled_bytes < (FILE - DRAM) / 2);
    vm.shell(ALLOCATE_ZEROS)?;
    vm.expect_no_oom_kill()?;
    ensure!(vm.status()?.peak_balloon_bytes == 0);
    vm.expect_peak_within(DRAM)?;
    drop(vm);
    daemon.finish()?;
    await_exit(host, &mut child).map(drop)
}

pub fn the_operators_size_is_a_floor_and_a_snapshots_is_not(host: &Host) -> Result<()> {
    const MEMORY: u64 = 256 * MIB;
    let daemon = Daemon::start_durable(host, MEMORY + RESERVED_PER_VM, "")?;
    let stock = Stock::new(host, "wait fill:size=80M,data=random wait verify wait")?.with(
        "-m 256,slots=1,maxmem=1G -device virtio-balloon-pci,deflate-on-oom=on \
         -drive if=none,driver=null-co,snapshot=on",
    );
    let (mut child, mut vm) = start(&daemon, &stock, "--dram 64M", Guest::Bare)?;
    let set = |bytes: u64| stock.qmp("balloon", json!({"value": MEMORY - bytes}));
    let human = |line: &str| -> Result<()> {
        let answer = stock.qmp("human-monitor-command", json!({"command-line": line}))?;
        ensure!(answer == "", "{line}: {answer}");
        Ok(())
    };
    let await_size = |vm: &mut Vm<Tenant>, bytes: u64| {
        daemon.wait_for(&format!("a balloon of {}", mib(bytes)), || {
            let status = vm.status()?;
            let sizes = [
                status.balloon_bytes,
                status.balloon_target_bytes,
                MEMORY - stock.guest_bytes()?,
            ];
            Ok(sizes == [bytes; 3])
        })
    };
    let await_ours = |vm: &mut Vm<Tenant>| {
        daemon.wait_for("our balloon", || Ok(stock.guest_bytes()? < 128 * MIB))?;
        vm.settle()
    };
    vm.await_event(Event::Waiting)?;
    set(32 * MIB)?;
    await_size(&mut vm, 32 * MIB)?;

    // A smaller size than ours holds once ours has gone, also for the next daemon.
    vm.advance()?;
    await_ours(&mut vm)?;
    set(48 * MIB)?;
    vm.settle()?;
    await_ours(&mut vm)?;
    human("savevm inflated")?;
    vm.expect_peak_within(64 * MIB)?;
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    daemon
        .api()
        .patch("/v1/blocks/vm", &json!({"dram": "256M"}))?;
    await_size(&mut vm, 48 * MIB)?;

    human("loadvm inflated")?;
    await_size(&mut vm, 48 * MIB)?;
    vm.advance()?;

    stock.qmp("system_reset", json!({}))?;
    vm.await_boot()?;
    vm.await_status("the reboot", |status| status.reboots == 1)?;
    await_size(&mut vm, 48 * MIB)?;

    daemon.end(Signal::SIGKILL)?;
    set(8 * MIB)?;
    daemon.restart()?;
    await_size(&mut vm, 8 * MIB)?;

    // QEMU counts a DIMM at once, although this guest does not use it.
    let backend = json!({"qom-type": "memory-backend-ram", "id": "more", "size": 128 * MIB});
    stock.qmp("object-add", backend)?;
    stock.qmp("device_add", json!({"driver": "pc-dimm", "memdev": "more"}))?;
    let memory = MEMORY + 128 * MIB;
    vm.await_status("the DIMM", |status| status.memory_bytes == memory)?;
    let status = vm.settle()?;
    ensure!([status.balloon_bytes, status.balloon_target_bytes] == [8 * MIB; 2]);
    ensure!(stock.guest_bytes()? == memory - 8 * MIB);
    stock.qmp("balloon", json!({"value": memory}))?;
    vm.await_status("an empty balloon", |status| {
        status.balloon_bytes + status.balloon_target_bytes == 0
    })?;
    note!(
        "our balloon peaked at {}",
        mib(vm.status()?.peak_balloon_bytes)
    );
    drop(vm);
    daemon.api().delete("/v1/vms/vm")?;
    await_exit(host, &mut child)?;
    daemon.finish()
}
