//! A VMM whose vhost thread waits for a page. This test program stands in for it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::symlink;
use std::process::{ExitCode, Stdio};
use std::{env, io};

use anyhow::{Context, Result};
use bellows_integration_tests::{Daemon, Guest, Host, MIB, raw_terminal, scratch, spawn_tied};
use nix::errno::Errno;
use nix::sys::eventfd::EventFd;
use nix::sys::signal::Signal;

use crate::vmm::wrap;
use crate::wrapping::await_exit;

pub const STAND_IN: &str = "qemu-with-vhost";

const SET_OWNER: libc::Ioctl = 0xaf01;
const SET_MEM_TABLE: libc::Ioctl = 0x4008_af03;
const SET_VRING_NUM: libc::Ioctl = 0x4008_af10;
const SET_VRING_ADDR: libc::Ioctl = 0x4028_af11;
const SET_VRING_KICK: libc::Ioctl = 0x4008_af20;
const VSOCK_SET_RUNNING: libc::Ioctl = 0x4004_af61;

/// Sets up a vsock device whose rings are in guest RAM, and kicks it at a line of input.
pub fn stand_in() -> Result<ExitCode> {
    let path = env::args().find_map(|word| Some(word.split_once("mem-path=")?.1.to_owned()));
    let ram = File::options()
        .read(true)
        .write(true)
        .open(path.context("no RAM")?)?;
    let map = memmap2::MmapRaw::map_raw(&ram)?;
    let (device, kick) = (File::open("/dev/vhost-vsock")?, EventFd::new()?);
    let call = |request, words: &[u64]| {
        // SAFETY: each of these requests only reads as many words as it is given.
        Errno::result(unsafe { libc::ioctl(device.as_raw_fd(), request, words.as_ptr()) })
    };
    call(SET_OWNER, &[])?;
    call(SET_MEM_TABLE, &[0])?;
    let used = map.as_ptr() as u64;
    let untouched = used + 32 * MIB;
    // Starting the device reads the first ring. Only a kick reads the second.
    for (ring, offers) in [(0, used), (1, untouched)] {
        call(SET_VRING_NUM, &[ring | 8 << 32])?;
        call(SET_VRING_ADDR, &[ring, offers, used, offers, 0])?;
    }
    call(
        SET_VRING_KICK,
        &[1 | u64::from(kick.as_raw_fd().cast_unsigned()) << 32],
    )?;
    call(VSOCK_SET_RUNNING, &[1])?;
    println!("{}", bellows_images::READY_MARKER);
    for _ in io::stdin().lines() {
        kick.write(1)?;
    }
    Ok(ExitCode::SUCCESS)
}

pub fn rm_ends_a_vmm_whose_fault_is_never_answered(host: &Host) -> Result<()> {
    let (daemon, dir) = (Daemon::start(host, 256 * MIB, "")?, scratch()?);
    symlink(env::current_exe()?, dir.path().join(STAND_IN))?;
    let (ours, theirs) = raw_terminal()?;
    let mut command = wrap(daemon.command("wrap"), "vm");
    command
        .arg(dir.path().join(STAND_IN))
        .stderr(Stdio::inherit());
    let mut child = spawn_tied(command.stdin(theirs.try_clone()?).stdout(theirs))?;
    let mut vm = daemon.follow("vm", ours, Guest::Bare)?;
    vm.await_boot()?;
    daemon.signal(
        vm.status()?.pager_pid.context("there is no pager")?,
        Signal::SIGSTOP,
    )?;
    vm.send("")?;
    daemon.wait_for("the fault", || {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", child.id()))?.flatten();
        let mut infos = entries.filter_map(|entry| fs::read_to_string(entry.path()).ok());
        Ok(infos.any(|info| info.contains("pending:\t1")))
    })?;
    daemon.api().delete("/v1/vms/vm")?;
    await_exit(host, &mut child)?;
    drop(vm);
    daemon.finish()
}
