//! Command lines of the shapes that real stacks generate, under `bellows wrap`. Each is a file in
//! `stacks/`, in which `@` stands for the VMM's working folder.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, PAGE_LEN, RESERVED_PER_VM, Server, Tenant, Vm, for_each_page,
    installed, note, output, workload_page,
};
use bellows_workload::{Data, Place};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::vmm::Stock;
use crate::wrapping::await_exit;

pub const DRAM: u64 = 256 * MIB;
const DISK_BYTES: u64 = 64 * MIB;
const IMAGE_BYTES: u64 = 128 * MIB;
/// Twice the DRAM, of which some does not compress.
const FILL: &str = "fill:size=448M fill:size=64M,data=random";
const DROP_CACHES: &str = "echo 3 >/proc/sys/vm/drop_caches";

/// A stack's line with its disk, in a Linux guest.
pub fn stock<'a>(host: &'a Host, line: &str) -> Result<Stock<'a>> {
    host.require_pin_test()?;
    let stock = Stock::linux(host, line)?;
    File::create(stock.path("disk.raw"))?.set_len(DISK_BYTES)?;
    Ok(stock)
}

pub fn daemon(host: &Host) -> Result<Daemon<'_>> {
    Daemon::start_durable(host, 2 * (DRAM + RESERVED_PER_VM), "")
}

/// Starts it as the daemon's VM `vm`, and returns once the guest takes commands.
pub fn boot<'a>(
    daemon: &'a Daemon,
    stock: &Stock,
    flags: &[&str],
) -> Result<(Child, Vm<Tenant<'a>>)> {
    let mut command = daemon.command("wrap");
    command.args(["--dram", &format!("{}M", DRAM / MIB), "--name", "vm"]);
    command.args(flags).arg("--");
    let (mut child, terminal) = stock.spawn(command)?;
    daemon.wait_for("it to join", || {
        ensure!(child.try_wait()?.is_none(), "{}", stock.errors());
        Ok(daemon.api().get("/v1/vms/vm").is_ok())
    })?;
    let vm = daemon.follow("vm", terminal, Guest::Linux);
    let mut vm = vm.with_context(|| stock.errors())?;
    vm.await_boot().with_context(|| stock.errors())?;
    Ok((child, vm))
}

/// Checks the limit once more, powers the guest off, and checks that nothing is left of it.
pub fn power_off(host: &Host, mut child: Child, mut vm: Vm<Tenant<'_>>) -> Result<()> {
    vm.expect_no_oom_kill()?;
    vm.expect_peak_within(DRAM)?;
    vm.send("poweroff -f")?;
    ensure!(await_exit(host, &mut child)?.success());
    Ok(())
}

/// Has the guest hold twice its DRAM while it writes and reads `path`, and then check both.
fn hold_and_verify(vm: &mut Vm<Tenant<'_>>, path: &str, bytes: u64) -> Result<()> {
    let file = format!("path={path},size={}M", bytes / MIB);
    vm.start_workload(&format!("{FILL} write-file:{file} wait verify"))?;
    let status = vm.settle()?;
    let held = status.resident_bytes + status.compressed_original_bytes + status.spilled_bytes;
    ensure!(held >= 2 * DRAM, "it holds {held} bytes");
    vm.finish_workload()?;
    vm.shell(DROP_CACHES)?;
    vm.send(&format!(
        "bellows-workload {FILL} verify-file:{file} verify"
    ))?;
    vm.await_intact()
}

/// `look` gets the VMM's process id while the guest runs.
fn runs(host: &Host, stock: &Stock, look: impl FnOnce(u32) -> Result<()>) -> Result<()> {
    let daemon = daemon(host)?;
    let (child, mut vm) = boot(&daemon, stock, &[])?;
    hold_and_verify(&mut vm, "/dev/vda", DISK_BYTES)?;
    ensure!(vm.status()?.memory_bytes == 1024 * MIB);
    look(child.id())?;
    power_off(host, child, vm)?;
    daemon.finish()
}

fn plain(host: &Host, line: &str) -> Result<()> {
    runs(host, &stock(host, line)?, |_| Ok(()))
}

