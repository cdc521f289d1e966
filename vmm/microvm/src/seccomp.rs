//! The system calls that the VMM may make once it has started. Any other kills it.
//!
//! The list has no way to open a file, make a socket, start a process or map code. It does let the
//! VMM build a new KVM guest and new threads, which is what a reboot is.

use anyhow::{Context, Result};
use bellows_process::Allowlist;
use linux_raw_sys::ioctl::{FIONBIO, TUNSETOFFLOAD};

use crate::x86;

const CALLS: &[libc::c_long] = &[
    libc::SYS_eventfd2,
    libc::SYS_fallocate,
    libc::SYS_fdatasync,
    libc::SYS_fsync,
    libc::SYS_lseek,
    libc::SYS_ppoll,
    libc::SYS_pread64,
    libc::SYS_preadv,
    libc::SYS_pwrite64,
    libc::SYS_pwritev,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_writev,
];

/// Puts every thread of this process, present and future, under the filter.
pub(crate) fn confine() -> Result<()> {
    let commands = [
        libc::F_DUPFD_CLOEXEC,
        libc::F_GETFD,
        libc::F_GETFL,
        libc::F_OFD_SETLK,
        libc::F_SETFL,
    ];
    let ioctls = [x86::KVM_IOCTLS, &[FIONBIO, TUNSETOFFLOAD]].concat();
    Allowlist::new(CALLS.iter().chain(x86::SYSCALLS).copied())
        .with_threads()
        .when(libc::SYS_fcntl, 1, commands.map(i32::cast_unsigned))
        .when(libc::SYS_ioctl, 1, ioctls)
        .enforce()
        .context("cannot install the seccomp filter")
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
        let ioctl = |number: u32| [libc::SYS_ioctl, -1, number.into(), 0];
        assert_eq!(outcome(ioctl(x86::KVM_IOCTLS[0])), (Some(SURVIVED), None));
        for call in [
            [libc::SYS_openat, -1, 0, 0],
            [libc::SYS_execve, 0, 0, 0],
            [libc::SYS_socket, -1, 0, 0],
            [libc::SYS_clone, libc::CLONE_SIGHAND.into(), 0, 0],
            [libc::SYS_mprotect, 0, 0, libc::PROT_EXEC.into()],
            [libc::SYS_tgkill, -1, -1, 0],
            ioctl(linux_raw_sys::ioctl::TUNSETIFF),
        ] {
            assert_eq!(outcome(call), (None, Some(libc::SIGSYS)), "{call:?}");
        }
    }
}
