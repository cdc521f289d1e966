//! What a block and its pager's supervisor both see.
#![expect(missing_docs, reason = "the fields are named as in a status")]

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Instant;

use bellows_pager::{AddressSpace, BackEnd, GuestMemory, VmOptions, VmUsage, Work};
use bellows_policy::tuning::STORE_HEAP_BYTES;
use bellows_policy::{Objectives, PAGE_BYTES, Rung};
use bellows_process::PidFd;

use crate::bell::Bell;

/// Parts a VM's name from the number of a bank. No VM's name has it.
const BANK_MARK: char = '+';

/// What the pager calls one of a VM's RAM files. The first has the VM's own name.
pub fn bank_name(vm: &str, number: u32) -> String {
    match number {
        0 => vm.to_owned(),
        _ => format!("{vm}{BANK_MARK}{number}"),
    }
}

/// The VM that has the bank of this name.
pub fn vm_of(bank: &str) -> &str {
    bank.split_once(BANK_MARK).map_or(bank, |(vm, _)| vm)
}

/// What is kept back from the purchase for the pager's heap, for each bank but a VM's first.
pub fn heap_bytes(bank_bytes: u64) -> u64 {
    (STORE_HEAP_BYTES + bank_bytes / PAGE_BYTES).next_multiple_of(PAGE_BYTES)
}

/// All that a pager needs to take one of a VM's banks over. Most VMs have one.
pub struct Member {
    pub name: String,
    pub memory: Arc<GuestMemory>,
    pub address_space: AddressSpace,
    pub back_ends: Vec<Arc<BackEnd>>,
    pub options: VmOptions,
}

/// The figures that a block's VMs have in common.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    pub dram_bytes: u64,
    pub used_bytes: u64,
    pub wants_visit: bool,
    pub compressed_page_accesses: u64,
    pub rung: Rung,
    pub grace_bytes: u64,
    pub compressed_memory_faults: u64,
    pub work: Work,
    pub pager_pid: u32,
    pub pager_restarts: u64,
    /// Each VM's share of the fixed cost of the pager and of this process.
    pub overhead_bytes: u64,
}

#[derive(Default)]
pub struct Shared {
    pub summary: Summary,
    /// Each attached bank's figures, or why the pager refused it.
    pub vms: HashMap<String, Result<VmUsage, String>>,
    /// The most that each VM's banks were seen to use and to spill together.
    pub peaks: HashMap<String, (u64, u64)>,
    /// What each VM's keeper last refused or failed at, and when.
    pub concerns: HashMap<String, (String, Instant)>,
    /// How many back ends each VM's keeper has put behind a gate so far.
    pub back_ends: HashMap<String, usize>,
    /// The reboots that it has seen, until the VM's supervisor has counted them.
    pub reboots: HashMap<String, u64>,
    /// Why the VMs must stay paused, while pagers keep dying.
    pub trouble: Option<String>,
    /// Why a running VM has no pager, for each that the present one would not take over.
    pub refusals: HashMap<String, String>,
    /// What became of the last pager that died.
    pub last_death: Option<String>,
    /// Why the latest pager cannot tell pinned pages, if it cannot.
    pub no_pin_test: Option<String>,
    pub pager: Option<PidFd>,
    /// What the pager should enforce, which it may not have been told yet.
    pub objectives: Option<Objectives>,
    /// The purchase, or more while the block may still hold more.
    pub held_bytes: u64,
    /// No more pagers are wanted.
    pub closing: bool,
    /// Rung whenever the figures may have changed.
    pub(crate) listeners: Vec<Weak<Bell>>,
}

impl Shared {
    pub(crate) fn ring_listeners(&mut self) {
        (self.listeners).retain(|bell| bell.upgrade().inspect(|bell| bell.ring()).is_some());
    }
}
