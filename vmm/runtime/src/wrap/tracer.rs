//! Traces a wrapped QEMU or Cloud Hypervisor until its pager has its RAM.

use std::fmt::Display;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use bellows_drivers::{Kind, open_api};
use bellows_policy::PAGE_BYTES;
use bellows_process::trace::{Call, Tracee};
use bellows_process::{PidFd, channel};
use serde::{Deserialize, Serialize};

use super::host::{self, Host};
use super::protocol::{self, VmmExited};
use crate::banks::gates;

const API_TIMEOUT: Duration = Duration::from_secs(30);
const API_POLL: Duration = Duration::from_millis(5);

/// The process that is about to become the VMM, and the numbers of its descriptors.
#[derive(Serialize, Deserialize)]
pub struct Briefing {
    pub pid: u32,
    pub forks: u32,
    pub ram: RawFd,
    pub lease: RawFd,
    pub device: Option<RawFd>,
    pub api_path: Option<PathBuf>,
    /// It is to wait at a gate before it maps more RAM.
    pub maps_more: bool,
    /// And before it hands any to a back end.
    pub has_back_ends: bool,
}

/// Forks the tracer. Returns a link to the host, and one on which the tracer awaits its briefing.
pub fn start(
    kind: Kind,
    host: Host<impl FnOnce(UnixStream) + Send + 'static>,
    report: fn(anyhow::Error),
) -> Result<(UnixStream, UnixStream)> {
    let tracer = host::fork(move |wrapper| {
        let called = host.call().and_then(|(link, host)| {
            protocol::agree(&wrapper, &[link.as_fd()]).map(|()| (link, host))
        });
        let Ok((link, host)) = called else {
            protocol::conclude(&wrapper, &called);
            return None;
        };
        follow(kind, &wrapper, &link, report);
        host
    })?;
    let link = protocol::hear(&tracer, "the tracer")?.pop();
    Ok((link.context("the tracer sent no link")?.into(), tracer))
}

fn follow(kind: Kind, wrapper: &UnixStream, link: &UnixStream, report: fn(anyhow::Error)) {
    // A wrapper that has given up has said why.
    let Ok((briefing, handles)) = channel::receive::<Briefing>(wrapper) else {
        return;
    };
    let seized = Tracee::seize(briefing.pid, briefing.forks).map_err(Into::into);
    protocol::conclude(wrapper, &seized);
    let Ok(mut tracee) = seized else { return };
    // So has a VMM that ends by itself.
    let mut vmm = None;
    if let Err(error) = hand_over(kind, &mut tracee, &briefing, handles, link, &mut vmm)
        && !VmmExited::caused(&error)
    {
        report(error);
        tracee.exit(1);
        vmm.iter().for_each(PidFd::kill);
    }
    if briefing.forks > 0 {
        host::close_stderr();
        let _ = nix::unistd::chdir("/");
    }
}

/// Follows the VMM until its pager is ready. One that is let go before then is put in `free`.
fn hand_over(
    kind: Kind,
    tracee: &mut Tracee,
    briefing: &Briefing,
    mut handles: Vec<OwnedFd>,
    link: &UnixStream,
    free: &mut Option<PidFd>,
) -> Result<()> {
    tracee.await_exec()?;
    let ram = identity(tracee.pid(), briefing.ram).context("cannot see the VMM's descriptors")?;
    let maps_ram = |pid, call: &Call| {
        call.number == libc::SYS_mmap
            && call.arguments[3] & libc::MAP_ANONYMOUS.cast_unsigned() as u64 == 0
            && identity(pid, call.arguments[4] & 0xffff_ffff).is_ok_and(|file| file == ram)
    };
    let filter = if kind == Kind::Qemu {
        tracee.run_past(maps_ram)?;
        // QEMU was told that its RAM is private, so that it never leaves it out of a migration.
        (tracee.share_mapping()).context("cannot share the VMM's mapping of its RAM")?;
        gates::of_qemu(briefing.has_back_ends)?
    } else {
        tracee.next_call()?;
        (tracee.map(None, PAGE_BYTES, briefing.ram, 0)).context("cannot map the first bank")?;
        tracee.close(briefing.ram)?;
        gates::of_cloud_hypervisor()?
    };
    let userfaultfd = tracee.userfaultfd(briefing.device)?;
    tracee.lock(briefing.lease).context("cannot lock a lease")?;
    let gate = briefing
        .maps_more
        .then(|| tracee.install_gate(&filter))
        .transpose();
    let gate = gate.context("cannot hold the VMM before it maps more RAM")?;
    if kind == Kind::CloudHypervisor {
        // It has to run to open its API, and waits at its gate before it has any RAM.
        let vmm = free.insert(PidFd::open(tracee.pid())?);
        tracee.release()?;
        if let Some(path) = &briefing.api_path {
            handles.push(await_api(path, vmm)?);
        }
    }
    handles.extend([userfaultfd].into_iter().chain(gate));
    protocol::agree(link, &handles).context("cannot reach the host")?;
    protocol::hear(link, "the host")?;
    if free.is_none() {
        tracee.release()?;
    }
    Ok(())
}

/// The device and inode of a process's descriptor.
fn identity(pid: u32, fd: impl Display) -> io::Result<(u64, u64)> {
    let file = fs::metadata(format!("/proc/{pid}/fd/{fd}"))?;
    Ok((file.dev(), file.ino()))
}

fn await_api(path: &Path, vmm: &PidFd) -> Result<OwnedFd> {
    let deadline = Instant::now() + API_TIMEOUT;
    loop {
        let opened = open_api(path);
        if opened.is_ok() || Instant::now() > deadline {
            return opened.with_context(|| format!("cannot reach the VMM's API at {path:?}"));
        }
        ensure!(!vmm.has_exited(API_POLL), VmmExited);
    }
}
