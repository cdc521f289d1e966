//! A handle on a process that cannot come to mean another one.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use rustix::process::{
    Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open, pidfd_send_signal,
};

/// A process.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    /// Opens whichever process has this id now.
    pub fn open(pid: u32) -> nix::Result<Self> {
        let pid = Pid::from_raw(pid.try_into().unwrap_or(0)).ok_or(Errno::EINVAL)?;
        (pidfd_open(pid, PidfdFlags::empty()).map(Self)).map_err(errno)
    }

    /// Another handle on the same process.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Copies one of the process's descriptors.
    pub fn copy_descriptor(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        pidfd_getfd(self, fd, PidfdGetfdFlags::empty()).map_err(errno)
    }

    /// Sends a signal, unless the process is already gone.
    pub fn signal(&self, signal: Signal) {
        let signal = rustix::process::Signal::from_named_raw(signal as i32);
        let _ = signal.map(|signal| pidfd_send_signal(self, signal));
    }

    /// Kills the process, and returns once it has let go of its memory, files and locks.
    pub fn kill(&self) {
        self.signal(Signal::SIGKILL);
        while !self.has_exited(Duration::MAX) {}
    }

    /// Waits up to `timeout` for the process to end, and says whether it has.
    pub fn has_exited(&self, timeout: Duration) -> bool {
        let timeout = timeout.try_into().unwrap_or(PollTimeout::MAX);
        loop {
            match poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], timeout) {
                Err(Errno::EINTR) => {}
                result => return result == Ok(1),
            }
        }
    }
}

impl AsFd for PidFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl From<OwnedFd> for PidFd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

/// The released signatures have nix's errors.
fn errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}
