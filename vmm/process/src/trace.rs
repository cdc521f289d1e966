//! Obtaining the userfaultfd of a program that knows nothing of Bellows.
//!
//! A userfaultfd belongs to the address space that created it, so it has to be made after `exec`
//! and by the VMM itself. The VMM is traced up to the end of one of its system calls, is made to
//! run that same instruction again for calls of ours, and is then let go.

use std::fs::File;
use std::os::fd::{OwnedFd, RawFd};

use libc::{c_int, c_long};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;
use procfs_core::FromRead;
use procfs_core::process::Status;

pub use crate::arch::Call;
use crate::{PidFd, arch};

const USERFAULTFD_IOC_NEW: u64 = nix::request_code_none!(0xaa, 0);
const _: () = assert!(USERFAULTFD_IOC_NEW == 0xaa00);

/// Not `UFFD_USER_MODE_ONLY`: KVM and the VMM's disk reads fault on guest RAM in kernel mode.
const USERFAULTFD_FLAGS: u64 = (libc::O_NONBLOCK | libc::O_CLOEXEC).cast_unsigned() as u64;

/// A tracee never runs on without the tracer that was to give it a pager.
pub(crate) const OPTIONS: Options = Options::PTRACE_O_TRACESYSGOOD
    .union(Options::PTRACE_O_TRACEEXEC)
    .union(Options::PTRACE_O_EXITKILL);

/// Why a VMM's userfaultfd could not be had.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message says it")]
pub enum TraceError {
    #[error(
        "ptrace is denied; set the sysctl kernel.yama.ptrace_scope to 0 or 1, turn off SELinux's \
         deny_ptrace, and do not run under a tracer that follows children; in a container, add \
         CAP_SYS_PTRACE and allow ptrace in its seccomp profile"
    )]
    PtraceDenied,
    #[error(
        "cannot copy the VMM's userfaultfd ({0}); in a container, add CAP_SYS_PTRACE and allow \
         pidfd_getfd in its seccomp profile"
    )]
    CopyDenied(Errno),
    #[error(
        "userfaultfd is denied ({0}); give this user read and write access to /dev/userfaultfd, \
         or set the sysctl vm.unprivileged_userfaultfd=1; in a container, pass in \
         /dev/userfaultfd; the kernel needs CONFIG_USERFAULTFD"
    )]
    UserfaultfdDenied(Errno),
    #[error("cannot trace the VMM")]
    Failed(#[from] Errno),
}

/// Opens `/dev/userfaultfd` for the VMM to inherit, where this user may.
pub fn open_device() -> Option<File> {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/userfaultfd")
        .ok()
}

/// The process that a thread belongs to.
pub fn process_of(thread: u32) -> nix::Result<u32> {
    let status = Status::from_file(format!("/proc/{thread}/status"));
    status.map_or(Err(Errno::ESRCH), |it| Ok(it.tgid.cast_unsigned()))
}

/// Why a tracee stands still. nix's `WaitStatus` cannot hold a real-time signal.
#[derive(PartialEq)]
pub(crate) enum Stop {
    SystemCall,
    Signal(c_int),
    /// A ptrace event, and the signal that came with it.
    Event(c_int, c_int),
}

/// A process that this thread traces. Once it has ended, every method fails with `ESRCH`.
pub struct Tracee {
    pub(crate) pid: Pid,
    /// How many more forks to follow into the child.
    forks: u32,
    /// It has no threads until then, so a `clone` is such a fork too.
    clones_are_forks: bool,
    /// Signals that came while it was making calls of ours.
    deferred: Vec<c_int>,
}

impl Tracee {
    /// Takes a child that asked to be traced, and stops it after its first system call.
    pub fn of_child(pid: u32) -> nix::Result<Self> {
        let mut tracee = Self::new(pid, 0);
        tracee.run_to(&Stop::Signal(libc::SIGTRAP))?;
        ptrace::setoptions(tracee.pid, tracee.options())?;
        tracee.run_past(|_, _| true)?;
        Ok(tracee)
    }

    /// Takes a process that is about to `exec`, and will then move into a child `forks` times.
    pub fn seize(pid: u32, forks: u32) -> Result<Self, TraceError> {
        let tracee = Self::new(pid, forks);
        ptrace::seize(tracee.pid, tracee.options()).map_err(|_| TraceError::PtraceDenied)?;
        Ok(tracee)
    }

