//! What is particular to a wrapped Cloud Hypervisor.

use std::fs;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, Guest, Host, MIB, Terminal, installed, scratch};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::kvm::NO_PROGRESS;
use crate::snapshot::{Snapshot, unless_unsaved};
use crate::stacks::virtiofsd;
use crate::vmm::{Stock, wrap, wrap_in};
use crate::wrapping::{await_exit, join};

const DRAM: u64 = 64 * MIB;

pub fn zones_share_one_purchase_through_reboots_and_a_new_daemon(host: &Host) -> Result<()> {
    let (daemon, dir) = (Daemon::start_durable(host, 256 * MIB, "")?, scratch()?);
    fs::copy(bellows_images::bare_image()?, dir.path().join("kernel"))?;
    let options = "--memory size=0 --memory-zone id=a,size=96M,mergeable=on id=b,size=160M,reserve=on \
                   --console off --serial tty --kernel kernel --cmdline";
    let stock = Stock::of(host, dir, options)?.with_word("fill:size=192M verify wait reboot");
    let (mut child, mut vm) = join(&daemon, &stock, "vm")?;
    for reboots in 0..3 {
        if reboots == 2 {
            daemon.end(Signal::SIGKILL)?;
            vm.send("")?;
            daemon.restart()?;
            vm.await_event(bellows_workload::Event::Waiting)?;
        } else if reboots > 0 {
            vm.advance()?;
        }
        let status = vm.settle()?;
        ensure!(
            status.compressed_original_bytes > 192 * MIB - DRAM,
            "{status:?}"
        );
        ensure!(
            (status.memory_bytes, status.reboots) == (256 * MIB, reboots),
            "{status:?}"
        );
        vm.expect_peak_within(DRAM)?;
    }
    child.kill()?;
    child.wait()?;
    drop(vm);
    daemon.finish()
}

/// From one wrapped VMM to another, and by a snapshot to one that is not.
pub fn a_guest_migrates_and_leaves_bellows_whole(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let source = Stock::new(
        host,
        "fill:size=96M fill:size=32M,data=random wait verify wait verify wait",
    )?;
    let (mut first, mut vm) = join(&daemon, &source, "source")?;
    ensure!(vm.settle()?.compressed_original_bytes > DRAM);
    Snapshot::take(host, &source)?;
    source.set_running(true)?;
    vm.expect_peak_within(DRAM)?;
    drop(vm);

    let mut arrived = None;
    // A local migration would hand over the RAM's files, and the guest must survive its refusal.
    for (name, local) in [("refused", true), ("target", false)] {
        let target = Stock::empty(host)?;
        let (mut child, terminal) = target.spawn(wrap(daemon.command("wrap"), name))?;
        let vm = daemon.follow(name, terminal, Guest::Bare)?;
        let socket = target.path("incoming");
        let url = format!("unix:{}", socket.display());
        let received = std::thread::scope(|scope| {
            let receiving = scope
                .spawn(|| target.call("PUT", "vm.receive-migration", json!({"receiver_url": url})));
            host.wait_for("the target to listen", || Ok(socket.exists()))?;
            let _ = unless_unsaved(source.call(
                "PUT",
                "vm.send-migration",
                json!({"destination_url": url, "local": local}),
            ));
            Ok::<_, anyhow::Error>(receiving.join().expect("it does not panic"))
        })?;
        ensure!(
            received.is_err() == local,
            "{received:?}: {}",
            target.errors() + &source.errors()
        );
        if local {
            child.kill()?;
            child.wait()?;
            let is_back = || Ok(source.call("PUT", "vm.pause", Value::Null).is_ok());
            host.wait_for("the source to go on", is_back)?;
            source.set_running(true)?;
        } else {
            arrived = Some((target, child, vm));
        }
    }
    let (target, mut second, mut vm) = arrived.context("it went nowhere")?;
    ensure!(
        await_exit(host, &mut first)?.success(),
        "{}",
        source.errors()
    );
    vm.await_status("the guest", |it| {
        it.state == "running" && it.memory_bytes == 256 * MIB
    })?;
    vm.advance()?;
    let snapshot = Snapshot::take(host, &target)?;
    vm.expect_peak_within(DRAM)?;
    second.kill()?;
    second.wait()?;
    drop(vm);

    let plain = snapshot.target()?;
    let (mut third, terminal) = plain.spawn(std::process::Command::new("env"))?;
    snapshot.load(&plain)?;
    Terminal::running_bare(host, terminal)?.advance()?;
    third.kill()?;
    third.wait()?;
    daemon.finish()
}

pub fn linux_is_given_memory_and_shares_a_folder(host: &Host) -> Result<()> {
    const DRAM: u64 = 96 * MIB;
    let (daemon, program) = (Daemon::start(host, 512 * MIB, "")?, installed("virtiofsd")?);
    for method in ["acpi", "virtio-mem"] {
        let memory =
            format!("--memory size=256M,shared=on,hotplug_size=256M,hotplug_method={method}");
        let stock = Stock::linux_on_kvm(host, &memory)?.with("--fs tag=shared,socket=fs.sock");
        let back_end = virtiofsd(host, &stock, &program, "fs")?;
        let (mut child, terminal) = stock.spawn(wrap_in(daemon.command("wrap"), method, DRAM))?;
        let mut vm = daemon
            .follow_linux(method, terminal)
            .with_context(|| stock.errors())?;
        vm.shell("modprobe -a virtio_mem virtiofs; mkdir /mnt; mount -t virtiofs shared /mnt")?;
        stock.call("PUT", "vm.resize", json!({"desired_ram": 384 * MIB}))?;
        vm.shell(
            "until [ $(awk '/MemTotal/ {print $2}' /proc/meminfo) -gt 320000 ]; do sleep 1; done",
        )?;
        vm.await_status("its new size", |status| status.memory_bytes == 384 * MIB)?;

        // It takes the memory that was plugged in first.
        let file = "path=/mnt/file,size=16M";
        vm.start_workload(&format!(
            "--seed 7 write-file:{file} fill:size=144M wait verify {NO_PROGRESS}"
        ))?;
        vm.await_status("the DRAM", |status| status.used_bytes <= DRAM)?;
        ensure!(vm.settle()?.compressed_original_bytes > DRAM);
        vm.finish_workload()?;
        vm.shell("echo 1 >/proc/sys/vm/drop_caches")?;
        vm.send(&format!(
            "bellows-workload --seed 7 verify-file:{file} {NO_PROGRESS}"
        ))?;
        vm.await_intact()?;
        vm.expect_peak_within(DRAM)?;
        child.kill()?;
        child.wait()?;
        back_end.finish();
    }
    daemon.finish()
}
