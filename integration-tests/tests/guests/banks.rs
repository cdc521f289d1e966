//! A wrapped QEMU that has several memory backends, or is given more while it runs.

use std::fs::{self, File};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, GRACE, Host, MIB, Reading, note, pager_of};
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::stacks::{DRAM, boot, daemon, power_off, stock};
use crate::vmm::Stock;
use crate::wrapping::{alone, await_exit, join};

const NODES: &str = "-object memory-backend-ram,id=a,size=96M -numa node,memdev=a \
                     -object memory-backend-memfd,id=b,size=160M -numa node,memdev=b";

fn add_backend(stock: &Stock, id: &str, kind: &str, bytes: u64) -> Result<Value> {
    let kind = format!("memory-backend-{kind}");
    let backend = json!({"qom-type": kind, "id": id, "size": bytes});
    stock.qmp("object-add", backend)
}

pub fn two_nodes_share_one_purchase_with_no_daemon(host: &Host) -> Result<()> {
    let stock = Stock::new(host, "fill:size=192M wait verify wait")?.with(NODES);
    let name = format!("nodes-{}", std::process::id());
    let (mut child, mut vm) = stock.boot(alone(host, &name))?;
    vm.advance()?;
    let held = Reading::of_pager(pager_of(&name).context("there is no pager")?)?;
    ensure!(
        (32 * MIB..=64 * MIB + GRACE).contains(&held.total()),
        "{held:?}"
    );
    vm.finish_workload()?;
    ensure!(await_exit(host, &mut child)?.success());
    Ok(())
}

pub fn the_first_backend_of_a_line_can_be_unplugged(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let stock = Stock::new(host, "fill:size=128M wait verify")?;
    let stock = stock.with("-object memory-backend-ram,id=spare,size=512M");
    let stock = stock.with(NODES).with("-m 256,slots=2,maxmem=2G");
    let (mut child, mut vm) = join(&daemon, &stock, "vm")?;
    let tables = vm.settle()?.metadata_bytes;
    stock.qmp("object-del", json!({"id": "spare"}))?;
    vm.await_status("it to go", |status| status.metadata_bytes < tables)?;
    vm.finish_workload()?;
    ensure!(await_exit(host, &mut child)?.success());
    drop(vm);
    daemon.finish()
}

pub fn a_size_need_not_be_whole(host: &Host) -> Result<()> {
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    for (options, bytes) in [
        ("-m 1.3G -overcommit mem-lock=false", 1_395_867_648),
        ("-m 1000000k", 1_024_000_000),
    ] {
        let stock = Stock::new(host, "fill:size=128M wait verify")?.with(options);
        let (mut child, mut vm) = join(&daemon, &stock, "vm")?;
        vm.await_status("its size", |status| status.memory_bytes == bytes)?;
        vm.expect_peak_within(64 * MIB)?;
        vm.finish_workload()?;
        ensure!(await_exit(host, &mut child)?.success());
    }
    daemon.finish()
}

