//! Filters on the system calls that a process may make.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;

use libc::c_long;
use seccompiler::SeccompCmpOp::{self, Eq, Ge, Lt, MaskedEq};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition, SeccompFilter, SeccompRule,
};

/// What any Rust program with threads needs. None of it reaches outside the process.
const RUNTIME: &[c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getpid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_madvise,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_read,
    libc::SYS_restart_syscall,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_sigaltstack,
    libc::SYS_write,
];

/// Each call, with the rules of which it must meet one, if there are any. Any other call kills.
#[must_use]
pub struct Allowlist(BTreeMap<c_long, Vec<SeccompRule>>);

impl Allowlist {
    /// Allows `calls`, and what a program needs to run. It may not map code.
    pub fn new(calls: impl IntoIterator<Item = c_long>) -> Self {
        let calls = RUNTIME.iter().copied().chain(calls);
        let code = MaskedEq(libc::PROT_EXEC.cast_unsigned().into());
        Self(calls.map(|call| (call, Vec::new())).collect())
            .compare(libc::SYS_mmap, 2, &code, [0])
            .compare(libc::SYS_mprotect, 2, &code, [0])
            .when(libc::SYS_prctl, 0, [libc::PR_SET_NAME.cast_unsigned()])
            .when(libc::SYS_tgkill, 0, [std::process::id()])
    }

    /// Allows `call` when its `argument`, counted from zero, is one of `values`.
    pub fn when(self, call: c_long, argument: u8, values: impl IntoIterator<Item = u32>) -> Self {
        self.compare(call, argument, &Eq, values)
    }

    /// Allows new threads, but no new process.
    pub fn with_threads(mut self) -> Self {
        let thread = libc::CLONE_THREAD.cast_unsigned();
        self.0.insert(libc::SYS_clone3, Vec::new());
        self.compare(libc::SYS_clone, 0, &MaskedEq(thread.into()), [thread])
    }

    fn compare(
        mut self,
        call: c_long,
        argument: u8,
        comparison: &SeccompCmpOp,
        values: impl IntoIterator<Item = u32>,
    ) -> Self {
        let rule = |value| rule([low_half(argument, comparison.clone(), value)]);
        self.0.insert(call, values.into_iter().map(rule).collect());
        self
    }

    /// Puts every thread of this process, present and future, under the list.
    pub fn enforce(self) -> io::Result<()> {
        // With more arenas, glibc's allocator reads files in /proc and /sys.
        #[cfg(target_env = "gnu")]
        // SAFETY: mallopt takes two integers, and locks the allocator itself.
        unsafe {
            libc::mallopt(libc::M_ARENA_MAX, 1)
        };
        self.install().map_err(explain)
    }

    fn install(self) -> seccompiler::Result<()> {
        // A filter cannot read the flags of `clone3`. Told that there is none, libc uses `clone`.
        let clone3 = BTreeMap::from([(libc::SYS_clone3, Vec::new())]);
        let absent = SeccompAction::Errno(libc::ENOSYS.cast_unsigned());
        let (allow, kill) = (SeccompAction::Allow, SeccompAction::KillProcess);
        let arch = std::env::consts::ARCH.try_into()?;
        for filter in [
            SeccompFilter::new(clone3, allow.clone(), absent, arch)?,
            SeccompFilter::new(self.0, kill, allow, arch)?,
        ] {
            seccompiler::apply_filter_all_threads(&BpfProgram::try_from(filter)?)?;
        }
        Ok(())
    }
}

/// The calls of one number in which an argument, counted from zero, has `value` under `mask`.
#[derive(Clone, Copy)]
pub struct Denial {
    /// The call's number.
    pub call: c_long,
    /// Which argument to look at.
    pub argument: u8,
    /// Which of its bits.
    pub mask: u32,
    /// What they are in a call to deny.
    pub value: u32,
}

/// Makes these calls fail with `EINVAL`, in this thread and in all that it starts or becomes.
pub fn deny(denials: &[Denial]) -> io::Result<()> {
    deny_groups(denials.chunks(1))
}

/// Like [`deny`], for the calls that meet all denials of a group. Each group is of one call.
pub fn deny_groups<'a>(groups: impl IntoIterator<Item = &'a [Denial]>) -> io::Result<()> {
    let program = compile(groups, SeccompAction::Errno(libc::EINVAL.cast_unsigned()))?;
    seccompiler::apply_filter(&program).map_err(explain)
}

/// A filter that takes `action` on the calls that match all of a group, and allows any other.
pub(crate) fn compile<'a>(
    groups: impl IntoIterator<Item = &'a [Denial]>,
    action: SeccompAction,
) -> io::Result<BpfProgram> {
    compile_within(groups.into_iter().map(|group| (group, None)), action)
}

/// The same, where a group may also need the call's first argument to lie in a range.
pub(crate) fn compile_within<'a>(
    groups: impl IntoIterator<Item = (&'a [Denial], Option<&'a Range<u64>>)>,
    action: SeccompAction,
) -> io::Result<BpfProgram> {
    let mut rules: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (group, range) in groups {
        let tests =
            (group.iter()).map(|it| low_half(it.argument, MaskedEq(it.mask.into()), it.value));
        let bounds = range
            .into_iter()
            .flat_map(|it| [(Ge, it.start), (Lt, it.end)]);
        let bounds =
            bounds.map(|(is, bound)| SeccompCondition::new(0, SeccompCmpArgLen::Qword, is, bound));
        rules
            .entry(group[0].call)
            .or_default()
            .push(rule(tests.chain(bounds)));
    }
    let build = || {
        let arch = std::env::consts::ARCH.try_into()?;
        Ok(SeccompFilter::new(rules, SeccompAction::Allow, action, arch)?.try_into()?)
    };
    build().map_err(explain)
}

type Condition = Result<SeccompCondition, seccompiler::BackendError>;

fn low_half(argument: u8, comparison: SeccompCmpOp, value: u32) -> Condition {
    SeccompCondition::new(argument, SeccompCmpArgLen::Dword, comparison, value.into())
}

fn rule(conditions: impl IntoIterator<Item = Condition>) -> SeccompRule {
    (conditions.into_iter().collect::<Result<_, _>>())
        .and_then(SeccompRule::new)
        .expect("a system call has six arguments")
}

fn explain(cause: seccompiler::Error) -> io::Error {
    io::Error::other(format!("{cause}; the kernel needs CONFIG_SECCOMP_FILTER"))
}
