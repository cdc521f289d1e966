//! The system calls that the VMM may make once it has started. Any other kills it.
//!
//! The list has no way to open a file, make a socket, start a process or map code. It does let the
//! VMM build a new KVM guest and new threads, which is what a reboot is.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use seccompiler::SeccompCmpOp::{self, Eq, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

use crate::x86;

const UNCONDITIONAL: &[libc::c_long] = &[
    // Descriptors that are open already.
    libc::SYS_close,
    libc::SYS_fallocate,
    libc::SYS_fdatasync,
    libc::SYS_fsync,
    libc::SYS_lseek,
    libc::SYS_pread64,
    libc::SYS_preadv,
    libc::SYS_pwrite64,
    libc::SYS_pwritev,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_write,
    libc::SYS_writev,
    // Waiting.
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_eventfd2,
    libc::SYS_futex,
    libc::SYS_ppoll,
    libc::SYS_restart_syscall,
    libc::SYS_sched_yield,
    // Memory.
    libc::SYS_brk,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    // Threads. The second filter answers `clone3`.
    libc::SYS_clone3,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
];

/// Puts every thread of this process, present and future, under the filter.
pub(crate) fn confine() -> Result<()> {
    // With more arenas, glibc's allocator reads files in /proc and /sys.
    #[cfg(target_env = "gnu")]
    // SAFETY: mallopt takes two integers, and locks the allocator itself.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1)
    };
    for filter in filters()? {
        seccompiler::apply_filter_all_threads(&filter)
            .context("cannot install the seccomp filter; the kernel needs CONFIG_SECCOMP_FILTER")?;
    }
    Ok(())
}

fn filters() -> Result<[BpfProgram; 2]> {
    let number = |value: libc::c_int| u64::from(value.cast_unsigned());
    let commands = [
        libc::F_DUPFD_CLOEXEC,
        libc::F_GETFD,
        libc::F_GETFL,
        libc::F_SETFL,
    ];
    let ioctls = x86::KVM_IOCTLS
        .iter()
        .copied()
        .chain([libc::FIONBIO, libc::TUNSETOFFLOAD]);
    let (thread, code) = (number(libc::CLONE_THREAD), number(libc::PROT_EXEC));
    let plain = UNCONDITIONAL.iter().chain(x86::SYSCALLS);
    let mut allowed: BTreeMap<_, _> = plain.map(|&call| (call, Vec::new())).collect();
    allowed.extend([
        (libc::SYS_clone, when(0, MaskedEq(thread), [thread])?),
        (libc::SYS_fcntl, when(1, Eq, commands.map(number))?),
        (libc::SYS_ioctl, when(1, Eq, ioctls)?),
        (libc::SYS_mmap, when(2, MaskedEq(code), [0])?),
        (libc::SYS_mprotect, when(2, MaskedEq(code), [0])?),
        (libc::SYS_prctl, when(0, Eq, [number(libc::PR_SET_NAME)])?),
        (libc::SYS_tgkill, when(0, Eq, [std::process::id().into()])?),
    ]);
    // A filter cannot read the flags of `clone3`. Told that there is none, libc uses `clone`.
    let clone3 = BTreeMap::from([(libc::SYS_clone3, Vec::new())]);
    let absent = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
    let (allow, kill) = (SeccompAction::Allow, SeccompAction::KillProcess);
    let arch = std::env::consts::ARCH.try_into()?;
    Ok([
        SeccompFilter::new(clone3, allow.clone(), absent, arch)?.try_into()?,
        SeccompFilter::new(allowed, kill, allow, arch)?.try_into()?,
    ])
}

/// Rules that allow a call when its `argument` compares true with one of `values`.
fn when(
    argument: u8,
    comparison: SeccompCmpOp,
    values: impl IntoIterator<Item = u64>,
) -> Result<Vec<SeccompRule>> {
    let rule = |value| {
        let width = SeccompCmpArgLen::Dword;
        let condition = SeccompCondition::new(argument, width, comparison.clone(), value)?;
        Ok(SeccompRule::new(vec![condition])?)
    };
    values.into_iter().map(rule).collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;
    use std::sync::mpsc;
    use std::thread;

    use nix::sys::resource::{Resource, setrlimit};

    use super::*;

    const CASE: &str = "BELLOWS_TEST_SYSTEM_CALL";
    /// Tells a child that lived from one that ran no test.
    const SURVIVED: i32 = 42;

    /// Makes the call from a thread that is older than the filter.
    fn call_confined(call: &str) -> ! {
        let call: [libc::c_long; 4] = serde_json::from_str(call).unwrap();
        setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
        let (sender, confined) = mpsc::sync_channel(0);
        let older = thread::spawn(move || {
            confined.iter().take(2).for_each(drop);
            // SAFETY: every pointer among the arguments is null.
            unsafe { libc::syscall(call[0], call[1], call[2], call[3], 0, 0, 0) };
        });
        sender.send(()).unwrap();
        confine().unwrap();
        sender.send(()).unwrap();
        older.join().unwrap();
        thread::spawn(|| ()).join().unwrap();
        std::process::exit(SURVIVED)
    }

    #[test]
    fn a_call_outside_the_list_kills_the_process() {
        if let Ok(call) = std::env::var(CASE) {
            call_confined(&call);
        }
        let outcome = |call: [libc::c_long; 4]| {
            let mut child = Command::new(std::env::current_exe().unwrap());
            child.arg("a_call_outside_the_list_kills_the_process");
            let status = child
                .env(CASE, format!("{call:?}"))
                .output()
                .unwrap()
                .status;
            (status.code(), status.signal())
        };
        let ioctl = |number: u64| [libc::SYS_ioctl, -1, number.cast_signed(), 0];
        assert_eq!(outcome(ioctl(x86::KVM_IOCTLS[0])), (Some(SURVIVED), None));
        for call in [
            [libc::SYS_openat, -1, 0, 0],
            [libc::SYS_execve, 0, 0, 0],
            [libc::SYS_socket, -1, 0, 0],
            [libc::SYS_clone, libc::CLONE_SIGHAND.into(), 0, 0],
            [libc::SYS_mprotect, 0, 0, libc::PROT_EXEC.into()],
            [libc::SYS_tgkill, -1, -1, 0],
            ioctl(libc::TUNSETIFF),
        ] {
            assert_eq!(outcome(call), (None, Some(libc::SIGSYS)), "{call:?}");
        }
    }
}
