//! What the daemon, the pager and the built-in VMM need in order to find, equip and confine one
//! another. It knows nothing of guests.

pub mod channel;
pub mod lock;
mod pidfd;
pub mod rights;
mod seccomp;

use std::io;

use nix::sys::resource::{Resource, setrlimit};

pub use pidfd::PidFd;
pub use seccomp::{Allowlist, Denial, deny, deny_groups};

/// Keeps this process's memory out of core dumps, also after an `exec`. Safe between fork and exec.
pub fn forbid_core_dumps() -> io::Result<()> {
    use nix::fcntl::{OFlag, open};
    let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    // A kernel without this file writes no dumps.
    if let Ok(filter) = open(
        c"/proc/self/coredump_filter",
        flags,
        nix::sys::stat::Mode::empty(),
    ) {
        nix::unistd::write(filter, b"0")?;
    }
    // A dump that goes to a program ignores every limit but 1, and no file is that small.
    Ok(setrlimit(Resource::RLIMIT_CORE, 1, 1)
        .or_else(|_| setrlimit(Resource::RLIMIT_CORE, 0, 0))?)
}
