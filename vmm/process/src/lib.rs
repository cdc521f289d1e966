//! System calls by which Bellows' processes find, equip, trace and confine one another. It knows
//! nothing of guests, and makes no decision about them.

mod arch;
pub mod cgroup;
pub mod channel;
pub mod child;
pub mod divert;
pub mod gate;
pub mod huge;
pub mod lock;
mod maps;
mod pidfd;
mod remote;
pub mod rights;
mod seccomp;
pub mod trace;

pub use child::forbid_core_dumps;
pub use maps::memory_maps;
pub use pidfd::PidFd;
pub use seccomp::{Allowlist, Denial, deny, deny_groups};
