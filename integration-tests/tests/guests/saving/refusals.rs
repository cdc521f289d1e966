//! What is refused, and that a refusal changes nothing.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{FileExt, symlink};
use std::process::Stdio;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Host, MIB, RESERVED_PER_VM, raw_terminal, spawn_tied};

use super::site::{Operate, SMALL, Site};
use crate::selling::books;

pub fn a_file_that_is_unsound_or_stale_is_refused_with_the_cause(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, disk) = (site.daemon()?, site.disk("vm.img")?);
    let (file, bad) = (site.path("vm.snap"), site.path("bad.snap"));
    drop(daemon.boot_small(&[&disk], SMALL)?);
    daemon.run(&format!("snapshot vm {file} --stop"))?;
    daemon.refuses(&format!("snapshot vm {bad}"), "it is not running")?;
    daemon.run("rm vm")?;
    daemon.run("block create pool --dram 144M")?;
    let (whole, before) = (fs::read(&file)?, books(daemon.api())?);
    let refuse = |file: &str, words: &str| -> Result<()> {
        daemon.refuses(&format!("restore {file}"), words)?;
        daemon.refuses(&format!("clone {file} --count 2 --block pool"), words)?;
        ensure!(books(daemon.api())? == before && daemon.vmms()?.is_empty());
        ensure!(site.files(".img")? == ["vm.img"]);
        Ok(())
    };
    let flipped = |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 0x40;
        bytes
    };
    for (bytes, words) in [
        (Vec::new(), "not a Bellows snapshot"),
        (whole[..whole.len() - 1].to_vec(), "cut short"),
        (flipped(8), "format version 65"),
        (flipped(whole.len() / 2), "damaged"),
        (flipped(whole.len() - 90), "damaged"),
    ] {
        fs::write(&bad, bytes)?;
        refuse(&bad, words)?;
    }
    refuse(&site.path("absent"), "No such file")?;
    refuse(&site.path(""), "not a file")?;
    daemon.refuses(&format!("restore {file} --dram 4K"), "below the minimum")?;
    daemon.refuses(&format!("restore {file} --dram 1G"), "for sale")?;
    daemon.refuses(&format!("restore {file} --net user"), "0, not 1")?;

    (File::options().write(true).open(&disk)?).write_all_at(b"changed", 0)?;
    refuse(&file, &format!("disk {disk:?} has changed"))?;
    daemon.run(&format!("restore {file} --force"))?;
    daemon.expect_intact("vm")?;
    daemon.finish()
}

pub fn a_snapshot_replaces_nothing_that_a_vm_needs(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, disk, link) = (site.daemon()?, site.disk("vm.img")?, site.path("link"));
    drop(daemon.boot_small(&[&disk], SMALL)?);
    symlink(&disk, &link)?;
    let record = daemon.state_dir().join("vms/vm.json").display().to_string();
    for (file, words) in [
        (disk.clone(), "a disk or a kernel of VM \"vm\""),
        (link, "regular file"),
        (site.path(""), "regular file"),
        (site.path("absent/"), "folder"),
        (site.path("absent/vm.snap"), "No such file"),
        (record, "state directory"),
    ] {
        daemon.refuses(&format!("snapshot vm {file}"), words)?;
    }
    ensure!(site.files("")? == ["link", "token", "vm.img"]);
    ensure!(fs::metadata(&disk)?.len() == 4 * MIB);
    let mut relative = daemon.prepare("snapshot vm vm.snap");
    ensure!(
        relative
            .current_dir(site.path(""))
            .output()?
            .status
            .success()
    );
    ensure!(site.files(".snap")? == ["vm.snap"]);
    daemon.expect_intact("vm")?;
    daemon.finish()
}

pub fn clones_come_all_or_not_at_all(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let daemon = site.daemon_with(144 * MIB + 3 * RESERVED_PER_VM, "")?;
    let (disk, file) = (site.disk("vm.img")?, site.path("vm.snap"));
    drop(daemon.boot_small(&[&disk], SMALL)?);
    daemon.run(&format!("snapshot vm {file} --stop"))?;
    daemon.run("block create pool --dram 144M")?;
    let (before, clone) = (books(daemon.api())?, format!("clone {file} --block pool"));
    let expect_none = || -> Result<()> {
        ensure!(books(daemon.api())? == before && daemon.vmms()?.is_empty());
        ensure!(site.files("")? == ["token", "vm.img", "vm.snap"]);
        Ok(())
    };
    for (flags, words) in [
        ("--count 4".to_owned(), "for sale"),
        ("--count 0".to_owned(), "1 to 256"),
        ("--count 257".to_owned(), "1 to 256"),
        (format!("--name {}", "n".repeat(62)), "up to 63"),
    ] {
        daemon.refuses(&format!("{clone} {flags}"), words)?;
        expect_none()?;
    }

    // The last one's disk goes after the others have been launched.
    daemon.restart_failing("clone.launching=2*off->sleep(1000)")?;
    let mut command = daemon.prepare(&format!("{clone} --count 3"));
    let mut cloning = spawn_tied(command.stderr(Stdio::null()))?;
    daemon.wait_for("the last launch", || {
        Ok(daemon
            .transfers()?
            .get(2)
            .is_some_and(|it| it["step"] == "launching"))
    })?;
    daemon.expect_state("vm-1", "paused")?;
    fs::remove_file(site.path("vm-3-vm.img"))?;
    ensure!(!cloning.wait()?.success());
    expect_none()?;
    daemon.finish()
}

pub fn a_transfer_shows_its_progress_and_has_its_vm_to_itself(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, file) = (site.daemon()?, site.path("vm.snap"));
    daemon.restart_failing("snapshot.copying=sleep(2500)")?;
    drop(daemon.boot_small(&[], SMALL)?);
    let (mut screen, terminal) = raw_terminal()?;
    let mut command = daemon.prepare(&format!("snapshot vm {file}"));
    let mut saving = spawn_tied(command.env("TERM", "xterm").stderr(terminal))?;
    drop(command);
    daemon.wait_for("the transfer", || Ok(!daemon.transfers()?.is_empty()))?;
    for other in ["suspend", "stop", "reboot", "pause", "start"] {
        daemon.refuses(
            &format!("{other} vm"),
            "the snapshot of VM \"vm\" is under way",
        )?;
    }
    daemon.run("rm vm")?;
    ensure!(!saving.wait()?.success() && site.files(".snap")?.is_empty());
    let mut shown = Vec::new();
    // A terminal ends with an error.
    let _ = screen.read_to_end(&mut shown);
    let shown = String::from_utf8_lossy(&shown);
    ensure!(
        shown.contains("vm: copying") && shown.contains("being deleted"),
        "{shown:?}"
    );
    ensure!(daemon.transfers()?.is_empty());
    daemon.finish()
}
