//! Obtaining the userfaultfd of a program that knows nothing of Bellows.
//!
//! A userfaultfd belongs to the address space that created it, so it has to be made after `exec`
//! and by the VMM itself. The VMM starts traced, is made to create one before its first
//! instruction, and is then let go.

use std::fs::File;
use std::os::fd::{OwnedFd, RawFd};

use bellows_process::PidFd;
use nix::errno::Errno;
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{Id, WaitPidFlag, WaitStatus, waitid};
use nix::unistd::Pid;

use super::arch;

const USERFAULTFD_IOC_NEW: u64 = nix::request_code_none!(0xaa, 0);
const _: () = assert!(USERFAULTFD_IOC_NEW == 0xaa00);

/// Not `UFFD_USER_MODE_ONLY`: KVM and the VMM's disk reads fault on guest RAM in kernel mode.
const USERFAULTFD_FLAGS: u64 = (libc::O_NONBLOCK | libc::O_CLOEXEC).cast_unsigned() as u64;

/// Why a VMM's userfaultfd could not be had.
#[derive(Debug, thiserror::Error)]
pub(crate) enum TraceError {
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
pub(super) fn open_device() -> Option<File> {
    File::options()
        .read(true)
        .write(true)
        .open("/dev/userfaultfd")
        .ok()
}

/// Takes a child that asked to be traced from its `exec` to running freely, and returns a copy of
/// the userfaultfd that it now holds. Must run on the thread that spawned the child.
///
/// The child's own descriptor stays open: were the last one to close, the kernel would fill
/// evicted pages with zeros instead of waiting for a pager.
pub(super) fn obtain_userfaultfd(
    pid: Pid,
    pidfd: &PidFd,
    inherited_device: Option<RawFd>,
) -> Result<OwnedFd, TraceError> {
    wait_for_trap(pid)?;
    let mut created = remote_syscall(pid, libc::SYS_userfaultfd, [USERFAULTFD_FLAGS, 0, 0])?;
    if let Some(device) = inherited_device {
        let device = u64::from(device.cast_unsigned());
        if created.is_err() {
            let arguments = [device, USERFAULTFD_IOC_NEW, USERFAULTFD_FLAGS];
            created = remote_syscall(pid, libc::SYS_ioctl, arguments)?;
        }
        remote_syscall(pid, libc::SYS_close, [device, 0, 0])??;
    }
    let remote = created.map_err(TraceError::UserfaultfdDenied)?;
    let copy = pidfd
        .copy_descriptor(remote as RawFd)
        .map_err(TraceError::CopyDenied)?;
    ptrace::detach(pid, None)?;
    Ok(copy)
}

/// Runs a system call in the stopped tracee, then restores its code and registers. The outer
/// error is a failure to trace, the inner one the call's own.
fn remote_syscall(
    pid: Pid,
    number: libc::c_long,
    arguments: [u64; 3],
) -> nix::Result<nix::Result<i64>> {
    let registers = ptrace::getregs(pid)?;
    let address = arch::instruction_pointer(&registers) as ptrace::AddressType;
    let code = ptrace::read(pid, address)?;
    ptrace::write(pid, address, arch::SYSCALL_THEN_TRAP)?;
    ptrace::setregs(pid, arch::with_syscall(registers, number, arguments))?;
    ptrace::cont(pid, None)?;
    wait_for_trap(pid)?;
    let result = arch::syscall_result(&ptrace::getregs(pid)?);
    ptrace::write(pid, address, code)?;
    ptrace::setregs(pid, registers)?;
    Ok(if result < 0 {
        Err(Errno::from_raw(-result as i32))
    } else {
        Ok(result)
    })
}

fn wait_for_trap(pid: Pid) -> nix::Result<()> {
    // WNOWAIT leaves a dead child for its owner to reap.
    let flags = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
    loop {
        match waitid(Id::Pid(pid), flags) {
            Ok(WaitStatus::PtraceEvent(_, Signal::SIGTRAP, _)) => return Ok(()),
            Ok(WaitStatus::PtraceEvent(_, signal, _)) => ptrace::cont(pid, signal)?,
            Ok(_) => return Err(Errno::ESRCH),
            Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno),
        }
    }
}
