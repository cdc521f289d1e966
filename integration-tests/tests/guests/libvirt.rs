//! What an operator does to a libvirt domain.

use std::fs;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, Tenant, Vm, mib, note, output, status_field};

use crate::disk;
use crate::libvirtd::{Domain, Libvirtd, QEMU_ID, await_departure, daemon_for_one, destroy};

pub fn a_domain_lives_its_whole_life_within_its_dram(host: &Host) -> Result<()> {
    const DRAM: u64 = 128 * MIB;
    let daemon = daemon_for_one(host, DRAM)?;
    let domain = Domain::linux(host, 384 * MIB, DRAM)?;
    let libvirtd = Libvirtd::isolated(host, &daemon)?;
    let virsh = |arguments: &[&str]| libvirtd.virsh(arguments);

    libvirtd.virsh_with(&["define"], &domain.xml.replace("BELLOWS_DRAM", "MISSPELT"))?;
    let refusal = virsh(&["start", "web"])
        .err()
        .context("it started with no purchase")?;
    ensure!(refusal.to_string().contains("BELLOWS_DRAM"), "{refusal}");
    virsh(&["undefine", "web"])?;

    libvirtd.virsh_with(&["define"], &domain.xml)?;
    let mut vm = domain.follow(&daemon, || virsh(&["start", "web"]))?;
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

    let file = domain.file("saved");
    virsh(&["save", "web", &file])?;
    let saved = fs::metadata(&file)?.len();
    note!("saved {}", mib(saved));
    ensure!(saved > 160 * MIB);
    daemon.expect_peak_within(status.pager_pid.context("there is no pager")?, DRAM)?;
    drop(vm);
    await_departure(&daemon)?;
    let mut vm = domain.follow(&daemon, || virsh(&["restore", &file]))?;
    vm.finish_workload()?;
    ensure!(vm.settle()?.vmm_pid != Some(vmm));

    // libvirt presses the power button, and resets the machine once the guest has powered off.
    virsh(&["reboot", "web"])?;
    vm.send("poweroff -f")?;
    vm.await_boot()?;
    virsh(&["setmem", "--live", "web", "352M"])?;
    vm.await_status("the balloon", |status| status.balloon_bytes >= 32 * MIB)?;
    vm.start_workload("--seed 6 fill:size=160M wait verify")?;
    vm.finish_workload()?;
    ensure!(vm.status()?.balloon_target_bytes >= 32 * MIB);
    vm.expect_no_oom_kill()?;
    ensure!(vm.status()?.reboots == 1);
    vm.expect_peak_within(DRAM)?;

    destroy(&libvirtd, &daemon)?;
    drop(vm);
    libvirtd.finish();
    daemon.finish()
}