pub fn a_backend_comes_and_goes_or_is_refused_by_name(host: &Host) -> Result<()> {
    let daemon = Daemon::start_durable(host, 256 * MIB, "")?;
    let stock = Stock::new(host, "fill:size=192M wait verify wait")?.with(NODES);
    let stock = stock.with("-m 256,slots=200,maxmem=100G");
    let (mut child, mut vm) = join(&daemon, &stock, "vm")?;
    let tables = vm.settle()?.metadata_bytes;

    // Each takes the addresses of the one before. QEMU writes to all of it.
    let mapped = || -> Result<usize> {
        let maps = fs::read_to_string(format!("/proc/{}/maps", child.id()))?;
        Ok(maps.matches("bellows-ram:").count())
    };
    let at_launch = mapped()?;
    for kind in ["ram", "memfd", "ram"] {
        let kind = format!("memory-backend-{kind}");
        let backend = json!({"qom-type": kind, "id": "c", "size": 256 * MIB, "prealloc": true});
        stock.qmp("object-add", backend)?;
        ensure!(vm.settle()?.metadata_bytes > tables + MIB);
        stock.qmp("object-del", json!({"id": "c"}))?;
        daemon.wait_for("QEMU to unmap it", || Ok(mapped()? == at_launch))?;
    }
    vm.await_status("it to go", |status| {
        status.metadata_bytes < tables + MIB / 2
    })?;

    File::create(stock.path("theirs"))?;
    let named = json!({
        "qom-type": "memory-backend-file", "id": "d", "size": 128 * MIB, "mem-path": "theirs"
    });
    ensure!(stock.qmp("object-add", named).is_err());
    let says = |words| move |reason: &Option<String>| reason.iter().any(|it| it.contains(words));
    vm.await_status("its name", |status| says("theirs")(&status.reason))?;
    ensure!(add_backend(&stock, "e", "ram", 8192 * MIB).is_err());
    vm.await_status("the sum", |status| says("give it more")(&status.reason))?;

    (0..40).try_for_each(|slot| {
        add_backend(&stock, &format!("f{slot}"), "memfd", 2 * MIB).map(drop)
    })?;
    let before = vm.settle()?;
    daemon.end(Signal::SIGKILL)?;
    vm.send("")?;
    daemon.restart()?;
    vm.await_event(Event::Waiting)?;
    ensure!(vm.settle()?.metadata_bytes.abs_diff(before.metadata_bytes) < MIB / 4);
    add_backend(&stock, "g", "ram", 128 * MIB)?;
    vm.expect_peak_within(64 * MIB)?;
    vm.finish_workload()?;
    ensure!(await_exit(host, &mut child)?.success());
    drop(vm);
    daemon.finish()
}

pub fn memory_that_is_plugged_in_is_paged_and_counted(host: &Host) -> Result<()> {
    let line =
        include_str!("stacks/kubevirt").replace("slots=1,maxmem=4194304k", "slots=2,maxmem=8G");
    let (daemon, stock) = (daemon(host)?, stock(host, &line)?);
    let (child, mut vm) = boot(&daemon, &stock, &[])?;
    vm.shell("modprobe virtio_mem")?;
    let empty = vm.settle()?;
    note!("tables of {} bytes with 3 GiB empty", empty.metadata_bytes);
    ensure!(empty.metadata_bytes < bellows_pager::metadata_bytes(1 << 18) + MIB / 4);

    // They come while it is at its limit, and the second under another daemon.
    vm.start_workload("fill:size=768M wait verify")?;
    add_backend(&stock, "more", "ram", 512 * MIB)?;
    stock.qmp(
        "device_add",
        json!({"driver": "pc-dimm", "id": "dimm", "memdev": "more"}),
    )?;
    vm.await_status("the DIMM", |status| status.memory_bytes == 1536 * MIB)?;
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    let plug = json!({"path": "virtiomem0", "property": "requested-size", "value": 256 * MIB});
    stock.qmp("qom-set", plug)?;
    vm.await_status("virtio-mem", |status| status.memory_bytes == 1792 * MIB)?;
    vm.finish_workload()?;
    vm.start_workload("fill:size=1408M wait verify")?;
    let full = vm.settle()?;
    let held = full.resident_bytes + full.compressed_original_bytes + full.spilled_bytes;
    ensure!(full.reserved_bytes > empty.reserved_bytes);
    ensure!(held > 1408 * MIB, "it holds {held} bytes");
    vm.expect_peak_within(DRAM)?;

    let pager = full.pager_pid.context("there is no pager")?;
    daemon.kill(pager)?;
    let replaced = |pid: Option<u32>| pid.is_some_and(|pid| pid != pager);
    daemon.meter(&vm.await_status("a new pager", |status| replaced(status.pager_pid))?)?;
    vm.finish_workload()?;
    power_off(host, child, vm)?;
    daemon.finish()
}
