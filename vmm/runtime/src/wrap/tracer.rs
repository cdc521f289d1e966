//! The process that traces a wrapped VMM until its pager has its RAM, and is its host if there is
//! no daemon.

use std::fmt::Display;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};
use bellows_drivers::open_api;
use bellows_process::trace::{Call, Tracee};
use bellows_process::{PidFd, channel};
use nix::errno::Errno;
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{self, ForkResult};
use serde::{Deserialize, Serialize};

use super::protocol::{self, VmmExited};
use crate::banks::gates;

const API_TIMEOUT: Duration = Duration::from_secs(30);
const API_POLL: Duration = Duration::from_millis(5);

/// Who keeps the VM within its DRAM.
pub enum Host<F> {
    /// The daemon at the other end.
    Daemon(UnixStream),
    /// The tracer, by running this on the host's end of the protocol until the VM has ended.
    Tracer(F),
}

/// The process that is about to become the VMM, and the numbers of its descriptors.
#[derive(Serialize, Deserialize)]
pub struct Briefing {
    pub pid: u32,
    pub forks: u32,
    pub ram: RawFd,
    pub lease: RawFd,
    pub device: Option<RawFd>,
    /// Where Cloud Hypervisor will wait once it has mapped its RAM.
    pub gate: Option<RawFd>,
    pub api_path: Option<PathBuf>,
    /// QEMU is to wait at a gate before it maps more RAM.
    pub maps_more: bool,
    /// And before it hands any to a back end.
    pub has_back_ends: bool,
}

/// Forks the tracer. Returns a link to the host, and one on which the tracer awaits its briefing.
pub fn start(
    host: Host<impl FnOnce(UnixStream) + Send + 'static>,
    report: fn(anyhow::Error),
) -> Result<(UnixStream, UnixStream)> {
    let (link, own_host) = match host {
        Host::Daemon(link) => (link, None),
        Host::Tracer(serve) => {
            let (link, end) = UnixStream::pair()?;
            (link, Some((serve, end)))
        }
    };
    let (ours, wrapper) = UnixStream::pair()?;
    // SAFETY: this process has one thread, so the child may do all that it could.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }.context("cannot fork")? {
        // With SIGCHLD ignored this fails, and the child has been reaped all the same.
        let _ = nix::sys::wait::waitpid(child, None);
        return Ok((link, ours));
    }
    // SAFETY: as above. A second fork leaves the VMM with no child that it did not start.
    if let Ok(ForkResult::Child) = unsafe { unistd::fork() } {
        let mut kept = vec![link.as_raw_fd(), wrapper.as_raw_fd()];
        kept.extend(own_host.as_ref().map(|(_, end)| end.as_raw_fd()));
        // The wrapper reports a tracer that has gone.
        if detach(&kept).is_ok() {
            let host = own_host.map(|(serve, end)| thread::spawn(move || serve(end)));
            // A tracee that has died is not reported to its parent until its tracer has ended.
            let _ = thread::spawn(move || follow(&wrapper, &link, report)).join();
            let _ = host.map(thread::JoinHandle::join);
        }
    }
    std::process::exit(0)
}

/// Lets go of all that is the VMM's: its session, its signals, and every descriptor but standard
/// error and those that are `kept`. Whoever waits for one of them to close then waits for the VMM.
fn detach(kept: &[RawFd]) -> Result<()> {
    unistd::setsid()?;
    nix::sys::prctl::set_name(c"bellows-wrap")?;
    // A VMM needs its pager in order to act on these.
    for ending in [Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM] {
        // SAFETY: ignoring a signal runs no code.
        unsafe { signal(ending, SigHandler::SigIgn) }?;
    }
    // SAFETY: nor does the default. The host has to learn how its pagers ended.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let open: Vec<RawFd> = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open.into_iter().filter(|fd| *fd > 2 && !kept.contains(fd)) {
        // SAFETY: the tracer never returns to the code that owns these, nor drops them.
        unsafe { libc::close(fd) };
    }
    let null = null()?;
    Ok(unistd::dup2_stdin(&null).and_then(|()| unistd::dup2_stdout(&null))?)
}

fn null() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/null")
}

fn follow(wrapper: &UnixStream, link: &UnixStream, report: fn(anyhow::Error)) {
    // A wrapper that has given up has said why.
    let Ok((briefing, handles)) = channel::receive::<Briefing>(wrapper) else {
        return;
    };
    let seized = Tracee::seize(briefing.pid, briefing.forks).map_err(Into::into);
    protocol::conclude(wrapper, &seized);
    let Ok(mut tracee) = seized else { return };
    // So has a VMM that ends by itself.
    let mut vmm = None;
    if let Err(error) = hand_over(&mut tracee, &briefing, handles, link, &mut vmm)
        && !error.is::<VmmExited>()
        && error.root_cause().downcast_ref() != Some(&Errno::ESRCH)
    {
        report(error);
        tracee.exit(1);
        vmm.iter().for_each(PidFd::kill);
    }
    if briefing.forks > 0 {
        // As the VMM does when it becomes a daemon.
        let _ = null().map(unistd::dup2_stderr);
        let _ = unistd::chdir("/");
    }
}

/// Follows the VMM until its pager is ready. One that is let go before then is put in `free`.
fn hand_over(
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
    tracee.run_past(|pid, call| briefing.gate.is_some() || maps_ram(pid, call))?;
    if briefing.gate.is_none() {
        // QEMU was told that its RAM is private, so that it never leaves it out of a migration.
        (tracee.share_mapping()).context("cannot share the VMM's mapping of its RAM")?;
    }
    let userfaultfd = tracee.userfaultfd(briefing.device)?;
    tracee.lock(briefing.lease).context("cannot lock a lease")?;
    if let Some(gate) = briefing.gate {
        let gate = tracee.copy_descriptor(gate)?;
        let vmm = free.insert(PidFd::open(tracee.pid())?);
        tracee.release()?;
        if let Some(path) = &briefing.api_path {
            handles.push(await_api(path, vmm)?);
        }
        handles.push(gate);
    }
    handles.push(userfaultfd);
    if briefing.maps_more {
        let gate = tracee.install_gate(&gates::of_qemu(briefing.has_back_ends)?);
        handles.push(gate.context("cannot hold the VMM before it maps more RAM")?);
    }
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
