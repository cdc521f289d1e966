//! A harness that runs the `bellows` command as a user would, and measures it from outside.
//!
//! It shares no code with the product's accounting. Every run is metered from the kernel's own
//! figures, has a deadline, and is killed when its handle is dropped. `docs/internals/testing.md`
//! lists its settings.

mod baseline;
mod cgroup;
mod client;
pub mod compat;
mod daemon;
mod files;
mod host;
mod lab;
mod lines;
mod link;
mod meter;
mod namespace;
mod notes;
mod piped;
mod programs;
mod run;
mod scratch;
mod server;
mod skip;
mod slow_disk;
mod small_disk;
mod status;
mod suite;
mod tenant;
mod terminal;
mod vm;
mod workload_page;

pub use baseline::{Baseline, Unpaged};
pub use cgroup::{Cgroup, Charge, counter};
pub use client::{Client, Response, number};
pub use daemon::Daemon;
pub use files::{Reading, VmFiles, for_each_page};
pub use host::{Host, Vmm};
pub use lab::{LAB_KERNELS, Lab, swap_device};
pub use link::Link;
pub use meter::{children, pager_of, status_field};
pub use namespace::{isolate, private_network};
pub use notes::{add_note, take_notes};
pub use piped::Piped;
pub use programs::{
    bellows_binary, installed, output, qemu, qemu_major, rust_vmm, spawn_tied, withhold_pin_test,
};
pub use run::{Ending, Run};
pub use scratch::scratch;
pub use server::Server;
pub use skip::{Skip, is_full_run};
pub use slow_disk::SlowDisk;
pub use small_disk::SmallDisk;
pub use status::{FaultLatency, Status};
pub use suite::{Suite, Test};
pub use tenant::Tenant;
pub use terminal::{Terminal, raw_terminal};
pub use vm::{Guest, Timed, Vm, VmBuilder, linux_cmdline};
pub use workload_page::workload_page;

/// Bytes in a page.
pub const PAGE: u64 = 4096;
/// [`PAGE`], as a length in memory.
pub const PAGE_LEN: usize = 4096;
/// Bytes in a mebibyte.
pub const MIB: u64 = 1 << 20;
/// What a block may use above its DRAM.
pub const GRACE: u64 = 10 * MIB;
/// What a daemon sets aside for the grace and processes of a VM of up to 1 GiB.
pub const RESERVED_PER_VM: u64 = GRACE + 16 * MIB;

/// A size as it is printed.
pub fn mib(bytes: u64) -> String {
    format!("{:.1} MiB", bytes as f64 / MIB as f64)
}