pub fn a_numa_domain_is_given_a_dimm_saved_and_migrated(host: &Host) -> Result<()> {
    const MEMORY: u64 = 256 * MIB;
    const DIMM: u64 = 256 * MIB;
    const DRAM: u64 = 160 * MIB;
    const DISK: u64 = 16 * MIB;
    /// More than the guest has without its DIMM.
    const FILL: u64 = 288 * MIB;
    // One file is in the guest's RAM from before the DIMM, and one is read from the disk each time.
    let in_ram = "path=/tmp/early,size=48M";
    let on_disk = format!("path=/dev/vda,size={}M", DISK / MIB);

    host.require_pin_test()?;
    let (here, there) = (daemon_for_one(host, DRAM)?, daemon_for_one(host, DRAM)?);
    let mut domain = Domain::linux(host, MEMORY, DRAM)?;
    domain.make_numa()?;
    domain.use_default_balloon()?;
    let image = domain.add_direct_disk(DISK)?;
    let source = Libvirtd::isolated(host, &here)?;
    let destination = Libvirtd::isolated(host, &there)?;

    source.virsh_with(&["define"], &domain.xml)?;
    let mut vm = domain.follow(&here, || source.virsh(&["start", "web"]))?;
    vm.await_boot()?;
    ensure!(vm.shell("cat /sys/devices/system/node/online")? == "0-1");
    vm.send(&format!("bellows-workload --seed 8 write-file:{in_ram}"))?;
    vm.await_intact()?;

    source.attach_dimm(DIMM)?;
    here.wait_for("the guest to take its DIMM", || {
        let total = vm.shell("awk '/MemTotal/ { print $2 }' /proc/meminfo")?;
        Ok(total.parse::<u64>()? * 1024 > MEMORY / 2 + DIMM)
    })?;
    vm.start_workload(&format!(
        "--seed 8 fill:size={}M write-file:{on_disk} wait verify wait \
         run:access=uniform,writes=50,seconds=6 wait verify verify-file:{in_ram}",
        FILL / MIB
    ))?;
    let pager = expect_all_paged(&mut vm, FILL)?;
    let live = domain.file("live.xml");
    fs::write(&live, source.virsh(&["dumpxml", "web"])?)?;
    output(here.command("wrap").args(["--check", &live]))?;

    let file = domain.file("saved");
    source.virsh(&["save", "web", &file])?;
    here.expect_peak_within(pager, DRAM)?;
    drop(vm);
    await_departure(&here)?;
    let mut vm = domain.follow(&here, || source.virsh(&["restore", &file]))?;
    fs::remove_file(file)?;
    vm.advance()?;
    let pager = expect_all_paged(&mut vm, FILL)?;

    // The guest is rewriting its memory as the migration starts. Both hosts have the one disk,
    // which libvirt cannot tell, and so calls unsafe.
    vm.send("")?;
    let (uri, stream) = (destination.uri(), domain.socket_for_qemu("migration")?);
    let migrate = ["migrate", "--live", "--unsafe", "web", &uri, &stream];
    let mut moved = domain.follow(&there, || source.virsh(&migrate))?;
    here.expect_peak_within(pager, DRAM)?;
    drop(vm);
    await_departure(&here)?;
    ensure!(destination.virsh(&["domstate", "web"])? == "running");

    // The line is kept for the `wait`, whether or not the guest has come to it.
    moved.finish_workload()?;
    moved.send(&format!("bellows-workload --seed 8 verify-file:{on_disk}"))?;
    moved.await_intact()?;
    disk::expect_written(&image, 8, DISK)?;
    moved.expect_no_oom_kill()?;
    moved.expect_peak_within(DRAM)?;

    destroy(&destination, &there)?;
    drop(moved);
    source.finish();
    destination.finish();
    here.finish()?;
    there.finish()
}

/// libvirt makes virtiofsd's socket itself, and runs it as another user than QEMU.
pub fn a_domain_shares_a_folder_while_it_is_paged(host: &Host) -> Result<()> {
    const DRAM: u64 = 96 * MIB;
    const FILE: u64 = 128 * MIB;
    host.require_pin_test()?;
    let daemon = daemon_for_one(host, DRAM)?;
    let mut domain = Domain::linux(host, 384 * MIB, DRAM)?;
    let folder = domain.share_folder()?;
    let libvirtd = Libvirtd::isolated(host, &daemon)?;
    libvirtd.virsh_with(&["define"], &domain.xml)?;
    let mut vm = domain.follow(&daemon, || libvirtd.virsh(&["start", "web"]))?;
    vm.await_boot()?;

    // A new mount has nothing cached.
    let file = format!("path=/mnt/file,size={}M", FILE / MIB);
    for step in ["write-file", "verify-file"] {
        vm.shell("modprobe virtiofs; mkdir -p /mnt; mount -t virtiofs shared /mnt")?;
        vm.send(&format!(
            "bellows-workload --seed 9 {step}:{file} && umount /mnt"
        ))?;
        vm.await_intact()?;
    }
    disk::expect_written(&folder.join("file"), 9, FILE)?;
    ensure!(vm.status()?.compressed_page_accesses > 0);
    vm.expect_peak_within(DRAM)?;

    destroy(&libvirtd, &daemon)?;
    drop(vm);
    libvirtd.finish();
    daemon.finish()
}

/// Checks that the pager has `bytes` of the guest's memory or more, and returns that pager.
fn expect_all_paged(vm: &mut Vm<Tenant>, bytes: u64) -> Result<u32> {
    let status = vm.status()?;
    let paged = status.resident_bytes + status.compressed_original_bytes + status.spilled_bytes;
    ensure!(paged >= bytes, "the pager has only {}", mib(paged));
    status.pager_pid.context("there is no pager")
}
