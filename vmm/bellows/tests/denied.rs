//! A host that denies what Bellows needs, as a container's seccomp profile does.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::process::Command;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule,
};

const USERFAULTFD_IOC_NEW: u64 = 0xaa00;

/// What `bellows run` says when `call` fails with `EPERM`, and so does `/dev/userfaultfd`.
fn error_without(call: libc::c_long) -> String {
    let (width, equals) = (SeccompCmpArgLen::Dword, SeccompCmpOp::Eq);
    let through_device = SeccompCondition::new(1, width, equals, USERFAULTFD_IOC_NEW).unwrap();
    let denied = BTreeMap::from([
        (call, Vec::new()),
        (
            libc::SYS_ioctl,
            vec![SeccompRule::new(vec![through_device]).unwrap()],
        ),
    ]);
    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    let arch = std::env::consts::ARCH.try_into().unwrap();
    let filter = SeccompFilter::new(denied, SeccompAction::Allow, refuse, arch).unwrap();
    let filter = BpfProgram::try_from(filter).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_bellows"));
    command.args("run --vmm qemu --memory 1G --dram 256M --kernel /bin/sh".split(' '));
    command.env("BELLOWS_QEMU", "/bin/sleep");
    let apply = move || seccompiler::apply_filter(&filter).map_err(std::io::Error::other);
    // SAFETY: applying a filter makes two system calls, and allocates only to report a failure.
    let output = unsafe { command.pre_exec(apply) }.output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(
        (output.status.code(), error.lines().count()),
        (Some(1), 1),
        "{error}"
    );
    error
}

#[test]
fn a_denied_userfaultfd_names_the_settings() {
    let error = error_without(libc::SYS_userfaultfd);
    assert!(
        error.contains("vm.unprivileged_userfaultfd") && error.contains("/dev/userfaultfd"),
        "{error}"
    );
}

#[test]
fn a_denied_ptrace_names_the_settings() {
    let error = error_without(libc::SYS_ptrace);
    for setting in [
        "kernel.yama.ptrace_scope",
        "deny_ptrace",
        "CAP_SYS_PTRACE",
        "seccomp",
    ] {
        assert!(error.contains(setting), "{error}");
    }
}
