//! A VMM's process: started or adopted, and remembered by its last words.

use std::collections::VecDeque;
use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Error, Result, anyhow, ensure};
use bellows_pager::RamMapping;
use bellows_process::child::{prepare_for_guest_memory, tie};
use bellows_process::huge;
use bellows_process::trace::{TraceError, Tracee, open_device};
use bellows_process::{PidFd, rights};
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::unistd::setsid;
use parking_lot::Mutex;
use procfs_core::FromRead;
use procfs_core::process::Status;

/// How long a VMM gets to exit by itself.
pub const EXIT_TIMEOUT: Duration = Duration::from_secs(1);
const STDERR_TAIL_BYTES: usize = 1024;
const STDERR_TAIL_LINES: usize = 3;
/// Bounds the wait for stderr to close, which a child of the VMM could hold open.
const STDERR_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a VMM that has been killed gets to end, before its faults are given up.
const KILL_TIMEOUT: Duration = Duration::from_secs(2);

type Tail = Arc<Mutex<VecDeque<u8>>>;

/// A running VMM. Dropping it kills and reaps the process, unless it was adopted.
pub struct Process {
    pid: u32,
    pidfd: PidFd,
    /// Absent if someone else started it.
    child: Option<Child>,
    executable: Option<PathBuf>,
    stderr: Arc<PipeReader>,
    tail: Tail,
    watcher: Option<JoinHandle<()>>,
    /// Kept in case someone else kills it, after which it could not be found.
    mapping: Option<RamMapping>,
}

/// It becomes readable when the process has ended.
impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}

impl Process {
    pub(crate) fn spawn(command: Command) -> Result<Self> {
        Ok(Self::spawn_with(command, |_| Ok(()))?.0)
    }

    /// Takes on a VMM that someone else started, with a copy of [`Self::stderr`].
    pub fn adopt(pid: u32, pidfd: PidFd, stderr: OwnedFd) -> Result<Self> {
        let mut process = Self::new(pid, pidfd, None, stderr.into());
        let thread = thread::Builder::new().name("vmm-watcher".into());
        process.watcher = Some(thread.spawn(process.watch()?)?);
        Ok(process)
    }

    fn new(pid: u32, pidfd: PidFd, child: Option<Child>, stderr: PipeReader) -> Self {
        Self {
            pid,
            pidfd,
            child,
            executable: executable(pid),
            stderr: Arc::new(stderr),
            tail: Tail::default(),
            watcher: None,
            mapping: None,
        }
    }

    /// Work for a thread: it keeps the tail of standard error, and ends when the process has.
    fn watch(&self) -> io::Result<impl FnOnce() + use<>> {
        let (pipe, tail) = (Arc::clone(&self.stderr), Arc::clone(&self.tail));
        let pidfd = self.pidfd.try_clone()?;
        Ok(move || {
            keep_tail(&*pipe, &tail);
            while !pidfd.has_exited(Duration::MAX) {}
        })
    }

    /// Like [`Self::spawn`] for an unmodified program, which is made to create a userfaultfd.
    /// It has the `inherited` descriptors under their present numbers.
    pub(crate) fn spawn_traced(
        command: Command,
        inherited: &[BorrowedFd<'_>],
    ) -> Result<(Self, OwnedFd)> {
        let device = open_device();
        let mut inherited = inherited.to_vec();
        inherited.extend(device.as_ref().map(AsFd::as_fd));
        let device = device.as_ref().map(AsRawFd::as_raw_fd);
        Self::spawn_followed(command, &inherited, move |tracee| {
            let userfaultfd = tracee.userfaultfd(device)?;
            tracee.release().map_err(TraceError::from)?;
            Ok(userfaultfd)
        })
    }

    /// Starts a program, and has `follow` take it from its first system call and let it go.
    pub(crate) fn spawn_followed<T: Send + 'static>(
        mut command: Command,
        inherited: &[BorrowedFd<'_>],
        follow: impl FnOnce(&mut Tracee) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        // SAFETY: the hook makes one system call; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(|| Ok(ptrace::traceme().map_err(|_| PTRACE_DENIED)?)) };
        rights::bequeath(&mut command, inherited);
        Self::spawn_with(command, move |process| {
            follow(&mut Tracee::of_child(process.pid()).map_err(TraceError::from)?)
        })
    }

    /// `first` runs on the thread that spawned the process, which is the one that may trace it.
    fn spawn_with<T: Send + 'static>(
        command: Command,
        first: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<(Self, T)> {
        let (sender, receiver) = mpsc::channel();
        // The parent-death signal fires when the spawning *thread* ends, so the child gets a
        // thread that lasts as long as it does.
        let watcher = thread::Builder::new()
            .name("vmm-watcher".into())
            .spawn(move || {
                match Self::start(command)
                    .and_then(|process| Ok((first(&process)?, process.watch()?, process)))
                {
                    Ok((outcome, watch, process)) => {
                        let _ = sender.send(Ok((process, outcome)));
                        watch();
                    }
                    Err(error) => drop(sender.send(Err(error))),
                }
            })?;
        let (mut process, outcome) = receiver.recv()??;
        process.watcher = Some(watcher);
        Ok((process, outcome))
    }

    fn start(mut command: Command) -> Result<Self> {
        let (stderr, theirs) = io::pipe()?;
        command.stderr(theirs);
        let huge_pages = bellows_pager::huge_pages().is_ok();
        // SAFETY: `prepare_child` only makes system calls; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || prepare_child(huge_pages)) };
        let mut child = match command.spawn() {
            Err(error) if error.raw_os_error() == Some(PTRACE_DENIED as i32) => {
                return Err(TraceError::PtraceDenied.into());
            }
            other => other.with_context(|| format!("cannot start {:?}", command.get_program()))?,
        };
        let pidfd = PidFd::open(child.id())
            .context("pidfd_open failed")
            .inspect_err(|_| drop((child.kill(), child.wait())))?;
        Ok(Self::new(child.id(), pidfd, Some(child), stderr))
    }

    /// The pipe that it writes its errors to.
    pub fn stderr(&self) -> BorrowedFd<'_> {
        self.stderr.as_fd()
    }