pub fn openstack(host: &Host) -> Result<()> {
    plain(host, include_str!("stacks/openstack"))
}

pub fn proxmox(host: &Host) -> Result<()> {
    plain(host, include_str!("stacks/proxmox"))
}

pub fn kubevirt(host: &Host) -> Result<()> {
    plain(host, include_str!("stacks/kubevirt"))
}

pub fn incus(host: &Host) -> Result<()> {
    let stock = stock(host, include_str!("stacks/incus"))?;
    fs::write(stock.path("incus.conf"), include_str!("stacks/incus.conf"))?;
    runs(host, &stock, |_| Ok(()))
}

pub fn numa(host: &Host) -> Result<()> {
    runs(host, &stock(host, include_str!("stacks/numa"))?, |vmm| {
        let maps = fs::read_to_string(format!("/proc/{vmm}/numa_maps"))?;
        let policy = |bank: &str| {
            let name = format!("bellows-ram:{bank}\\040");
            let line = maps.lines().find(|line| line.contains(&name))?;
            line.split(' ').nth(1)
        };
        let policies = [policy("vm"), policy("vm+1")];
        ensure!(policies == [Some("bind:0"), Some("default")], "{maps}");
        Ok(())
    })
}

/// Serves the folder `shared` on `NAME.sock`, with its sandbox and its seccomp filter on.
pub fn virtiofsd(host: &Host, stock: &Stock, program: &Path, name: &str) -> Result<Server> {
    fs::create_dir_all(stock.path("shared"))?;
    let (mut command, socket) = (Command::new(program), stock.path(&format!("{name}.sock")));
    command.arg(format!("--socket-path={}", socket.display()));
    command.args(["-o", &format!("source={}", stock.path("shared").display())]);
    let server = Server::start(&mut command, &stock.path(&format!("{name}.log")))?;
    host.wait_for("virtiofsd", || Ok(socket.exists()))?;
    Ok(server)
}

fn kata_stock(host: &Host) -> Result<Stock<'_>> {
    let stock = stock(host, include_str!("stacks/kata"))?;
    let mut image = File::create(stock.path("image.raw"))?;
    let page = |number| workload_page(Place::File, Data::Random, number);
    (0..256).try_for_each(|number| image.write_all(&page(number)))?;
    image.set_len(IMAGE_BYTES)?;
    Ok(stock)
}

pub fn kata(host: &Host) -> Result<()> {
    const FILE_BYTES: u64 = 192 * MIB;
    const MOUNT: &str = "modprobe virtiofs; mkdir -p /mnt; mount -t virtiofs shared /mnt";
    let (daemon, stock) = (daemon(host)?, kata_stock(host)?);
    let back_end = virtiofsd(host, &stock, &installed("virtiofsd")?, "fs")?;
    let (child, mut vm) = boot(&daemon, &stock, &[])?;
    hold_and_verify(&mut vm, "/dev/vda", DISK_BYTES)?;
    ensure!(vm.status()?.memory_bytes == 1024 * MIB);

    vm.shell("modprobe -a nfit nd_pmem; until [ -b /dev/pmem0 ]; do sleep 0.1; done")?;
    let sum = output(Command::new("md5sum").arg(stock.path("image.raw")))?;
    ensure!(vm.shell("md5sum /dev/pmem0")?[..32] == sum[..32]);

    vm.shell(MOUNT)?;
    let before = vm.status()?.promoted_pages;
    hold_and_verify(&mut vm, "/mnt/file", FILE_BYTES)?;
    note!("{} pages came back", vm.status()?.promoted_pages - before);
    vm.expect_peak_within(DRAM)?;

    // The back end goes on through a new pager and a new daemon. It maps RAM anew after a reboot.
    let file = format!("path=/mnt/file,size={}M", FILE_BYTES / MIB);
    let rewrite = format!("{file},data=mixed");
    vm.start_workload(&format!("{FILL} wait write-file:{rewrite} verify"))?;
    vm.send("")?;
    let pager = vm.status()?.pager_pid.context("there is no pager")?;
    daemon.kill(pager)?;
    let replaced = |pid: Option<u32>| pid.is_some_and(|pid| pid != pager);
    daemon.meter(&vm.await_status("a new pager", |status| replaced(status.pager_pid))?)?;
    daemon.end(Signal::SIGKILL)?;
    daemon.restart()?;
    vm.await_intact()?;
    vm.reboot()?;
    vm.shell(MOUNT)?;
    vm.send(&format!(
        "bellows-workload {FILL} verify-file:{rewrite} verify"
    ))?;
    vm.await_intact()?;

    // What the host has is what the guest wrote, with no page of zeros for one that was evicted.
    let mut pages = 0;
    let written = File::open(stock.path("shared/file"))?;
    for_each_page(&written, |_, page: &mut [u8; PAGE_LEN]| {
        pages += usize::from(page.starts_with(b"BELLOWSF"));
        Ok(())
    })?;
    ensure!((pages * PAGE_LEN) as u64 == FILE_BYTES);
    power_off(host, child, vm)?;
    back_end.finish();
    daemon.finish()
}

