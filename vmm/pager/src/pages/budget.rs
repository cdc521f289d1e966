//! A block's DRAM, which all of its pages share.

use std::ops::Deref;

use bellows_policy::{ControlBlock, Objectives, Rung, Step, Supply};

/// A control block that anyone may read, and only pages and reservations may charge.
pub(crate) struct Budget {
    block: ControlBlock,
    peak: u64,
}

impl Deref for Budget {
    type Target = ControlBlock;

    fn deref(&self) -> &ControlBlock {
        &self.block
    }
}

impl Budget {
    /// A block that has bought nothing yet, and uses `fixed_bytes`.
    pub(super) fn new(fixed_bytes: u64) -> Self {
        let mut block = ControlBlock::new(Objectives::new(0));
        block.charge(fixed_bytes);
        Self { block, peak: 0 }
    }

    /// Books a change in use, and notes the peak.
    pub(super) fn book(&mut self, change: impl FnOnce(&mut ControlBlock)) {
        change(&mut self.block);
        self.peak = self.peak.max(self.block.used());
    }

    /// Sets DRAM aside for what another thread is about to allocate.
    pub fn reserve_for(&mut self, bytes: u64) {
        self.book(|block| block.charge(bytes));
    }

    /// Undoes that.
    pub fn release(&mut self, bytes: u64) {
        self.block.refund(bytes);
    }

    /// The most that has been used at any instant.
    pub fn peak(&self) -> u64 {
        self.peak
    }

    pub fn set_objectives(&mut self, objectives: Objectives) {
        self.block.set_objectives(objectives);
    }

    pub fn resume_at(&mut self, rung: Rung) {
        self.block.resume_at(rung);
    }

    pub fn next_step(&mut self, supply: &Supply) -> Step {
        self.block.next_step(supply)
    }

    pub fn record_saving(&mut self, pages: u64, bytes: u64) {
        self.block.record_saving(pages, bytes);
    }

    pub fn record_compressed_access(&mut self) {
        self.block.record_compressed_access();
    }
}
