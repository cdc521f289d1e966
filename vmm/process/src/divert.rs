//! Takes over a thread of a process that is running, for the length of one system call.

use std::os::fd::RawFd;

use libc::{c_int, user_regs_struct};
use nix::errno::Errno;
use nix::sys::ptrace::{self, Options};
use nix::unistd::Pid;

use crate::arch::{self, Call};
use crate::trace::{OPTIONS, Stop, TraceError, Tracee, argument};

/// Whether the calls that a diverted thread makes for us pass through its own seccomp filters.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OwnFilters {
    /// They do.
    Apply,
    /// They do not. That takes `CAP_SYS_ADMIN`, and a tracer that is under no filter itself.
    Suspended,
}

/// A thread that was about to make a call. Dropped, it goes on to make it.
///
/// Its registers are not its own meanwhile, so its process is killed if this thread ends first.
pub struct Diverted {
    tracee: Tracee,
    /// As they were on the way in.
    entry: user_regs_struct,
    result: Option<i64>,
}

impl Diverted {
    /// Takes `thread` at its next call. One that it is waiting in comes next.
    pub fn take(thread: u32, filters: OwnFilters) -> Result<Self, TraceError> {
        let pid = Pid::from_raw(thread.cast_signed());
        match ptrace::seize(pid, Options::PTRACE_O_TRACESYSGOOD) {
            Err(Errno::EPERM | Errno::EACCES) => return Err(TraceError::PtraceDenied),
            seized => seized?,
        }
        let mut tracee = Tracee::new(thread, 0);
        ptrace::interrupt(pid)?;
        loop {
            match tracee.wait()? {
                Stop::SystemCall => break,
                stop => tracee.go_on(libc::PTRACE_SYSCALL, &stop)?,
            }
        }
        let suspend =
            c_int::from(filters == OwnFilters::Suspended) * libc::PTRACE_O_SUSPEND_SECCOMP;
        let options = OPTIONS | Options::from_bits_retain(suspend);
        ptrace::setoptions(pid, options).inspect_err(|_| _ = ptrace::detach(pid, None))?;
        let entry = ptrace::getregs(pid)?;
        // A filter may kill for the number that stands for no call, so it makes one that does nothing.
        ptrace::setregs(pid, arch::instead(entry, libc::SYS_sched_yield))?;
        tracee.step_to_call_stop()?;
        Ok(Self {
            tracee,
            entry,
            result: None,
        })
    }

    /// The call that it was about to make.
    pub fn call(&self) -> Call {
        arch::call(&self.entry)
    }

    /// For calls of ours.
    pub fn tracee(&mut self) -> &mut Tracee {
        &mut self.tracee
    }

    /// Has it make its `mmap` shared and of its descriptor `file`, with no access to the pages yet,
    /// and returns the address. No child that it forks will have the mapping.
    pub fn map_closed(&mut self, file: RawFd) -> nix::Result<u64> {
        let [address, length, _, flags, _, offset] = self.call().arguments;
        let placement = flags & argument(libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE);
        let flags = placement | argument(libc::MAP_SHARED | PASS);
        let mapping = [address, length, 0, flags, argument(file), offset];
        let address = self.tracee.make(libc::SYS_mmap, mapping)??.cast_unsigned();
        let advice = [address, length, argument(libc::MADV_DONTFORK)];
        self.tracee.make(libc::SYS_madvise, advice)??;
        Ok(address)
    }

    /// Gives it the access to that mapping which it asked for, and lets its `mmap` return.
    pub fn open_mapping(mut self, address: u64) -> nix::Result<()> {
        let [_, length, protection, ..] = self.call().arguments;
        let opened = (self.tracee).make(libc::SYS_mprotect, [address, length, protection])?;
        self.result = Some(opened.map_or(-i64::from(libc::ENOMEM), |_| address.cast_signed()));
        opened.map(drop)
    }

    /// Has its call fail, unmade.
    pub fn fail(mut self, errno: Errno) {
        self.result = Some(-i64::from(errno as i32));
    }
}

/// A flag of `mmap` that the kernel ignores. A gate lets the calls that have it pass: the dynamic
/// linker's, and those that [`Diverted`] makes.
pub const PASS: c_int = libc::MAP_DENYWRITE;

impl Drop for Diverted {
    fn drop(&mut self) {
        let Call {
            number, arguments, ..
        } = self.call();
        let registers = match self.result {
            Some(result) => arch::returning(self.entry, result),
            None => arch::again(self.entry, number, arguments),
        };
        // These fail only if it has ended.
        let pid = Pid::from_raw(self.tracee.pid().cast_signed());
        let _ = ptrace::setregs(pid, registers).and_then(|()| self.tracee.release());
    }
}
