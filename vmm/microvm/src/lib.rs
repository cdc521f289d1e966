//! The built-in microVM: one KVM guest in a process of its own.
//!
//! A driver prepares a [`Launch`], starts its command, and steers the VMM through [`Control`]. The
//! command is the running program again, which must hand over to [`main`] when its `argv[0]` is
//! [`PROCESS_NAME`].
//!
//! Assumptions:
//! - The guest is hostile, and so is a saved state. The driver is not.
//! - Any access to guest RAM can wait for a pager without limit. So the control thread makes none,
//!   and shares no lock with a thread that is making one.

mod control;
mod devices;
mod launch;
mod locks;
mod machine;
mod protocol;
mod ram;
mod seccomp;
mod serial;
mod server;
mod shape;
mod state;
mod switchboard;
mod threads;
mod vcpu;
mod x86;

pub use control::Control;
pub use launch::{Config, Disk, Launch, Net, Saved, open_locked};
pub use protocol::{Status, Wanted};
pub use server::main;

/// The VMM's `argv[0]` and process name.
pub const PROCESS_NAME: &str = "bellows-vmm";
pub use x86::{CpuOffer, lacks_nested_state};
