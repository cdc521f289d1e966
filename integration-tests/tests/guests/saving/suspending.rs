//! A VM that gives back its DRAM, and goes on later.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Guest, Host};
use serde_json::{Value, json};

use super::site::{Operate, SMALL, Site};

pub fn a_suspended_vm_holds_no_dram_and_goes_on(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, disk, seed) = (site.daemon()?, site.disk("vm.img")?, site.path("user-data"));
    fs::write(&seed, "#cloud-config\n")?;
    let request = json!({"name": "vm", "memory": "64M", "dram": "36M", "disks": [disk],
        "cloud_init": seed, "autostart": true});
    drop(daemon.boot_bare(request, "fill:size=44M wait verify wait verify")?);
    let file = |name: &str| daemon.state_dir().join("vms").join(name);
    let version = || -> Result<Value> {
        Ok(serde_json::from_slice::<Value>(&fs::read(file("vm.json"))?)?["version"].take())
    };

    ensure!(daemon.run("suspend vm vm")? == "vm: stopped: suspended\n".repeat(2));
    let books = daemon.api().get("/v1/host")?;
    ensure!(books["available_bytes"] == books["dram_bytes"] && daemon.vmms()?.is_empty());
    ensure!(file("vm.snapshot").metadata()?.mode() & 0o777 == 0o600);
    // A daemon that would boot it afresh reads only version 1.
    ensure!(version()? == 2);
    daemon.kill_and_restart()?;
    let status = daemon.expect_state("vm", "stopped")?;
    ensure!(status["suspended"] == true && status["reason"] == "suspended");

    daemon.run("start vm")?;
    ensure!(daemon.expect_state("vm", "running")?["suspended"] == false);
    ensure!(version()? == 1 && !file("vm.snapshot").exists());
    daemon.resumed("vm", Guest::Bare)?.advance()?;

    // After a drain, autostart resumes it. A guest that had booted anew would stop at another wait.
    ensure!(daemon.run("drain")? == "vm: suspended\n");
    daemon.kill_and_restart()?;
    daemon.wait_for("autostart", || {
        Ok(daemon.status("vm")?["state"] == "running")
    })?;
    daemon.expect_intact("vm")?;
    daemon.finish()
}

pub fn a_changed_disk_or_image_needs_force_or_fresh(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, disk) = (site.daemon()?, site.disk("vm.img")?);
    let image = daemon.state_dir().join("vms/vm.snapshot");
    let overwrite =
        |path: &Path| (File::options().write(true).open(path)?).write_all_at(b"changed", 1 << 20);
    let has_booted = || -> Result<bool> {
        Ok((daemon.api().text("/v1/vms/vm/log")?).contains(bellows_images::READY_MARKER))
    };
    drop(daemon.boot_small(&[&disk], SMALL)?);
    daemon.run("suspend vm")?;
    overwrite(disk.as_ref())?;
    daemon.refuses("start vm", &format!("disk {disk:?} has changed"))?;
    daemon.run("start vm --force")?;
    daemon.run("suspend vm")?;
    ensure!(!has_booted()?);

    overwrite(&image)?;
    daemon.refuses("start vm --force", "damaged")?;
    ensure!(daemon.expect_state("vm", "stopped")?["suspended"] == true);
    ensure!(daemon.api().get("/v1/host")?["sold_bytes"] == 0);
    daemon.run("start vm --fresh")?;
    daemon.wait_for("the guest to boot", has_booted)?;
    ensure!(!image.exists());

    daemon.run("suspend vm")?;
    daemon.run("rm vm")?;
    ensure!(!image.exists());
    daemon.finish()
}
