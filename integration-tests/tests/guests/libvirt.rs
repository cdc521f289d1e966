//! Debian's libvirtd and virsh, with Bellows as a domain's emulator and QEMU not running as root.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{chown, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, RESERVED_PER_VM, Server, Tenant, Vm, installed, isolate,
    linux_cmdline, mib, note, output, scratch, status_field,
};
use serde_json::json;

const SAMPLE: &str = include_str!("../../../deploy/libvirt/domain.xml");
const DRAM: u64 = 128 * MIB;
/// The user and the group that guests run as.
const QEMU_ID: u32 = 64055;
const SETTINGS: &str = r#"
security_driver = "none"
stdio_handler = "file"
cgroup_controllers = []
"#;

fn virsh(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("timeout");
    command.args(["300", "virsh", "--quiet", "--connect", "qemu:///system"]);
    Ok(output(command.args(arguments))?.trim().to_owned())
}

/// Starts libvirtd with the files and the user that its system package would have made.
fn start_libvirtd(host: &Host, dir: &Path) -> Result<Server> {
    let program = installed("libvirtd")?;
    isolate(&["/run", "/var/lib", "/var/log", "/var/cache", "/etc/libvirt"])?;
    fs::write("/etc/libvirt/qemu.conf", SETTINGS)?;
    let bind = |ours: &Path, real: &str| {
        output(
            Command::new("mount")
                .args(["--no-mtab", "--bind"])
                .arg(ours)
                .arg(real),
        )
    };
    for (file, rest) in [
        ("passwd", ":64055::/nonexistent:/bin/false"),
        ("group", ":"),
    ] {
        let (real, copy) = (format!("/etc/{file}"), dir.join(file));
        let known = fs::read_to_string(&real)?;
        fs::write(&copy, format!("libvirt-qemu:x:{QEMU_ID}{rest}\n{known}"))?;
        bind(&copy, &real)?;
    }
    // With a KVM that only root may open, libvirt would probe QEMU again at every step.
    fs::create_dir("/run/dev")?;
    let devices = ["null", "zero", "full", "random", "urandom"];
    output(
        Command::new("cp")
            .arg("-a")
            .args(devices)
            .arg("/run/dev")
            .current_dir("/dev"),
    )?;
    let mounts = fs::read_to_string("/proc/thread-self/mounts")?;
    let paths = mounts
        .lines()
        .rev()
        .filter_map(|line| line.split(' ').nth(1));
    for path in paths.filter(|path| path.starts_with("/dev/")) {
        output(Command::new("umount").args(["--no-mtab", "--lazy", path]))?;
    }
    bind("/run/dev".as_ref(), "/dev")?;
    let server = Server::start(&mut Command::new(program), &dir.join("libvirtd.log"))?;
    host.wait_for("libvirtd", || {
        Ok(Path::new("/run/libvirt/libvirt-sock").exists())
    })?;
    Ok(server)
}

/// The sample domain, on this machine's files.
fn domain(host: &Host, daemon: &Daemon, dir: &Path) -> Result<String> {
    let image = bellows_images::default_image()?;
    fs::copy(image.kernel, dir.join("vmlinuz"))?;
    fs::copy(image.initrd, dir.join("initrd.img"))?;
    fs::copy(host.binary(), dir.join("bellows"))?;
    symlink("bellows", dir.join("bellows-qemu"))?;
    let (dir, socket) = (dir.display(), daemon.socket());
    let serial =
        format!("<serial type='unix'><source mode='connect' path='{dir}/serial'/></serial>");
    let purchase = format!(
        "value='128M'/><qemu:env name='BELLOWS_SOCKET' value='{}'/>",
        socket.display()
    );
    let changes = [
        ("type='kvm'", "type='qemu'".to_owned()),
        (">1024<", ">384<".to_owned()),
        ("/var/lib/libvirt/boot", dir.to_string()),
        ("/usr/bin", dir.to_string()),
        ("console=ttyS0", linux_cmdline()),
        ("<serial type='pty'/>", serial),
        ("value='256M'/>", purchase),
    ];
    changes
        .into_iter()
        .try_fold(SAMPLE.to_owned(), |xml, (from, to)| {
            ensure!(xml.contains(from), "the sample has no {from}");
            Ok(xml.replace(from, &to))
        })
}

