//! A snapshot gives back every byte, however its pages were kept and whoever shares them.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Guest, Host, MIB, mib, note, number};
use bellows_workload::Event;
use serde_json::json;

use super::site::{Operate, Site};

const DRAM: u64 = 64 * MIB;
pub const WRITING: &str = "run:access=uniform,writes=50,seconds=3";

pub fn a_guest_that_writes_is_restored_whole_in_less_dram(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, file) = (site.daemon()?, site.path("vm.snap"));
    let request = json!({"name": "vm", "memory": "256M", "dram": DRAM, "labels": {"a": "b"}});
    let steps = format!("fill:size=112M,data=mixed wait {WRITING} wait verify wait verify");
    let mut vm = daemon.boot_bare(request, &steps)?;
    vm.await_status("pages of every kind", |it| {
        it.balloon_bytes > 32 * MIB && it.spilled_bytes > 0 && it.compressed_bytes > 0
    })?;
    vm.send("")?;
    vm.next_record()?;
    let saved = (daemon.api()).post("/v1/vms/vm/snapshot", &json!({"file": file}))?;
    note!("{saved}");
    let written = fs::metadata(&file)?;
    ensure!(written.mode() & 0o777 == 0o600 && written.len() == number(&saved, "file_bytes")?);
    // Half of the data does not compress. The rest of its memory takes no room.
    ensure!((56 * MIB..100 * MIB).contains(&written.len()));
    vm.await_event(Event::Waiting)?;
    vm.advance()?;
    vm.expect_peak_within(DRAM)?;
    drop(vm);
    daemon.run("rm vm")?;

    daemon.run(&format!("restore {file} --dram 48M"))?;
    ensure!(daemon.expect_state("vm", "running")?["labels"] == json!({"a": "b"}));
    let mut vm = daemon.resumed("vm", Guest::Bare)?;
    vm.await_event(Event::Waiting)?;
    vm.advance()?;
    ensure!(vm.status()?.dram_bytes == 48 * MIB);
    vm.expect_peak_within(48 * MIB)?;
    drop(vm);
    daemon.finish()
}

pub fn a_restored_vm_outlives_its_pager_its_daemon_and_its_file(host: &Host) -> Result<()> {
    let site = Site::new(host)?;
    let (daemon, file) = (site.daemon()?, site.path("vm.snap"));
    let request = json!({"name": "vm", "memory": "256M", "dram": DRAM});
    drop(daemon.boot_bare(request, "fill:size=128M wait verify")?);
    daemon.run("pause vm")?;
    daemon.run(&format!("snapshot vm {file} --stop"))?;
    daemon.expect_state("vm", "stopped")?;
    daemon.refuses(&format!("restore {file}"), "give another name")?;
    daemon.run(&format!("restore {file} --name again"))?;
    ensure!(daemon.expect_state("again", "paused")?["reason"] == "paused on request");
    daemon.run("resume again")?;
    fs::remove_file(&file)?;

    let mut vm = daemon.resumed("again", Guest::Bare)?;
    let pager = vm.status()?.pager_pid.context("there is no pager")?;
    daemon.kill(pager)?;
    vm.await_status("a new pager", |it| {
        it.pager_pid.is_some_and(|it| it != pager)
    })?;
    daemon.kill_and_restart()?;
    vm.await_status("pages that are only in the file", |it| {
        it.snapshot_bytes > 32 * MIB
    })?;
    // Its own snapshot has those pages too.
    daemon.run(&format!("snapshot again {file}"))?;
    daemon.expect_intact("again")?;
    drop(vm);
    daemon.run(&format!("restore {file} --name third"))?;
    daemon.expect_intact("third")?;
    daemon.finish()
}

pub fn clones_share_their_snapshot_and_diverge(host: &Host) -> Result<()> {
    const BLOCK: u64 = 128 * MIB;
    let site = Site::new(host)?;
    let (daemon, file) = (site.daemon()?, site.path("vm.snap"));
    let (own, shared) = (site.disk("own.img")?, site.disk("shared.img")?);
    (fs::File::options().write(true).open(&own)?).write_all_at(b"the original's", MIB)?;
    let disks = [own.clone(), format!("{shared},readonly=on")];
    let request = json!({"name": "vm", "memory": "128M", "dram": DRAM, "disks": disks});
    let steps = "fill:size=64M wait verify wait rewrite:data=numbers wait verify";
    drop(daemon.boot_bare(request, steps)?);
    daemon.run(&format!("snapshot vm {file} --stop"))?;
    daemon.run(&format!("block create pool --dram {}M", BLOCK / MIB))?;
    daemon.run(&format!("clone {file} --count 2 --block pool"))?;
    daemon.run(&format!("clone {file} --count 1 --block pool"))?;
    let names = ["vm-1", "vm-2", "vm-3"];
    let clones = names.map(|name| daemon.resumed(name, Guest::Bare));
    let mut clones = clones.into_iter().collect::<Result<Vec<_>>>()?;

    // By the kernel's count the block has one copy of the file, and not three.
    let file_bytes = fs::metadata(&file)?.len();
    clones[0].await_status("a third of the file", |it| {
        3 * it.shared_bytes >= file_bytes * 9 / 10
    })?;
    let kernel = clones[0].block_reading()?;
    note!(
        "{} in all, for a file of {}",
        mib(kernel.total()),
        mib(file_bytes)
    );
    ensure!(
        (file_bytes * 9 / 10..file_bytes + MIB).contains(&kernel.shared),
        "{kernel:?}"
    );
    ensure!(kernel.total() < 2 * file_bytes, "{kernel:?}");
    for clone in &mut clones {
        ensure!(clone.status()?.snapshot_bytes > 60 * MIB);
        clone.advance()?;
    }
    let kernel = clones[0].block_reading()?;
    note!(
        "after reading it all: {} shared of {} compressed",
        mib(kernel.shared),
        mib(kernel.arena)
    );

    // One writes every page, which the others must not see.
    clones[0].advance()?;
    clones[0].expect_peak_within(BLOCK)?;
    clones[1].advance()?;
    clones[0].finish_workload()?;
    drop(clones);

    let copies = names.map(|name| format!("{name}-own.img"));
    ensure!(site.files(".img")?[2..] == copies);
    ensure!(fs::read(site.path(&copies[1]))? == fs::read(&own)?);
    let definition = daemon.api().get("/v1/vms/vm-2/definition")?["disks"].to_string();
    ensure!(
        definition.contains(&copies[1]) && definition.contains(&shared),
        "{definition}"
    );
    daemon.kill_and_restart()?;
    daemon.run("rm vm-1 vm-2 vm-3 vm")?;
    ensure!(site.files(".img")? == ["own.img", "shared.img"]);
    daemon.finish()
}
