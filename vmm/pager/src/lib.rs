//! The process that backs guest RAM with a compressed store.
//!
//! One pager serves one control block. A supervisor creates each VM's [`GuestMemory`], has the VMM
//! map its RAM file shared, and hands both to a [`Pager`]. All that matters lives in those files,
//! so when a pager dies its guests only wait until another is attached to them.
//!
//! Assumptions:
//! - Guest RAM is reached only through the page tables of the VMM and of each [`BackEnd`]. A device may
//!   pin pages through them, if [`Pager::pin_test`] succeeds.
//! - The VMM keeps its own copy of the userfaultfd open. It has transparent huge pages disabled,
//!   unless [`huge_pages`] succeeded when it started.
//! - The VMM discards guest memory with a hole punch and `madvise`, which raises a remove event.
//!   If it then punches again, the pages are certain to read as zeros.

mod address_space;
mod back_end;
mod client;
mod copying;
mod discard_gate;
mod engine;
mod error;
mod guest_memory;
mod mapping;
mod pages;
mod protocol;
mod reach;
mod region;
mod server;
mod sys;
mod units;
mod view;

pub use address_space::{AddressSpace, RamMapping};
pub use back_end::BackEnd;
pub use client::Pager;
pub use copying::{Copy, CopyNews};
pub use error::Error;
pub use guest_memory::{GuestMemory, metadata_bytes, minimum_dram};
pub use protocol::{
    BlockStatus, FaultLatency, FaultWaits, Format, PROCESS_NAME, Tracking, VmOptions, VmUsage, Work,
};
pub use server::main;
pub use sys::huge::huge_pages;
