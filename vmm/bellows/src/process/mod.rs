//! A VMM's process: started so that it cannot outlive us, and remembered by its last words.

pub(crate) mod arch;
mod pidfd;
mod trace;

use std::collections::VecDeque;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::poll::PollTimeout;
use nix::sys::signal::Signal;
use nix::sys::{prctl, ptrace};
use nix::unistd::{Pid, getppid, setsid};
use parking_lot::Mutex;

pub(crate) use pidfd::PidFd;
pub(crate) use trace::TraceError;

const STDERR_TAIL_BYTES: usize = 1024;
const STDERR_TAIL_LINES: usize = 3;
/// Bounds the wait for stderr to close, which a child of the VMM could hold open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);

type Tail = Arc<Mutex<VecDeque<u8>>>;

/// A running VMM. Dropping it kills and reaps the process.
pub(crate) struct Process {
    child: Child,
    pidfd: PidFd,
    executable: Option<PathBuf>,
    stderr: Tail,
    keeper: Option<JoinHandle<()>>,
}

impl Process {
    /// Starts a program with the `inherited` descriptors open under their present numbers.
    pub(crate) fn spawn(command: Command, inherited: &[BorrowedFd<'_>]) -> Result<Self> {
        Ok(Self::spawn_with(command, inherited, |_| Ok(()))?.0)
    }

    /// Like [`Self::spawn`] for an unmodified program, which is made to create a userfaultfd.
    pub(crate) fn spawn_traced(
        mut command: Command,
        inherited: &[BorrowedFd<'_>],
    ) -> Result<(Self, OwnedFd)> {
        let device = trace::open_device();
        let mut inherited = inherited.to_vec();
        inherited.extend(device.as_ref().map(AsFd::as_fd));
        let device = device.as_ref().map(AsRawFd::as_raw_fd);
        // SAFETY: the hook makes one system call; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(ptrace::traceme().map_err(|_| PTRACE_DENIED)?)) };
        Self::spawn_with(command, &inherited, move |process| {
            let pid = Pid::from_raw(process.pid().cast_signed());
            Ok(trace::obtain_userfaultfd(pid, &process.pidfd, device)?)
        })
    }

    /// `first` runs on the thread that spawned the process, which is the one that may trace it.
    fn spawn_with<T: Send + 'static>(
        command: Command,
        inherited: &[BorrowedFd<'_>],
        first: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        let inherited = inherited.iter().map(AsRawFd::as_raw_fd).collect();
        let (sender, receiver) = mpsc::channel();
        // The parent-death signal fires when the spawning *thread* ends, so the child gets a
        // thread that lasts as long as it does.
        let keeper = thread::Builder::new()
            .name("vmm-keeper".into())
            .spawn(move || {
                match Self::start(command, inherited)
                    .and_then(|process| Ok((first(&process)?, process.pidfd.try_clone()?, process)))
                {
                    Ok((outcome, pidfd, mut process)) => {
                        let (pipe, tail) = (process.child.stderr.take(), process.stderr.clone());
                        let _ = sender.send(Ok((process, outcome)));
                        if let Some(pipe) = pipe {
                            keep_tail(pipe, &tail);
                        }
                        pidfd.wait(PollTimeout::NONE);
                    }
                    Err(error) => drop(sender.send(Err(error))),
                }
            })?;
        let (mut process, outcome) = receiver.recv()??;
        process.keeper = Some(keeper);
        Ok((process, outcome))
    }

    fn start(mut command: Command, inherited: Vec<RawFd>) -> Result<Self> {
        let parent = Pid::this();
        command.stderr(Stdio::piped());
        // SAFETY: `prepare_child` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || prepare_child(parent, &inherited)) };
        let mut child = match command.spawn() {
            Err(error) if error.raw_os_error() == Some(PTRACE_DENIED as i32) => {
                return Err(TraceError::PtraceDenied.into());
            }
            other => other.with_context(|| format!("cannot start {:?}", command.get_program()))?,
        };
        let pidfd = PidFd::open(child.id())
            .context("pidfd_open failed")
            .inspect_err(|_| kill(&mut child))?;
        let mut process = Self {
            child,
            pidfd,
            executable: None,
            stderr: Tail::default(),
            keeper: None,
        };
        process.executable = process.current_executable();
        Ok(process)
    }

    /// Copies one of the process's descriptors.
    pub(crate) fn copy_descriptor(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        self.pidfd.copy_descriptor(fd)
    }

    pub(crate) fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Fails if the process has run another program, which voids its userfaultfd.
    pub(crate) fn check_same_program(&self) -> Result<()> {
        if let (Some(first), Some(now)) = (&self.executable, self.current_executable()) {
            ensure!(
                *first == now,
                "the VMM is a wrapper around {now:?}; name that program itself"
            );
        }
        Ok(())
    }

    fn current_executable(&self) -> Option<PathBuf> {
        std::fs::read_link(format!("/proc/{}/exe", self.pid())).ok()
    }

    /// Waits up to `timeout` for the process to end, and says whether it has.
    pub(crate) fn has_exited(&self, timeout: Duration) -> bool {
        self.pidfd
            .wait(timeout.try_into().unwrap_or(PollTimeout::MAX))
    }

    /// Says how a process that has exited ended, with the last lines of its standard error.
    pub(crate) fn obituary(&mut self) -> String {
        let ending = self
            .child
            .wait()
            .map_or_else(|_| "ended".to_owned(), describe_exit);
        let deadline = Instant::now() + STDERR_TIMEOUT;
        while self
            .keeper
            .as_ref()
            .is_some_and(|keeper| !keeper.is_finished())
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(2));
        }
        let mut tail = self.stderr.lock();
        let text = String::from_utf8_lossy(tail.make_contiguous());
        let lines: Vec<_> = text
            .lines()
            .map(str::trim)
            .filter(|line| !line.is_empty())
            .collect();
        match &lines[lines.len().saturating_sub(STDERR_TAIL_LINES)..] {
            [] => ending,
            words => format!("{ending}: {}", words.join("; ")),
        }
    }

