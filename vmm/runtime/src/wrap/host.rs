//! The process that is forked off before a VMM starts. It traces the VMM, and is its host if there is
//! no daemon.

use std::fs::{self, File};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread::JoinHandle;
use std::{io, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{SigHandler, Signal, signal};
use nix::unistd::{self, ForkResult};

/// Who keeps the VM within its DRAM.
pub enum Host<F> {
    /// The daemon that takes wrappers at this path.
    Daemon(PathBuf),
    /// The tracer, by running this on the host's end of the protocol until the VM has ended.
    Tracer(F),
}

impl<F: FnOnce(UnixStream) + Send + 'static> Host<F> {
    /// Returns a link on which the host expects a request soon, and its thread if it is this process.
    pub(super) fn call(self) -> Result<(UnixStream, Option<JoinHandle<()>>)> {
        match self {
            Self::Daemon(path) => {
                let link = UnixStream::connect(&path);
                Ok((
                    link.with_context(|| format!("cannot connect to {path:?}"))?,
                    None,
                ))
            }
            Self::Tracer(serve) => {
                let (link, end) = UnixStream::pair()?;
                Ok((link, Some(thread::spawn(move || serve(end)))))
            }
        }
    }
}

/// Forks the tracer, and returns a link to it. There `trace` gets the other end, and returns the thread
/// of the host if it has started one.
pub(super) fn fork(
    trace: impl FnOnce(UnixStream) -> Option<JoinHandle<()>> + Send + 'static,
) -> Result<UnixStream> {
    let (ours, wrapper) = UnixStream::pair()?;
    // SAFETY: this process has one thread, so the child may do all that it could.
    if let ForkResult::Parent { child } = unsafe { unistd::fork() }.context("cannot fork")? {
        // With SIGCHLD ignored this fails, and the child has been reaped all the same.
        let _ = nix::sys::wait::waitpid(child, None);
        return Ok(ours);
    }
    // SAFETY: as above. A second fork leaves the VMM with no child that it did not start.
    if let Ok(ForkResult::Child) = unsafe { unistd::fork() } {
        // The wrapper reports a tracer that has gone.
        if detach(wrapper.as_raw_fd()).is_ok() {
            // A tracee that has died is not reported to its parent until its tracer has ended.
            let host = thread::spawn(move || trace(wrapper)).join();
            let _ = host.map(|host| host.map(JoinHandle::join));
        }
    }
    std::process::exit(0)
}

/// Does as a VMM does when it becomes a daemon.
pub(super) fn close_stderr() {
    let _ = null().map(unistd::dup2_stderr);
}

/// Lets go of all that is the VMM's: its session, its signals, and every descriptor but standard
/// error and the one that is `kept`. Whoever waits for one of them to close then waits for the VMM.
fn detach(kept: RawFd) -> Result<()> {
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
    for fd in open.into_iter().filter(|fd| *fd > 2 && *fd != kept) {
        // SAFETY: the tracer never returns to the code that owns these, nor drops them.
        unsafe { libc::close(fd) };
    }
    let null = null()?;
    Ok(unistd::dup2_stdin(&null).and_then(|()| unistd::dup2_stdout(&null))?)
}

fn null() -> io::Result<File> {
    File::options().read(true).write(true).open("/dev/null")
}
