//! Locks that name their process. The kernel drops one when its process ends, so a lock says who
//! has a role now, where a stored process id could have come to mean anyone.
//!
//! A lock survives `exec`, and ends when its process closes any descriptor of the file.

use std::os::fd::AsFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::PidFd;

#[expect(clippy::cast_possible_truncation, reason = "both constants are tiny")]
const WHOLE_FILE: libc::flock = libc::flock {
    l_type: libc::F_WRLCK as i16,
    l_whence: libc::SEEK_SET as i16,
    l_start: 0,
    l_len: 0,
    l_pid: 0,
};

/// Locks a file for this process, unless another has. Safe between fork and exec.
pub fn take(file: impl AsFd) -> nix::Result<()> {
    fcntl(file, FcntlArg::F_SETLK(&WHOLE_FILE)).map(drop)
}

/// The other process that has locked a file. `ESRCH` means one in a namespace that is out of sight.
pub fn holder(file: impl AsFd) -> nix::Result<Option<(u32, PidFd)>> {
    let ask = || {
        let mut lock = WHOLE_FILE;
        fcntl(&file, FcntlArg::F_GETLK(&mut lock))?;
        match (i32::from(lock.l_type), lock.l_pid) {
            (libc::F_UNLCK, _) => Ok(None),
            (_, pid @ 1..) => Ok(Some(pid.cast_unsigned())),
            _ => Err(Errno::ESRCH),
        }
    };
    while let Some(pid) = ask()? {
        let opened = PidFd::open(pid);
        // It may have ended, and its id gone to another, before it was opened.
        if ask()? == Some(pid) {
            return Ok(Some((pid, opened?)));
        }
    }
    Ok(None)
}
