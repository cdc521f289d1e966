//! A distribution's disk image, as the quick start runs it.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, Host, MIB, installed, output, private_network, scratch};

use crate::lasting::{await_state, cut_power, run};

const DRAM: u64 = 256 * MIB;

/// A writable image on top of the one in the cache.
fn overlay(path: &Path) -> Result<String> {
    let mut create = Command::new(installed("qemu-img")?);
    create.args(["create", "-f", "qcow2", "-F", "qcow2", "-b"]);
    output(create.arg(bellows_images::cloud_image()?).arg(path))?;
    Ok(format!("{},format=qcow2", path.display()))
}

pub fn debian_is_reached_by_ssh_and_lasts(host: &Host) -> Result<()> {
    private_network()?;
    let (dir, program) = (scratch()?, installed("ssh")?);
    let path = |name| dir.path().join(name);
    output(
        Command::new("ssh-keygen")
            .args(["-t", "ed25519", "-N", "", "-f"])
            .arg(path("key")),
    )?;
    let key = fs::read_to_string(path("key.pub"))?;
    fs::write(
        path("user-data"),
        format!("#cloud-config\nssh_authorized_keys:\n  - {key}"),
    )?;
    let mut daemon = Daemon::start_durable(host, 1024 * MIB, "")?;
    // It boots three times, and may be emulated.
    daemon.extend_timeout(host.timeout());
    let ssh = |command: &str| {
        let mut ssh = Command::new(&program);
        ssh.args(["-F", "none", "-p", "2222", "-i"])
            .arg(path("key"));
        let options = [
            "BatchMode=yes",
            "StrictHostKeyChecking=accept-new",
            "ConnectTimeout=20",
            "LogLevel=error",
        ];
        ssh.args(options.map(|it| format!("-o{it}")))
            .arg(format!("-oUserKnownHostsFile={}", path("known").display()));
        output(ssh.args(["debian@127.0.0.1", command]))
    };
    // Each try costs the guest's CPU.
    let await_ssh = || {
        daemon.wait_for("ssh", || {
            thread::sleep(Duration::from_secs(3));
            Ok(ssh("test -e /run/cloud-init/result.json").is_ok())
        })
    };

    let mut create = daemon.command("create");
    create.args("web --memory 1G --dram 256M --autostart --net user,forward=2222:22".split(' '));
    create.args([
        "--net",
        "user,mac=52:54:00:12:34:99",
        "--disk",
        &overlay(&path("web.qcow2"))?,
    ]);
    output(create.arg("--cloud-init").arg(path("user-data")))?;
    fs::remove_file(path("user-data"))?;
    await_ssh()?;
    ensure!(ssh("hostname; cat /sys/class/net/eth1/address")? == "web\n52:54:00:12:34:99\n");
    ensure!(ssh("cat /run/cloud-init/result.json")?.contains(r#""errors": []"#));
    // Only a clean shutdown writes this out.
    let sum = ssh("head -c 8M /dev/urandom | tee kept | sha256sum")?;
    let said = run(&daemon, "stop web --timeout 3600")?;
    ensure!(said.contains("the guest shut down on request"), "{said}");
    ensure!(daemon.api().get("/v1/host")?["sold_bytes"] == 0 && ssh("true").is_err());

    run(&daemon, "start web")?;
    await_ssh()?;
    ensure!(ssh("sha256sum <kept")? == sum);
    cut_power(&daemon)?;
    daemon.restart()?;
    let status = serde_json::from_value(await_state(&daemon, "web", "running")?)?;
    daemon.meter(&status)?;
    await_ssh()?;
    ensure!(ssh("sha256sum <kept")? == sum);
    daemon.expect_peak_within(status.pager_pid.unwrap_or(0), DRAM)?;
    daemon.finish()
}

pub fn it_boots_through_uefi_too(host: &Host) -> Result<()> {
    host.require_linux()?;
    let (dir, daemon) = (scratch()?, Daemon::start(host, 1024 * MIB, "")?);
    let disk = overlay(&dir.path().join("disk"))?;
    run(
        &daemon,
        &format!(
            "create vm --memory 1G --dram 256M --vmm {} --firmware uefi --disk {disk}",
            host.vmm().name()
        ),
    )?;
    let log = || daemon.api().text("/v1/vms/vm/log");
    daemon.wait_for("its root file system", || Ok(log()?.contains("systemd[1]")))?;
    ensure!(log()?.contains("efi: EFI v"));
    daemon.finish()
}
