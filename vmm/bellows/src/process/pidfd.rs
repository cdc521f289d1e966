//! A handle on a process that cannot come to mean another one. nix has no pidfd calls.

use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

pub(crate) struct PidFd(OwnedFd);

impl PidFd {
    /// Opens a child that has not been reaped.
    pub(crate) fn open(pid: u32) -> nix::Result<Self> {
        // SAFETY: pidfd_open takes only integers, and returns a new descriptor or -1.
        unsafe { own(libc::syscall(libc::SYS_pidfd_open, pid, 0)) }.map(Self)
    }

    pub(super) fn try_clone(&self) -> io::Result<Self> {
        self.0.try_clone().map(Self)
    }

    /// Copies one of the process's descriptors.
    pub(super) fn copy_descriptor(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        // SAFETY: pidfd_getfd takes only integers, and returns a new descriptor or -1.
        unsafe {
            own(libc::syscall(
                libc::SYS_pidfd_getfd,
                self.0.as_raw_fd(),
                fd,
                0,
            ))
        }
    }

    /// Sends SIGKILL, unless the process is already gone.
    pub(crate) fn kill(&self) {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the only pointer is null, which the call accepts.
        unsafe {
            libc::syscall(
                libc::SYS_pidfd_send_signal,
                self.0.as_raw_fd(),
                libc::SIGKILL,
                no_info,
                0,
            )
        };
    }

    /// Waits for the process to end, and says whether it has.
    pub(super) fn wait(&self, timeout: PollTimeout) -> bool {
        loop {
            match poll(
                &mut [PollFd::new(self.0.as_fd(), PollFlags::POLLIN)],
                timeout,
            ) {
                Err(Errno::EINTR) => {}
                result => return result == Ok(1),
            }
        }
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