pub fn a_back_end_is_attached_or_refused_by_name(host: &Host) -> Result<()> {
    let program = installed("virtiofsd")?;
    let stock = kata_stock(host)?
        .with("-device pcie-root-port,id=good,chassis=1 -device pcie-root-port,id=bad,chassis=2");
    let (daemon, stranger) = (daemon(host)?, stock.path("stranger"));
    fs::copy(&program, &stranger)?;

    let first = virtiofsd(host, &stock, &stranger, "fs")?;
    let refusal = boot(&daemon, &stock, &[]).err().context("it started")?;
    ensure!(format!("{refusal:#}").contains("stranger"), "{refusal:#}");
    first.finish();
    fs::remove_file(stock.path("fs.sock"))?;

    let mut servers = vec![virtiofsd(host, &stock, &program, "fs")?];
    let (child, mut vm) = boot(&daemon, &stock, &[])?;
    let mut plug = |id: &str, program| {
        servers.push(virtiofsd(host, &stock, program, id)?);
        let address = json!({"type": "unix", "data": {"path": format!("{id}.sock")}});
        let socket = json!({"type": "socket", "data": {"addr": address, "server": false}});
        stock.qmp("chardev-add", json!({"id": id, "backend": socket}))?;
        let device = json!({
            "driver": "vhost-user-fs-pci", "id": format!("{id}-fs"), "bus": id, "chardev": id,
            "tag": id
        });
        stock.qmp("device_add", device)
    };
    plug("good", &program)?;
    vm.shell("modprobe virtiofs; mkdir /mnt")?;
    vm.shell("until mount -t virtiofs good /mnt 2>&-; do sleep 0.2; done")?;
    let file = "path=/mnt/file,size=32M";
    // Of two devices that come within one look, neither would be unplugged.
    vm.send(&format!(
        "bellows-workload write-file:{file} {FILL} sleep:seconds=2"
    ))?;
    vm.await_intact()?;
    plug("bad", &stranger)?;
    let reason = vm
        .await_status("a refusal", |status| status.reason.is_some())?
        .reason;
    let is_named = |it: &String| it.contains("\"bad-fs\"") && !it.contains("good");
    ensure!(reason.as_ref().is_some_and(is_named), "{reason:?}");
    vm.shell(DROP_CACHES)?;
    vm.send(&format!("bellows-workload verify-file:{file}"))?;
    vm.await_intact()?;
    daemon.wait_for("the device to go", || {
        let devices = stock.qmp("qom-list", json!({"path": "/machine/peripheral"}))?;
        Ok(!devices.to_string().contains("bad-fs"))
    })?;
    power_off(host, child, vm)?;
    servers.into_iter().for_each(Server::finish);
    daemon.finish()
}

pub fn a_wrapped_vm_can_have_the_agent(host: &Host) -> Result<()> {
    let (daemon, stock) = (daemon(host)?, stock(host, "-nodefaults -m 512")?);
    let (child, mut vm) = boot(&daemon, &stock, &["--agent"])?;
    vm.await_status("the agent", |status| status.agent_connected)?;
    power_off(host, child, vm)?;
    daemon.finish()
}
