//! A handle on a process that cannot come to mean another one. nix has no pidfd calls.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;

/// A process.
#[derive(Debug)]
pub struct PidFd(OwnedFd);

impl PidFd {
    /// Opens whichever process has this id now.
    pub fn open(pid: u32) -> nix::Result<Self> {
        // SAFETY: pidfd_open takes only integers, and returns a new descriptor or -1.
        unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }.map(Self)
    }

    /// Another handle on the same process.
    pub fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Copies one of the process's descriptors.
    pub fn copy_descriptor(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        let pidfd = self.0.as_raw_fd();
        // SAFETY: pidfd_getfd takes only integers, and returns a new descriptor or -1.
        unsafe { own(libc::syscall(libc::SYS_pidfd_getfd, pidfd, fd, 0)) }
    }

    /// Sends a signal, unless the process is already gone.
    pub fn signal(&self, signal: Signal) {
        let (pidfd, no_info) = (self.0.as_raw_fd(), std::ptr::null::<libc::siginfo_t>());
        // SAFETY: the only pointer is null, which the call accepts.
        unsafe { libc::syscall(libc::SYS_pidfd_send_signal, pidfd, signal, no_info, 0) };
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

/// # Safety
///
/// `result` must be -1 or a descriptor that nothing else owns.
unsafe fn own(result: libc::c_long) -> nix::Result<OwnedFd> {
    let fd = Errno::result(result)? as RawFd;
    // SAFETY: it is not -1, so by the caller's promise it is ours alone.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}