    /// Copies one of the process's descriptors.
    pub(crate) fn copy_descriptor(&self, fd: RawFd) -> nix::Result<OwnedFd> {
        self.pidfd.copy_descriptor(fd)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// Fails if the process has run another program, which voids its userfaultfd.
    pub fn check_same_program(&self) -> Result<()> {
        if let (Some(first), Some(now)) = (&self.executable, executable(self.pid)) {
            ensure!(
                *first == now,
                "the VMM is a wrapper around {now:?}; name that program itself"
            );
        }
        Ok(())
    }

    /// Waits up to `timeout` for the process to end, and says whether it has.
    pub fn has_exited(&self, timeout: Duration) -> bool {
        self.pidfd.has_exited(timeout)
    }

    /// Whether it has exited with status 0. Only its parent can tell.
    pub fn has_succeeded(&mut self) -> bool {
        let status = self.child.as_mut().and_then(|child| child.try_wait().ok()?);
        status.is_some_and(|status| status.success())
    }

    /// Sends SIGTERM, and does not wait.
    pub fn terminate(&self) {
        self.pidfd.signal(Signal::SIGTERM);
    }

    /// A dying VMM makes its monitor and its pager fail too. Its own last words say more.
    pub fn explain(&mut self, vmm: &str, error: Error) -> Error {
        match self.has_exited(EXIT_TIMEOUT) {
            true => anyhow!("the VMM ({vmm}) {}", self.describe_exit()),
            false => error,
        }
    }

    /// Says how a process that has exited ended, with the last lines of its standard error.
    fn describe_exit(&mut self) -> String {
        let status = self.child.as_mut().and_then(|child| child.wait().ok());
        let ending = status.map_or_else(|| "ended".to_owned(), describe_status);
        let deadline = Instant::now() + STDERR_TIMEOUT;
        let is_watching = || self.watcher.as_ref().is_some_and(|it| !it.is_finished());
        while is_watching() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
        let mut tail = self.tail.lock();
        let text = String::from_utf8_lossy(tail.make_contiguous());
        let lines = text.lines().map(str::trim);
        let lines: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
        match &lines[lines.len().saturating_sub(STDERR_TAIL_LINES)..] {
            [] => ending,
            words => format!("{ending}: {}", words.join("; ")),
        }
    }

    /// Takes note of where it has guest RAM now.
    pub fn note_mapping(&mut self) {
        self.mapping = RamMapping::of(self.pid, &self.pidfd).or(self.mapping.take());
    }

    /// Whether it has ended, or has begun to and cannot stop.
    pub fn is_dying(&self) -> bool {
        let status = Status::from_file(format!("/proc/{}/status", self.pid));
        status.is_ok_and(|status| status.rssanon.is_none())
    }

    /// Kills and reaps the process. This works even while it waits on a page fault.
    pub fn kill(&mut self) {
        kill_vmm(self.pid, &self.pidfd, self.mapping.take());
        let _ = self.child.as_mut().map(Child::wait);
    }
}

/// Kills a VMM, and returns once it has gone. `known` is where it last had guest RAM.
///
/// No signal reaches the kernel's threads that fault on its behalf, for vhost or for KVM's
/// asynchronous faults, and its exit waits for them. So faults that no pager answers are given up.
pub fn kill_vmm(pid: u32, process: &PidFd, known: Option<RamMapping>) {
    let mapping = RamMapping::of(pid, process).or(known);
    process.signal(Signal::SIGKILL);
    if let Some(mapping) = mapping.filter(|_| !process.has_exited(KILL_TIMEOUT)) {
        mapping.abandon();
    }
    process.kill();
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.child.is_some() {
            self.kill();
        }
    }
}

/// Tries a traced launch, and hands the new process's id and userfaultfd to `examine`.
pub fn probe(examine: impl FnOnce(u32, OwnedFd) -> Result<()>) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    // A pager with a silent socket does nothing, and does not exit before it has been examined.
    let (_ours, theirs) = UnixStream::pair()?;
    command
        .arg0(bellows_pager::PROCESS_NAME)
        .stdin(OwnedFd::from(theirs));
    tie(&mut command);
    let (process, userfaultfd) = Process::spawn_traced(command, &[])?;
    examine(process.pid(), userfaultfd)
}

fn executable(pid: u32) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// How the child tells a refused `PTRACE_TRACEME` from a failed `exec`, which never gives this.
const PTRACE_DENIED: Errno = Errno::ENOTSUP;

fn prepare_child(huge_pages: bool) -> io::Result<()> {
    // Out of the terminal's reach: Ctrl-C is for us to handle.
    setsid()?;
    prepare_for_guest_memory()?;
    if huge_pages { huge::allow() } else { Ok(()) }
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

fn describe_status(status: ExitStatus) -> String {
    match (status.code(), status.signal().map(Signal::try_from)) {
        (Some(code), _) => format!("exited with status {code}"),
        (_, Some(Ok(signal))) => format!("was killed by {signal}"),
        _ => format!("ended with {status}"),
    }
}
