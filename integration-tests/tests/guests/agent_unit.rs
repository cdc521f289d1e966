//! The agent's systemd unit, in a guest that runs the host's systemd.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use bellows_images::{Initramfs, Kernel};
use bellows_integration_tests::{Host, MIB, installed, output};

const UNIT: &str = include_str!("../../../guest-tools/agent/bellows-guest.service");
const SESSION: &str = "[Unit]\nWants=bellows-guest.service\nAfter=bellows-guest.service\n\
    [Service]\nExecStart=/etc/session\nStandardInput=tty\nTTYPath=/dev/ttyS0\n";
/// systemd would hide the session's command under a `/run` of its own.
const INIT: &str = "#!/bin/sh
mv /run/command /tmp; mount -t tmpfs tmpfs /run; mv /tmp/command /run
mkdir -p /usr/local/bin /var/tmp; cp /bin/bellows-guest /usr/local/bin
exec /lib/systemd/systemd --unit=session.service --show-status=no --log-target=kmsg
";

/// Adds one of the host's programs with its libraries.
fn with_program(recipe: Initramfs, program: &str) -> Result<Initramfs> {
    let needs = output(Command::new("ldd").arg(program))?;
    let libraries = needs
        .split_whitespace()
        .filter(|word| word.starts_with('/'));
    (libraries.chain([program])).try_fold(recipe, |recipe, path| {
        Ok(recipe.file(path, 0o755, fs::read(path)?))
    })
}

pub fn it_outwaits_a_port_that_comes_late(host: &Host) -> Result<()> {
    ensure!(!is_restarted(host, UNIT)?, "its sandbox forbids the port");
    Ok(())
}

/// The released unit names the port, and gives up on status 2.
pub fn an_older_unit_gets_to_start_the_agent_again(host: &Host) -> Result<()> {
    let unit = UNIT.replace(
        "/dev/char/229:0 rw",
        "/dev/hvc0 rw\nRestartPreventExitStatus=2",
    );
    ensure!(is_restarted(host, &unit)?, "its sandbox allows the port");
    Ok(())
}

/// Starts `unit`, then loads the port's driver. Returns whether the agent that connects is a new one.
fn is_restarted(host: &Host, unit: &str) -> Result<bool> {
    installed("systemctl")?;
    let recipe = Initramfs::new(&Kernel::from_package("linux-image-cloud-amd64")?)
        .file("/bin/init", 0o755, INIT)
        .file("/etc/modules", 0o644, "")
        .file("/etc/os-release", 0o644, "")
        .file("/etc/systemd/system/sysinit.target", 0o644, "[Unit]\n")
        .file("/etc/systemd/system/session.service", 0o644, SESSION)
        .file("/etc/systemd/system/bellows-guest.service", 0o644, unit);
    // Only newer versions have the second.
    let programs = ["/lib/systemd/systemd", "/usr/lib/systemd/systemd-executor"];
    let mut programs = programs.into_iter().filter(|path| Path::new(path).exists());
    let image = programs.try_fold(recipe, with_program)?.build()?;
    let builder = host
        .vm(256 * MIB, 256 * MIB)
        .flag("--kernel", &image.kernel);
    let builder = builder.flag("--initrd", &image.initrd);
    let mut vm = builder.kernel_parameter("bellows.agent=off").boot()?;

    vm.shell("until bellows-guest status --json | grep -q waiting; do sleep 1; done")?;
    vm.shell("test ! -e /dev/hvc0")?;
    let agent = vm.shell("pidof bellows-guest")?;
    vm.shell("modprobe virtio_pci; modprobe virtio_console")?;
    vm.await_status("the agent", |status| status.agent_connected)?;
    let is_new = vm.shell("pidof bellows-guest")? != agent;
    vm.power_off().map(|_| is_new)
}
