//! Finds the virtio-fs back ends that a QEMU is connected to, and puts each behind a gate.
//!
//! A gate stays with its process for good, so only a program that serves one VM can have one. Nor may
//! a VMM have us reach into whichever process it can connect to.

use std::fs;
use std::os::fd::RawFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result};
use bellows_process::PidFd;
use bellows_process::divert::{Diverted, OwnFilters};
use bellows_process::gate::Listener;
use bellows_process::trace::TraceError;
use nix::errno::Errno;
use nix::sys::socket::{getsockopt, sockopt};
use nix::sys::stat::fstat;

use super::gates;
use super::swap::as_tracer;

const PROGRAM: &str = "virtiofsd";
/// It is connected before it opens any of the files that it serves.
const EARLY_DESCRIPTORS: RawFd = 64;

/// The ids of the back ends that process `vmm` has connected to.
pub fn of(vmm: u32) -> impl Iterator<Item = u32> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    let pids = entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    pids.filter(move |&pid| serves(pid, vmm))
}

/// Whether process `pid` is one of those.
pub fn serves(pid: u32, vmm: u32) -> bool {
    is_back_end(pid) && !connections(pid, vmm).is_empty()
}

fn is_back_end(pid: u32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    (program.file_name()).is_some_and(|name| name.to_string_lossy().starts_with(PROGRAM))
}

/// The inodes of the sockets on which process `pid` serves `vmm`. Its parent may have them too.
pub fn connections(pid: u32, vmm: u32) -> Vec<u64> {
    let is_socket = |fd: &RawFd| {
        let target = fs::read_link(format!("/proc/{pid}/fd/{fd}"));
        target.is_ok_and(|target| target.to_string_lossy().starts_with("socket:"))
    };
    let process = PidFd::open(pid).ok();
    let inode = |fd| {
        let socket = process.as_ref()?.copy_descriptor(fd).ok()?;
        let peer = getsockopt(&socket, sockopt::PeerCredentials).ok()?;
        // QEMU also passes it one of a pair, which has no name.
        let socket = UnixStream::from(socket);
        let is_it = peer.pid() == vmm.cast_signed() && !socket.local_addr().ok()?.is_unnamed();
        is_it.then_some(fstat(&socket).ok()?.st_ino)
    };
    let sockets = (0..EARLY_DESCRIPTORS).filter(is_socket);
    sockets.filter_map(inode).collect()
}

/// The listener of a new gate in a back end. There is none if it has ended, or if it is the child of
/// one that has a gate.
pub fn hold(pid: u32) -> Result<Option<Listener>> {
    let filter = gates::of_back_end()?;
    let install = || (Diverted::take(pid, OwnFilters::Suspended)?.tracee()).install_gate(&filter);
    match as_tracer(install) {
        Err(TraceError::Failed(Errno::ESRCH | Errno::EBUSY)) => Ok(None),
        gate => Ok(Some(gate.with_context(|| {
            format!(
                "refused {PROGRAM} (process {pid}), which can be attached to only by a daemon that \
                 is root and under no seccomp filter"
            )
        })?
        .into())),
    }
}
