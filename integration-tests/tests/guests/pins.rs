//! One read that a disk holds up, while a survey tries to evict some of its pages.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, PAGE, SlowDisk, Tenant, Vm, Vmm, for_each_page, note, output,
    withhold_pin_test,
};
use bellows_workload::Event;
use serde_json::json;

use crate::disk::{pages, whole_page};
use crate::vmm::{Stock, wrap};
use crate::wrapping::{alone, await_exit};

/// Two of the bare guest's reads, so that its buffer ends up with nothing of the first.
const PAGES: u64 = 128;
const STEPS: &str = "wait load:size=512K wait";

/// Has a guest that waits load the disk, and checks each page of that in its RAM.
fn expect_whole_load(daemon: &Daemon, disk: &SlowDisk, vm: &mut Vm<Tenant>) -> Result<()> {
    disk.delay_reads(Duration::MAX);
    vm.send("")?;
    let mut survey = || {
        daemon.wait_for("a read", || Ok(disk.is_being_read()))?;
        daemon
            .api()
            .post("/v1/vms/vm/advice", &json!({"seconds": 1}))?;
        vm.await_status("pinned pages", |status| status.pinned_bytes > 0)
    };
    let status = survey();
    disk.delay_reads(Duration::ZERO);
    note!("{} pages are pinned", status?.pinned_bytes / PAGE);
    vm.await_event(Event::Waiting)?;
    vm.await_status("the pins to go", |status| status.pinned_bytes == 0)?;
    let mut whole = HashSet::new();
    for_each_page(&vm.files()?.ram, |_, bytes| {
        whole.extend(whole_page(bytes));
        Ok(())
    })?;
    ensure!(
        whole.len() as u64 == PAGES,
        "{} pages are whole",
        whole.len()
    );
    Ok(())
}

pub fn a_slow_read_keeps_its_pages(host: &Host) -> Result<()> {
    host.require_pin_test()?;
    let disk = SlowDisk::mount(pages(PAGES))?;
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let direct = [
        "cache=directsync",
        "cache=none,aio=native",
        "cache=none,aio=io_uring",
    ];
    let direct = direct.into_iter().filter(|_| host.vmm() != Vmm::Builtin);
    for options in ["aio=threads"].into_iter().chain(direct) {
        let disks = [format!("{},{options}", disk.path().display())];
        let request = json!({"name": "vm", "memory": "64M", "dram": "64M", "disks": disks});
        let mut vm = daemon.boot_bare(request, STEPS)?;
        expect_whole_load(&daemon, &disk, &mut vm).context(options)?;
        daemon.api().delete("/v1/vms/vm")?;
    }
    daemon.finish()
}

/// Gives QEMU a disk by a descriptor that has `O_DIRECT`.
fn add_by_descriptor(stock: &Stock, file: &File) -> Result<()> {
    stock.add_fd(1, file)?;
    let node = json!({
        "driver": "file", "node-name": "disk", "filename": "/dev/fdset/1", "cache": {"direct": true}
    });
    stock.qmp("blockdev-add", node).map(drop)
}

fn open_direct(path: &std::path::Path) -> std::io::Result<File> {
    let mut options = File::options();
    options
        .read(true)
        .write(true)
        .custom_flags(libc::O_DIRECT)
        .open(path)
}

pub fn so_does_one_of_a_disk_that_came_by_add_fd(host: &Host) -> Result<()> {
    host.require_pin_test()?;
    let disk = SlowDisk::mount(pages(PAGES))?;
    let daemon = Daemon::start(host, 256 * MIB, "")?;
    // The bare guest looks for its disk once, on the first bus.
    let stock = Stock::new(host, STEPS)?.with("-M pc -S");
    let (mut child, terminal) = stock.spawn(wrap(daemon.command("wrap"), "vm"))?;
    let mut vm = daemon.follow("vm", terminal, Guest::Bare)?;
    add_by_descriptor(&stock, &open_direct(&disk.path())?).with_context(|| stock.errors())?;
    stock.qmp(
        "device_add",
        json!({"driver": "virtio-blk-pci", "drive": "disk"}),
    )?;
    stock.set_running(true)?;
    vm.await_event(Event::Waiting)?;
    expect_whole_load(&daemon, &disk, &mut vm)?;
    daemon.api().delete("/v1/vms/vm")?;
    await_exit(host, &mut child)?;
    drop(vm);
    daemon.finish()
}

pub fn direct_disks_are_taken_only_where_the_test_can_be_made(host: &Host) -> Result<()> {
    host.require_pin_test()?;
    let is_qemu = host.vmm() == Vmm::Qemu;
    let option = match is_qemu {
        true => "-drive file=first,if=virtio,format=raw,cache=none",
        false => "--disk path=first,direct=on,image_type=raw",
    };
    for can_test in [true, false] {
        if !can_test {
            withhold_pin_test()?;
            expect_refusals_at_launch(host, Stock::new(host, "wait")?.with(option))?;
        }
        let stock = Stock::new(host, "wait")?.with(if can_test { option } else { "" });
        let [_, second, third] = ["first", "second", "third"].map(|name| {
            let path = stock.path(name);
            File::create(&path)?.set_len(MIB).map(|()| path)
        });
        let (second, third) = (second?, third?);
        let (mut child, mut vm) = stock.boot(alone(host, "vm"))?;
        let add = |direct: bool| {
            match is_qemu {
            true => stock.qmp(
                "blockdev-add",
                json!({"driver": "file", "node-name": "b", "filename": second, "cache": {"direct": direct}}),
            ),
            false => stock.call(
                "PUT",
                "vm.add-disk",
                json!({"path": second, "direct": direct, "image_type": "Raw"}),
            ),
        }
        };
        let added = add(true);
        ensure!(added.is_ok() == can_test, "{added:?}");
        added.or_else(|_| add(false))?;
        if is_qemu {
            let added = add_by_descriptor(&stock, &open_direct(&third)?);
            ensure!(added.is_ok() == can_test, "{added:?}");
        }
        vm.finish_workload()?;
        ensure!(await_exit(host, &mut child)?.success());
    }
    Ok(())
}

fn expect_refusals_at_launch(host: &Host, stock: Stock) -> Result<()> {
    let (mut child, _terminal) = stock.spawn(alone(host, "vm"))?;
    ensure!(await_exit(host, &mut child)?.code() == Some(1));
    let errors = stock.errors();
    ensure!(
        errors
            .lines()
            .last()
            .is_some_and(|line| line.contains("O_DIRECT")),
        "{errors}"
    );

    let daemon = Daemon::start(host, 256 * MIB, "")?;
    let disks = [format!("{},cache=none", stock.path("kernel").display())];
    let request = json!({"name": "vm", "memory": "64M", "dram": "64M", "disks": disks});
    let refusal =
        (daemon.api()).request("POST", "/v1/vms", &daemon.bare_request(request, "wait")?)?;
    ensure!(
        refusal.status == 422 && refusal.body.contains("O_DIRECT"),
        "{refusal:?}"
    );
    daemon.finish()?;

    let findings =
        output(Command::new(host.binary()).arg("doctor")).unwrap_or_else(|it| it.to_string());
    let finding = findings.lines().find(|line| line.contains("pinned pages"));
    ensure!(
        finding.is_some_and(|it| it.starts_with("warn") && it.contains("CAP_SYS_ADMIN")),
        "{findings}"
    );
    Ok(())
}
