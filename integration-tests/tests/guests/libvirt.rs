//! What an operator does to a libvirt domain.

use std::fs;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Host, MIB, mib, note, status_field};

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
    vm.start_workload("--seed 6 fill:size=160M wait verify")?;
    vm.finish_workload()?;
    vm.expect_no_oom_kill()?;
    ensure!(vm.status()?.reboots == 1);
    vm.expect_peak_within(DRAM)?;

    destroy(&libvirtd, &daemon)?;
    drop(vm);
    libvirtd.finish();
    daemon.finish()
}