pub fn a_domain_lives_its_whole_life_within_its_dram(host: &Host) -> Result<()> {
    let dir = scratch()?;
    let file = |name| dir.path().join(name).to_string_lossy().into_owned();
    // There is room for one VM, so each start needs the last to have given its DRAM back.
    let config = format!("wrap_group = \"{QEMU_ID}\"");
    let daemon = Daemon::start(host, DRAM + RESERVED_PER_VM, &config)?;
    let xml = domain(host, &daemon, dir.path())?;
    let libvirtd = start_libvirtd(host, dir.path())?;
    let serial = UnixListener::bind(file("serial"))?;
    chown(file("serial"), Some(QEMU_ID), None)?;
    serial.set_nonblocking(true)?;
    let follow = || -> Result<Vm<Tenant>> {
        let mut console = None;
        host.wait_for("QEMU to open its serial port", || {
            console = serial.accept().ok();
            Ok(console.is_some())
        })?;
        let (console, _) = console.expect("it was awaited");
        daemon.follow("web", File::from(OwnedFd::from(console)), Guest::Linux)
    };
    let define = |xml: &str| {
        fs::write(file("domain.xml"), xml)?;
        virsh(&["define", &file("domain.xml")])
    };

    define(&xml.replace("BELLOWS_DRAM", "MISSPELT"))?;
    let refusal = virsh(&["start", "web"])
        .err()
        .context("it started with no purchase")?;
    ensure!(refusal.to_string().contains("BELLOWS_DRAM"), "{refusal}");
    virsh(&["undefine", "web"])?;

    define(&xml)?;
    virsh(&["start", "web"])?;
    let mut vm = follow()?;
    vm.await_boot()?;
    vm.start_workload("--seed 5 fill:size=160M wait verify")?;
    let status = vm.settle()?;
    ensure!(status.dram_bytes == DRAM && status.compressed_original_bytes > 160 * MIB - DRAM);
    let vmm = status.vmm_pid.context("there is no VMM")?;
    ensure!(status_field(vmm, "Uid:") == Some(QEMU_ID.into()));
    ensure!(fs::read_to_string("/run/libvirt/qemu/web.pid")?.trim() == vmm.to_string());

    virsh(&["suspend", "web"])?;
    vm.await_status("the pause", |status| status.state == "paused")?;
    ensure!(vm.settle()?.state == "paused" && virsh(&["domstate", "web"])? == "paused");
    virsh(&["resume", "web"])?;
    vm.await_status("the guest to run", |status| status.state == "running")?;

    virsh(&["save", "web", &file("saved")])?;
    let saved = fs::metadata(file("saved"))?.len();
    note!("saved {}", mib(saved));
    ensure!(saved > 160 * MIB);
    daemon.expect_peak_within(status.pager_pid.context("there is no pager")?, DRAM)?;
    drop(vm);
    // The meter has to be there before the guest's memory is.
    let mut vm = std::thread::scope(|scope| {
        let restore = scope.spawn(|| virsh(&["restore", &file("saved")]));
        let vm = follow();
        restore.join().expect("it does not panic").and(vm)
    })?;
    vm.finish_workload()?;
    ensure!(vm.settle()?.vmm_pid != Some(vmm));

    // libvirt presses the power button, and resets the machine once the guest has powered off.
    virsh(&["reboot", "web"])?;
    vm.send("poweroff -f")?;
    vm.await_boot()?;
    vm.start_workload("--seed 6 fill:size=160M wait verify")?;
    vm.finish_workload()?;
    vm.expect_no_oom_kill()?;
    ensure!(vm.status()?.reboots == 1);
    vm.expect_peak_within(DRAM)?;

    virsh(&["destroy", "web"])?;
    daemon.wait_for("the VM to leave", || {
        Ok(daemon.api().get("/v1/vms")? == json!([]))
    })?;
    drop(vm);
    libvirtd.finish();
    daemon.finish()
}
