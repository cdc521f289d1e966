//! System calls, with errnos turned into outcomes. No decisions are made here.

pub(crate) mod buffer;
pub(crate) mod cipher;
pub(crate) mod nodes;
pub(crate) mod notes;
pub(crate) mod ram;
pub(crate) mod sandbox;
pub(crate) mod spill;
pub(crate) mod tracker;
pub(crate) mod uffd;

/// The CPU time that the calling thread has used.
pub(crate) fn thread_cpu_time() -> std::time::Duration {
    nix::time::clock_gettime(nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID)
        .expect("every Linux has this clock")
        .into()
}