    /// Kills and reaps the process. This works even while it waits on a page fault.
    pub(crate) fn kill(&mut self) {
        kill(&mut self.child);
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

/// Tries a traced launch, and hands the new process's id and userfaultfd to `examine`.
pub(crate) fn probe(examine: impl FnOnce(u32, OwnedFd) -> Result<()>) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    // A pager with a silent socket does nothing, and does not exit before it has been examined.
    let (_ours, theirs) = UnixStream::pair()?;
    command
        .arg0(bellows_pager::PROCESS_NAME)
        .stdin(OwnedFd::from(theirs));
    let (process, userfaultfd) = Process::spawn_traced(command, &[])?;
    examine(process.pid(), userfaultfd)
}

fn kill(child: &mut Child) {
    // Either call can only fail for a child that is already gone.
    let _ = child.kill();
    let _ = child.wait();
}

/// How the child tells a refused `PTRACE_TRACEME` from a failed `exec`, which never gives this.
const PTRACE_DENIED: Errno = Errno::ENOTSUP;

fn prepare_child(parent: Pid, inherited: &[RawFd]) -> io::Result<()> {
    // Out of the terminal's reach: Ctrl-C is for us to handle.
    setsid()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if getppid() != parent {
        return Err(Errno::ESRCH.into());
    }
    // Punching 4 KiB out of a huge shared page may only zero it, and free nothing.
    prctl::set_thp_disable(true)?;
    for &fd in inherited {
        // SAFETY: F_SETFD takes an integer, and changes only this child's descriptor table.
        Errno::result(unsafe { libc::fcntl(fd, libc::F_SETFD, 0) })?;
    }
    Ok(())
}

fn keep_tail(mut pipe: impl Read, tail: &Tail) {
    let mut buffer = [0; STDERR_TAIL_BYTES];
    loop {
        match pipe.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Ok(0) | Err(_) => return,
            Ok(length) => {
                let mut tail = tail.lock();
                tail.extend(&buffer[..length]);
                let excess = tail.len().saturating_sub(STDERR_TAIL_BYTES);
                tail.drain(..excess);
            }
        }
    }
}

fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(Ok(signal))) => format!("was killed by {signal}"),
        _ => format!("ended with {status}"),
    }
}