    pub(crate) fn new(pid: u32, forks: u32) -> Self {
        Self {
            pid: Pid::from_raw(pid.cast_signed()),
            forks,
            clones_are_forks: false,
            deferred: Vec::new(),
        }
    }

    fn options(&self) -> Options {
        match self.forks {
            0 => OPTIONS,
            _ if self.clones_are_forks => {
                OPTIONS | Options::PTRACE_O_TRACEFORK | Options::PTRACE_O_TRACECLONE
            }
            _ => OPTIONS | Options::PTRACE_O_TRACEFORK,
        }
    }

    /// Its id, which changes when it is followed through a fork.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw().cast_unsigned()
    }

    /// Waits for a process that was seized to start its program.
    pub fn await_exec(&self) -> nix::Result<()> {
        self.run_to(&Stop::Event(libc::PTRACE_EVENT_EXEC, libc::SIGTRAP))
    }

    /// Like [`Self::await_exec`], for a program that starts no thread before its last fork, and may
    /// make that one with `clone`.
    pub fn await_exec_of_launcher(&mut self) -> nix::Result<()> {
        self.await_exec()?;
        self.clones_are_forks = true;
        ptrace::setoptions(self.pid, self.options())
    }

    /// Whether it has made all of its forks.
    pub fn has_forked(&self) -> bool {
        self.forks == 0
    }

    /// Lets it run until its main thread has succeeded in another call, and returns that.
    pub fn next_call(&mut self) -> nix::Result<Call> {
        self.run_past(|_, _| true)?;
        Ok(arch::call(&ptrace::getregs(self.pid)?))
    }

    fn run_to(&self, wanted: &Stop) -> nix::Result<()> {
        loop {
            match self.wait()? {
                stop if stop == *wanted => return Ok(()),
                stop => self.go_on(libc::PTRACE_CONT, &stop)?,
            }
        }
    }

    /// Lets it run until its main thread has succeeded in a call that is `wanted` of that process.
    pub fn run_past(&mut self, wanted: impl Fn(u32, &Call) -> bool) -> nix::Result<()> {
        let mut stop = Stop::SystemCall;
        loop {
            self.go_on(libc::PTRACE_SYSCALL, &stop)?;
            stop = self.wait()?;
            if matches!(
                stop,
                Stop::Event(libc::PTRACE_EVENT_FORK | libc::PTRACE_EVENT_CLONE, _)
            ) {
                let child = Pid::from_raw(int(ptrace::getevent(self.pid)?)?);
                ptrace::detach(std::mem::replace(&mut self.pid, child), None)?;
                self.forks -= 1;
                stop = self.wait()?;
                ptrace::setoptions(self.pid, self.options())?;
            } else if stop == Stop::SystemCall {
                // On the way in, the result reads as ENOSYS. An exec returns to other code.
                let call = arch::call(&ptrace::getregs(self.pid)?);
                if call.result >= 0 && call.number != libc::SYS_execve && wanted(self.pid(), &call)
                {
                    return Ok(());
                }
            }
        }
    }

    /// Has it create a userfaultfd, through its descriptor `device` if it must, and returns a copy.
    ///
    /// Its own descriptor stays open: were the last one to close, the kernel would fill evicted
    /// pages with zeros instead of waiting for a pager.
    pub fn userfaultfd(&mut self, device: Option<RawFd>) -> Result<OwnedFd, TraceError> {
        let mut created = self.make(libc::SYS_userfaultfd, [USERFAULTFD_FLAGS])?;
        if let Some(device) = device.map(argument) {
            if created.is_err() {
                let arguments = [device, USERFAULTFD_IOC_NEW, USERFAULTFD_FLAGS];
                created = self.make(libc::SYS_ioctl, arguments)?;
            }
            self.make(libc::SYS_close, [device])??;
        }
        let remote = created.map_err(TraceError::UserfaultfdDenied)?;
        self.copy_descriptor(int(remote)?)
    }

    /// Copies one of its descriptors.
    pub fn copy_descriptor(&self, fd: RawFd) -> Result<OwnedFd, TraceError> {
        let copy = PidFd::open(process_of(self.pid())?)?.copy_descriptor(fd);
        copy.map_err(TraceError::CopyDenied)
    }

    /// Lets it go.
    pub fn release(&mut self) -> nix::Result<()> {
        for signal in self.deferred.drain(..) {
            // SAFETY: the call takes only integers. The id of a tracee is not given to another.
            unsafe { libc::kill(self.pid.as_raw(), signal) };
        }
        ptrace::detach(self.pid, None)
    }

    /// Lets it go, and it stops before its next instruction until it is sent `SIGCONT`.
    pub fn release_stopped(&mut self) -> nix::Result<()> {
        let pid = self.pid.as_raw();
        // SAFETY: the call takes only integers. Another thread might take a signal to the process late.
        Errno::result(unsafe { libc::syscall(libc::SYS_tgkill, pid, pid, libc::SIGSTOP) })?;
        self.release()
    }

    /// Has it exit, as if by itself.
    pub fn exit(&mut self, status: c_int) {
        // The call never returns, so this always fails.
        let _ = self.make(libc::SYS_exit_group, [argument(status)]);
    }

    /// Runs a system call in it, then restores its registers. The outer error is a failure to
    /// trace, the inner one the call's own.
    pub(crate) fn make<const N: usize>(
        &mut self,
        number: c_long,
        given: [u64; N],
    ) -> nix::Result<nix::Result<i64>> {
        let arguments = std::array::from_fn(|index| given.get(index).copied().unwrap_or(0));
        let registers = ptrace::getregs(self.pid)?;
        ptrace::setregs(self.pid, arch::again(registers, number, arguments))?;
        // It stops on the way in, and on the way out.
        self.step_to_call_stop()?;
        self.step_to_call_stop()?;
        let result = arch::call(&ptrace::getregs(self.pid)?).result;
        ptrace::setregs(self.pid, registers)?;
        Ok(match result {
            ..0 => Err(Errno::from_raw(int(-result)?)),
            _ => Ok(result),
        })
    }

    pub(crate) fn step_to_call_stop(&mut self) -> nix::Result<()> {
        loop {
            ptrace::syscall(self.pid, None)?;
            match self.wait()? {
                Stop::SystemCall => return Ok(()),
                Stop::Signal(signal) => self.deferred.push(signal),
                Stop::Event(..) => {}
            }
        }
    }

    /// Ends a stop as if nobody were tracing.
    pub(crate) fn go_on(&self, request: ptrace::RequestType, stop: &Stop) -> nix::Result<()> {
        let (request, signal) = match *stop {
            Stop::Signal(signal) => (request, signal),
            // Job control has stopped it.
            Stop::Event(libc::PTRACE_EVENT_STOP, signal) if signal != libc::SIGTRAP => {
                (libc::PTRACE_LISTEN, 0)
            }
            _ => (request, 0),
        };
        let (pid, signal) = (self.pid.as_raw(), c_long::from(signal));
        // SAFETY: none of these requests reads or writes memory.
        Errno::result(unsafe { libc::ptrace(request, pid, 0_usize, signal) }).map(drop)
    }

    pub(crate) fn wait(&self) -> nix::Result<Stop> {
        // WNOWAIT leaves a dead child for its owner to reap.
        let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOWAIT;
        // SAFETY: the structure is plain integers.
        let mut info: libc::siginfo_t = unsafe { std::mem::zeroed() };
        loop {
            // SAFETY: the kernel writes one `siginfo_t`, which outlives the call.
            let waited = unsafe { libc::waitid(libc::P_PID, self.pid(), &mut info, flags) };
            match Errno::result(waited) {
                Ok(_) if info.si_code == libc::CLD_TRAPPED => break,
                Ok(_) | Err(Errno::ECHILD) => return Err(Errno::ESRCH),
                Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno),
            }
        }
        // SAFETY: `waitid` has filled in the fields of a child's stop.
        let status = unsafe { info.si_status() };
        Ok(match (status >> 8, status & 0xff) {
            (0, signal) if signal == libc::SIGTRAP | 0x80 => Stop::SystemCall,
            (0, signal) => Stop::Signal(signal),
            (event, signal) => Stop::Event(event, signal),
        })
    }
}

pub(crate) fn argument(number: c_int) -> u64 {
    number.cast_unsigned().into()
}

/// A process id, a descriptor or an errno, out of its register.
pub(crate) fn int(register: c_long) -> nix::Result<c_int> {
    register.try_into().map_err(|_| Errno::EOVERFLOW)
}
