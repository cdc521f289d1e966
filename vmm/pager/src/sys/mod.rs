//! System calls, with errnos turned into outcomes. No decisions are made here.

pub(crate) mod buffer;
pub(crate) mod cipher;
pub(crate) mod huge;
pub(crate) mod journal;
pub(crate) mod mirror;
pub(crate) mod nodes;
pub(crate) mod pins;
pub(crate) mod ram;
pub(crate) mod sandbox;
pub(crate) mod spill_file;
pub(crate) mod tracker;
pub(crate) mod uffd;
pub(crate) mod unclaimed;

use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

/// The CPU time that the calling thread has used.
pub(crate) fn thread_cpu_time() -> Duration {
    read(ClockId::CLOCK_THREAD_CPUTIME_ID)
}

/// The same for all threads together.
pub(crate) fn process_cpu_time() -> Duration {
    read(ClockId::CLOCK_PROCESS_CPUTIME_ID)
}

fn read(clock: ClockId) -> Duration {
    clock_gettime(clock).expect("every Linux has it").into()
}
