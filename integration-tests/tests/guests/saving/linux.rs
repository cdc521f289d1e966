//! What only Linux can show: its programs' data, its disk, and who it thinks it is.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, Guest, Host, MIB, Tenant, Vm, linux_cmdline, note};
use serde_json::json;

use super::site::{Operate, Site};
use crate::kvm;

const DRAM: u64 = 160 * MIB;
const IDENTITY: &str = "echo $(hostname) $(cat /sys/class/net/eth0/address)";

fn digest(vm: &mut Vm<Tenant<'_>>) -> Result<String> {
    let output = vm.shell("redis-digest")?;
    let digest = output
        .lines()
        .find_map(|it| it.strip_prefix("redis-digest: "));
    let digest = digest.filter(|it| it.len() == 40 && *it != "0".repeat(40));
    Ok(digest
        .with_context(|| format!("{output:?} is no digest of data"))?
        .to_owned())
}

pub fn redis_keeps_its_digest_and_a_clone_is_its_own(host: &Host) -> Result<()> {
    host.require_linux()?;
    let (site, image) = (Site::new(host)?, bellows_images::database_image()?);
    let (a, b) = (site.daemon_with(1024 * MIB, "")?, site.daemon()?);
    let (disk, file) = (site.path("root.img"), site.path("vm.snap"));
    image.copy_disk_to(&disk)?;
    let request = json!({"name": "vm", "memory": "512M", "dram": DRAM, "vmm": host.vmm().name(),
        "kernel": image.kernel, "initrd": image.initrd, "disks": [disk], "net": "user",
        "cmdline": format!("bellows.root=/dev/vda {}", linux_cmdline())});
    a.api().post("/v1/vms", &request)?;
    let mut vm = a.attach("vm", Guest::Linux)?;
    vm.shell("redis-start && redis-load 96 && echo original >/root/note && sync")?;
    let (expected, original) = (digest(&mut vm)?, vm.shell(IDENTITY)?);
    ensure!(vm.status()?.compressed_original_bytes > 16 * MIB);
    note!("{}", a.run(&format!("snapshot vm {file}"))?);
    ensure!(digest(&mut vm)? == expected);
    vm.expect_peak_within(DRAM)?;
    drop(vm);

    let expect_the_same = |daemon: &Daemon| {
        let mut vm = daemon.resumed("vm", Guest::Linux)?;
        ensure!(digest(&mut vm)? == expected && vm.shell(IDENTITY)? == original);
        vm.expect_peak_within(DRAM)
    };
    a.run("suspend vm")?;
    a.run("start vm")?;
    expect_the_same(&a)?;
    note!("{}", a.run(&format!("migrate vm --to {}", b.address()?))?);
    expect_the_same(&b)?;
    b.run(&format!("snapshot vm {file} --stop"))?;

    a.run("block create pool --dram 320M")?;
    a.run(&format!("clone {file} --count 2 --block pool"))?;
    let mut identities = vec![original.clone()];
    for name in ["vm-1", "vm-2"] {
        let mut clone = a.resumed(name, Guest::Linux)?;
        ensure!(digest(&mut clone)? == expected);
        a.wait_for("its own name", || Ok(clone.shell("hostname")? == name))?;
        identities.push(clone.shell(IDENTITY)?);
        clone.shell(&format!("echo {name} >>/root/note"))?;
        ensure!(note_on_disk(&mut clone)? == format!("original\n{name}"));
        clone.expect_peak_within(320 * MIB)?;
    }
    note!("{identities:?}");
    let mut macs: Vec<_> = identities
        .iter()
        .filter_map(|it| it.rsplit(' ').next())
        .collect();
    macs.sort_unstable();
    macs.dedup();
    ensure!(macs.len() == 3);
    a.run("rm vm-1 vm-2")?;

    // The clones have left the original's disk as the snapshot knows it.
    a.run(&format!("restore {file} --name again --dram 128M"))?;
    let mut vm = a.resumed("again", Guest::Linux)?;
    ensure!(digest(&mut vm)? == expected && vm.shell(IDENTITY)? == original);
    ensure!(note_on_disk(&mut vm)? == "original");
    vm.expect_peak_within(128 * MIB)?;
    drop(vm);
    a.finish().and(b.finish())
}

/// It leaves with a program waiting, and reads its disk through the devices that it comes to.
pub fn its_disk_and_its_vcpus_go_on_after_a_move(host: &Host) -> Result<()> {
    const DISK: u64 = 4 * MIB;
    host.require_linux()?;
    let site = Site::new(host)?;
    let (a, b, disk) = (site.daemon()?, site.daemon()?, site.path("vm.img"));
    File::create(&disk)?.set_len(DISK)?;
    let request = json!({"name": "vm", "memory": kvm::MEMORY, "dram": kvm::DRAM, "cpus": 2,
        "vmm": host.vmm().name(), "disks": [disk],
        "cmdline": format!("{} {}", linux_cmdline(), kvm::parameters())});
    a.api().post("/v1/vms", &request)?;
    let mut vm = a.attach("vm", Guest::Linux)?;
    let file = format!("path=/dev/vda,size={}M,data=random", DISK / MIB);
    vm.start_workload(&format!(
        "--seed 7 fill:size=48M wait write-file:{file} wait verify {}",
        kvm::NO_PROGRESS
    ))?;
    ensure!(vm.settle()?.compressed_original_bytes > 0);
    vm.advance()?;
    drop(vm);
    note!("{}", a.run(&format!("migrate vm --to {}", b.address()?))?);

    let mut vm = b.resumed("vm", Guest::Linux)?;
    vm.finish_workload()?;
    ensure!(vm.shell("echo 3 >/proc/sys/vm/drop_caches; nproc")? == "2");
    vm.send(&format!(
        "bellows-workload --seed 7 verify-file:{file} {}",
        kvm::NO_PROGRESS
    ))?;
    vm.await_intact()?;
    vm.expect_peak_within(kvm::DRAM)?;
    drop(vm);
    a.finish().and(b.finish())
}

fn note_on_disk(vm: &mut Vm<Tenant<'_>>) -> Result<String> {
    vm.shell("sync; echo 3 >/proc/sys/vm/drop_caches; cat /root/note")
}
