//! A libvirt domain under AppArmor. This loads profiles and turns on swap, so it runs only in the lab.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Cgroup, Daemon, GRACE, Host, MIB, output, swap_device};
use bellows_workload::Event;
use nix::sys::signal::Signal;

use crate::libvirtd::{Domain, Libvirtd, daemon_for_one, destroy};
use crate::swap::Swap;

const RULES: &str = include_str!("../../../deploy/apparmor/bellows");
const POSTINST: &str = include_str!("../../../deploy/debian/postinst.sh");
const MEMORY: u64 = 128 * MIB;
const DRAM: u64 = 40 * MIB;
const DIMM: u64 = 32 * MIB;
/// It reaches into the second cell.
const FILL: u64 = 72 * MIB;

pub fn a_domain_is_paged_under_apparmor_and_nothing_is_swapped(host: &Host) -> Result<()> {
    let swap = Swap::turn_on(&swap_device().context("this is not the lab")?)?;
    enforce_libvirts_profiles()?;
    symlink("bellows", "/usr/bin/bellows-qemu")?;
    let daemon = daemon_for_one(host, DRAM)?;
    let libvirtd = Libvirtd::confining(host, &daemon)?;
    let steps = format!("fill:size={}M wait verify wait", FILL / MIB);
    let mut domain = Domain::bare(&steps, MEMORY, DRAM)?;
    domain.make_numa()?;
    // Polling a balloon that Bellows may steer would take much of the lab's only CPU.
    domain.use_default_balloon()?;
    libvirtd.virsh_with(&["define"], &domain.xml)?;

    // This also shows that a denial would be seen.
    let refusal = libvirtd.virsh(&["start", "web"]).err();
    let refusal = refusal.context("it started without Bellows' rules")?;
    let denials = take_denials()?;
    ensure!(
        denials
            .iter()
            .any(|line| line.contains("name=\"/usr/bin/bellows\"")),
        "{refusal}: {denials:#?}"
    );

    install_rules()?;
    let (outcome, denials) = (run_confined(&libvirtd, &daemon, &domain), take_denials()?);
    ensure!(denials.is_empty(), "{denials:#?}, and {outcome:?}");
    outcome?;
    swap.expect_unused()?;
    libvirtd.finish();
    daemon.finish()
}

fn run_confined(libvirtd: &Libvirtd, daemon: &Daemon, domain: &Domain) -> Result<()> {
    let mut vm = domain.follow(daemon, || libvirtd.virsh(&["start", "web"]))?;
    vm.await_event(Event::Waiting)?;
    let status = vm.status()?;
    let vmm = status.vmm_pid.context("there is no VMM")?;
    let label = fs::read_to_string(format!("/proc/{vmm}/attr/current"))?;
    let uuid = libvirtd.virsh(&["domuuid", "web"])?;
    ensure!(label.trim() == format!("libvirt-{uuid} (enforce)"), label);
    ensure!(status.compressed_original_bytes > FILL - DRAM - GRACE);
    ensure!(status.tracking == "writes");
    libvirtd.attach_dimm(DIMM)?;
    vm.expect_peak_within(DRAM)?;

    // The manual's way to get read tracking back. Without systemd, this is libvirt's machine.slice.
    Cgroup::new("/sys/fs/cgroup/machine".as_ref()).write("memory.swap.max", 0)?;
    daemon.end(Signal::SIGTERM)?;
    daemon.restart()?;
    output(&mut daemon.command("upgrade"))?;
    let moved = vm.await_status("a new pager", |now| now.pager_pid != status.pager_pid)?;
    daemon.meter(&moved)?;
    vm.advance()?;
    let status = vm.status()?;
    ensure!(status.tracking == "reads_and_writes" && status.compressed_page_accesses > 0);
    vm.expect_peak_within(DRAM)?;
    destroy(libvirtd, daemon)
}

/// Does what booting a Debian host would.
fn enforce_libvirts_profiles() -> Result<()> {
    let mount = |arguments: &[&str]| output(Command::new("mount").args(arguments));
    // The lab's commands run in a chroot, and AppArmor goes by paths from the real root.
    mount(&["-o", "move", "/", "/proc/1/root"])?;
    mount(&["-t", "securityfs", "none", "/sys/kernel/security"])?;
    fs::set_permissions("/dev/kvm", Permissions::from_mode(0o666))?;
    fs::write("/proc/sys/kernel/printk_ratelimit", "0")?;
    let folder = Path::new("/etc/apparmor.d");
    fs::create_dir_all(folder.join("local/abstractions"))?;
    fs::write(folder.join("local/abstractions/libvirt-qemu"), "")?;
    for profile in ["usr.sbin.libvirtd", "usr.lib.libvirt.virt-aa-helper"] {
        fs::write(folder.join("local").join(profile), "")?;
        output(Command::new("/sbin/apparmor_parser").arg(folder.join(profile)))?;
    }
    Ok(())
}

/// Does what installing the package would.
fn install_rules() -> Result<()> {
    let folder = Path::new("/etc/apparmor.d/abstractions/libvirt-qemu.d");
    fs::create_dir_all(folder)?;
    fs::write(folder.join("bellows"), RULES)?;
    output(Command::new("sh").args(["-c", POSTINST, "postinst", "configure"])).map(drop)
}

/// What AppArmor has denied since the last call.
fn take_denials() -> Result<Vec<String>> {
    let log = output(Command::new("dmesg").arg("-c"))?;
    let denials = log
        .lines()
        .filter(|line| line.contains("apparmor=\"DENIED\""));
    Ok(denials.map(str::to_owned).collect())
}
