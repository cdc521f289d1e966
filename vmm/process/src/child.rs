//! Settings that a process takes on before it runs its program. All are safe between fork and exec.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::{Pid, getppid};
use rustix::process::{PTracer, set_ptracer};

/// Keeps this process's memory out of core dumps, also after an `exec`.
pub fn forbid_core_dumps() -> io::Result<()> {
    let flags = OFlag::O_WRONLY | OFlag::O_CLOEXEC;
    // A kernel without this file writes no dumps.
    if let Ok(filter) = open(c"/proc/self/coredump_filter", flags, Mode::empty()) {
        nix::unistd::write(filter, b"0")?;
    }
    // A dump that goes to a program ignores every limit but 1, and no file is that small.
    Ok(setrlimit(Resource::RLIMIT_CORE, 1, 1)
        .or_else(|_| setrlimit(Resource::RLIMIT_CORE, 0, 0))?)
}

/// Settings that every VMM needs, and that outlast an `exec`.
pub fn prepare_for_guest_memory() -> io::Result<()> {
    // Punching 4 KiB out of a huge shared page may only zero it, and free nothing.
    prctl::set_thp_disable(true)?;
    forbid_core_dumps()
}

/// Lets any process of this user trace this one, where Yama would let only an ancestor.
pub fn allow_tracing() {
    // Without Yama this fails, and is not needed.
    let _ = set_ptracer(PTracer::Any);
}

/// Has the process of `command` die with this one.
pub fn tie(command: &mut Command) {
    let parent = Pid::this();
    let hook = move || {
        prctl::set_pdeathsig(Signal::SIGKILL)?;
        match getppid() == parent {
            true => Ok(()),
            false => Err(Errno::ESRCH.into()),
        }
    };
    // SAFETY: the hook only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(hook) };
}
