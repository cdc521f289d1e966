//! A block's objectives and its balance: Table 1 of the DMU paper.

use serde::{Deserialize, Serialize};

use crate::units::{BATCH_BYTES, GRACE_BYTES, MIB};

/// What faults leave free: one batch on its way to the store, and one cluster.
pub(crate) const HELD_BACK_BYTES: u64 = BATCH_BYTES + BATCH_BYTES / 2;

/// What the operator asks of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objectives {
    /// Total Allocation: the DRAM that was bought. This one is a hard limit.
    pub dram_bytes: u64,
    /// Unused Allocation: DRAM to keep free by compressing. Best effort, and never raises a fault.
    pub keep_unused_bytes: u64,
    /// Recently used memory that stays uncompressed, even if the balloon must make room for it.
    pub min_uncompressed_bytes: u64,
}

impl Objectives {
    /// A purchase of `dram_bytes` with nothing else asked for.
    pub fn new(dram_bytes: u64) -> Self {
        Self {
            dram_bytes,
            keep_unused_bytes: 0,
            min_uncompressed_bytes: 0,
        }
    }
}

/// How far up the ladder a block's compressed-memory faults have taken it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Rung {
    /// The block fits, with or without compression.
    #[default]
    Within,
    /// After one fault: the grace is lent and the balloon inflates.
    Ballooning,
    /// After a second fault: cold pages go to the spill file.
    Spilling,
}

/// The objectives and the balance of the VMs that share one purchase, in one cache line.
#[derive(Clone, Debug)]
#[repr(align(64))]
pub struct ControlBlock {
    objectives: Objectives,
    used: u64,
    /// What the block may still hold above its purchase because the purchase was lowered.
    overdraft: u64,
    compressed_page_accesses: u64,
    pub(crate) compressed_memory_faults: u32,
    /// What the store has taken for pages whose old place has not been freed yet.
    moving: u32,
    /// Running mean of the bytes that compressing one page has freed.
    pub(crate) mean_saving: u32,
    pub(crate) rung: Rung,
}

const _: () = assert!(size_of::<ControlBlock>() == 64);

impl ControlBlock {
    /// An empty block.
    pub fn new(objectives: Objectives) -> Self {
        Self {
            objectives,
            used: 0,
            overdraft: 0,
            compressed_page_accesses: 0,
            compressed_memory_faults: 0,
            moving: 0,
            mean_saving: 0,
            rung: Rung::Within,
        }
    }

    /// The current objectives.
    pub fn objectives(&self) -> Objectives {
        self.objectives
    }

    /// Changes the objectives. Use above a lowered purchase becomes an overdraft that only shrinks.
    pub fn set_objectives(&mut self, objectives: Objectives) {
        let before = self.objectives.dram_bytes + self.overdraft;
        self.objectives = objectives;
        self.overdraft = before.saturating_sub(objectives.dram_bytes);
        self.trim_overdraft();
    }

    /// Books DRAM that a page took: it was first touched, or made uncompressed.
    pub fn charge(&mut self, bytes: u64) {
        self.used += bytes;
    }

    /// Books DRAM that the store took, for pages whose old place is about to be freed.
    pub fn charge_for_move(&mut self, bytes: u64) {
        self.used += bytes;
        self.moving = (self.moving).saturating_add(bytes.try_into().unwrap_or(u32::MAX));
    }

    /// Books DRAM that was freed: a page was compressed, spilled or discarded.
    pub fn credit(&mut self, bytes: u64) {
        self.used -= bytes;
        let moved = self.moving.min(bytes.try_into().unwrap_or(u32::MAX));
        self.moving -= moved;
        let gain = bytes - u64::from(moved);
        // Half of the gain repays the overdraft and half serves faults, so that a shrinking guest
        // keeps running and still cannot keep the block from shrinking.
        self.overdraft = self.overdraft.saturating_sub(gain / 2);
        self.trim_overdraft();
    }

    /// Undoes a charge for what was set aside and is about to be booked, or was never taken. It is no
    /// gain, and so repays no overdraft.
    pub fn refund(&mut self, bytes: u64) {
        self.used -= bytes;
    }

    fn trim_overdraft(&mut self) {
        let excess = self.used.saturating_sub(self.objectives.dram_bytes);
        let allowed = if excess == 0 {
            0
        } else {
            excess + self.reserve()
        };
        self.overdraft = self.overdraft.min(allowed);
    }

    /// Books that trying to compress `pages` pages freed `bytes` in all.
    pub fn record_saving(&mut self, pages: u64, bytes: u64) {
        if let Some(each) = bytes.checked_div(pages) {
            let mean = (u64::from(self.mean_saving) * 7 + each) / 8;
            self.mean_saving = mean.try_into().unwrap_or(u32::MAX);
        }
    }

    /// Books a guest access that found its page compressed.
    pub fn record_compressed_access(&mut self) {
        self.compressed_page_accesses += 1;
    }

    /// DRAM in use.
    pub fn used(&self) -> u64 {
        self.used
    }

    /// The paper's Unused Allocation: the purchase and any grace, less what is used.
    pub fn unused(&self) -> i64 {
        self.balance() + self.grace_lent().cast_signed()
    }

    /// The purchase less what is used.
    pub(crate) fn balance(&self) -> i64 {
        self.objectives.dram_bytes.cast_signed() - self.used.cast_signed()
    }

    /// The grace, while it is lent.
    pub fn grace_lent(&self) -> u64 {
        if self.rung == Rung::Within {
            0
        } else {
            GRACE_BYTES
        }
    }

    /// The last of the grace is left for the pager's heap and stacks, so that the limit holds even
    /// for someone who counts those too.
    pub(crate) fn usable_grace(&self) -> u64 {
        self.grace_lent().saturating_sub(2 * MIB)
    }

    /// DRAM above a lowered purchase that has not been given back yet.
    pub fn overdraft(&self) -> u64 {
        self.overdraft
    }

    /// DRAM that faults may take now.
    pub fn room(&self) -> u64 {
        self.cold_room()
            .saturating_sub(HELD_BACK_BYTES - BATCH_BYTES)
    }

    /// DRAM that the cold tier may take now.
    ///
    /// One batch is held back, because a batch enters the store before its pages leave RAM.
    pub fn cold_room(&self) -> u64 {
        let ceiling = self.objectives.dram_bytes + self.overdraft + self.usable_grace();
        ceiling.saturating_sub(self.used + BATCH_BYTES)
    }

    /// DRAM kept free ahead of demand, so that a fault seldom waits for compression.
    pub fn reserve(&self) -> u64 {
        (self.objectives.dram_bytes / 64).clamp(MIB, 8 * MIB)
    }

    /// The block's place on the ladder.
    pub fn rung(&self) -> Rung {
        self.rung
    }

    /// Carries on from where another pager left the block, without raising its faults again.
    pub fn resume_at(&mut self, rung: Rung) {
        self.rung = rung;
    }

    /// Guest accesses that found their page compressed.
    pub fn compressed_page_accesses(&self) -> u64 {
        self.compressed_page_accesses
    }

    /// Compressed-memory faults raised so far.
    pub fn compressed_memory_faults(&self) -> u64 {
        self.compressed_memory_faults.into()
    }
}
