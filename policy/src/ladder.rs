//! The ladder: what a block does next to stay inside its DRAM.

use std::time::Duration;

use crate::balloon::Pressure;
use crate::control_block::{ControlBlock, HELD_BACK_BYTES, Rung};
use crate::recency::LENT_PAGES;
use crate::units::{BATCH_BYTES, GRACE_BYTES, MIB, PAGE_BYTES};

/// How long the balloon has to bring a block back inside its purchase.
const GRACE_PERIOD: Duration = Duration::from_secs(20);

/// Where a block's memory is, as far as the ladder cares. All sizes are bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Supply {
    /// Metadata, staging buffers and pinned pages, which nothing can shrink.
    pub fixed: u64,
    /// Uncompressed pages on the recency list.
    pub listed: u64,
    /// Uncompressed pages that are lent to scans, and so are in the store as well.
    pub lent: u64,
    /// Pages that are being compressed now.
    pub in_flight: u64,
    /// DRAM that the store's arena takes.
    pub arena: u64,
    /// The part of the arena that compaction would return.
    pub reclaimable: u64,
    /// Pages in spill files.
    pub spilled: u64,
    /// Whether incompressible pages are due a check for new contents.
    pub recheck_due: bool,
    /// Whether there are pages that the cold tier would make denser, and it is keeping up.
    pub can_densify: bool,
    /// Whether the ring is working off the block's overdraft, at the host's pace.
    pub paced: bool,
    /// How long the block has been above its purchase, with the cold tier not growing.
    pub overdrawn_for: Duration,
}

/// One bounded piece of background work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing, until the guest or a batch in flight changes things.
    Rest,
    /// Close holes in the arena.
    Compact,
    /// Compress a batch from the cold end.
    Compress,
    /// Take back a batch of lent pages.
    Recall,
    /// Put incompressible pages that were touched back on the recency list.
    Recheck,
    /// Move pages to the cold tier, however young they are.
    Densify,
    /// Write a batch of cold pages to the spill file.
    Spill,
    /// Bring a batch of spilled pages back.
    Unspill,
}

impl ControlBlock {
    /// Moves the block up or down the ladder and says what to do next.
    ///
    /// A compressed-memory fault is the move up a rung, so it is raised once per crossing.
    pub fn next_step(&mut self, supply: &Supply) -> Step {
        self.descend();
        let reserve = self.reserve();
        let balance = self.balance();
        // Until compression runs out, an overdraft is the ring's to work off.
        let allowance = if supply.paced && self.can_compress(supply) {
            self.overdraft()
        } else {
            0
        };
        let short = balance + allowance.cast_signed() + supply.in_flight.cast_signed()
            < self.goal(supply).cast_signed();
        let tolerated = if short {
            BATCH_BYTES.max(supply.arena / 128)
        } else {
            MIB.max(supply.arena / 96)
        };
        if supply.reclaimable >= tolerated {
            return Step::Compact;
        }
        if supply.spilled > 0 && balance > (2 * reserve).cast_signed() {
            return Step::Unspill;
        }
        if !short {
            return Step::Rest;
        }
        if self.can_compress(supply) {
            return Step::Compress;
        }
        if supply.lent > 0 && (self.rung == Rung::Spilling || self.is_out_of_credit(supply)) {
            return Step::Recall;
        }
        if supply.reclaimable > 0 {
            return Step::Compact;
        }
        if supply.recheck_due {
            return Step::Recheck;
        }
        // The cold tier is too slow to spare the guest its balloon, but comes before the disk.
        let densify = supply.can_densify && supply.overdrawn_for <= GRACE_PERIOD;
        let top = if densify {
            Rung::Ballooning
        } else {
            Rung::Spilling
        };
        // Compression is not enough. A batch in flight may yet prove that wrong.
        if supply.in_flight == 0 {
            while self.rung < top && self.is_out_of_credit(supply) {
                self.rung = if self.rung == Rung::Within {
                    Rung::Ballooning
                } else {
                    Rung::Spilling
                };
                self.compressed_memory_faults = self.compressed_memory_faults.saturating_add(1);
            }
        }
        if self.rung == Rung::Spilling && balance < reserve.cast_signed() {
            Step::Spill
        } else if supply.can_densify {
            Step::Densify
        } else {
            Step::Rest
        }
    }

    fn is_out_of_credit(&self, supply: &Supply) -> bool {
        let left = self.balance() + self.usable_grace().cast_signed();
        // A fault that has to wait for room must always count.
        let least = (self.reserve() / 2).max(HELD_BACK_BYTES + BATCH_BYTES);
        left < least.cast_signed() || supply.overdrawn_for > GRACE_PERIOD
    }

    fn descend(&mut self) {
        if self.unused() > (2 * GRACE_BYTES).cast_signed() {
            self.rung = Rung::Within;
        } else if self.rung == Rung::Spilling && self.balance() > (2 * self.reserve()).cast_signed()
        {
            self.rung = Rung::Ballooning;
        }
    }

    /// The balance that compression works towards.
    fn goal(&self, supply: &Supply) -> u64 {
        let to_repay_grace = if self.rung == Rung::Within {
            0
        } else {
            GRACE_BYTES + MIB
        };
        let to_unspill = if supply.spilled == 0 {
            0
        } else {
            2 * self.reserve() + MIB
        };
        self.reserve().max(to_repay_grace).max(to_unspill)
    }

    /// Recently used memory that is never compressed.
    ///
    /// Without `min_uncompressed` a little is still kept, or the guest would thrash before the
    /// balloon was ever asked. More is kept beside incompressible pages: new ones stream through the
    /// list, and would push the hot pages out of a short one. The floor always leaves the rest of
    /// the ladder room to work.
    fn floor(&self, supply: &Supply) -> u64 {
        let objectives = self.objectives();
        let others = supply.fixed + supply.listed + supply.lent + supply.in_flight + supply.arena;
        let incompressible = self.used().saturating_sub(others);
        let wanted = (objectives.dram_bytes / 16)
            .max(incompressible / 6)
            .clamp(8 * MIB, 64 * MIB)
            .max(objectives.min_uncompressed_bytes);
        let working_room = supply.fixed + GRACE_BYTES + 2 * self.reserve() + 2 * MIB;
        wanted.min(objectives.dram_bytes.saturating_sub(working_room))
    }

    /// The part of the floor that was asked for. Loans do not count towards it, as they soon end.
    fn promised(&self, supply: &Supply) -> u64 {
        self.floor(supply)
            .min(self.objectives().min_uncompressed_bytes)
    }

    pub(crate) fn can_compress(&self, supply: &Supply) -> bool {
        supply.listed >= self.promised(supply) + BATCH_BYTES
            && supply.listed + supply.lent >= self.floor(supply) + BATCH_BYTES
    }

    /// Whether a scan should only borrow its pages: they would displace others, and the loans would
    /// be a small part of what is uncompressed.
    pub fn can_lend(&self, supply: &Supply) -> bool {
        self.rung != Rung::Spilling
            && supply.listed >= self.promised(supply)
            && self.balance() < (self.goal(supply) + self.reserve()).cast_signed()
            && supply.listed + supply.lent >= 3 * u64::from(LENT_PAGES.start) * PAGE_BYTES
    }

    /// Whether a page that comes back should keep its copy, in case it leaves unchanged: it is likely
    /// to leave again, and the block can spare the room.
    pub fn keeps_copies(&self, supply: &Supply) -> bool {
        self.rung == Rung::Within
            && self.balance() < (2 * self.reserve()).cast_signed()
            && supply.listed >= self.floor(supply) * 3 / 2
    }

    /// Whether the block belongs on the ring: it is shrinking or short of `keep_unused`, and has
    /// something left to compress.
    pub fn wants_visit(&self, supply: &Supply) -> bool {
        (self.overdraft() > 0 || self.is_short_of_unused(supply)) && self.can_compress(supply)
    }

    /// Whether less is unused than `keep_unused` asks for.
    pub fn is_short_of_unused(&self, supply: &Supply) -> bool {
        let unused = self.balance() + supply.in_flight.cast_signed();
        let keep_unused = self.objectives().keep_unused_bytes;
        keep_unused > 0 && unused < keep_unused.cast_signed()
    }

    /// Whether the block is close enough to a limit to find out which pages are cold.
    pub fn should_track(&self) -> bool {
        let objectives = self.objectives();
        self.balance() < (objectives.dram_bytes / 8 + objectives.keep_unused_bytes).cast_signed()
    }

    /// DRAM that the block could take before [`Self::should_track`] holds. Only this goes to the parts
    /// of huge pages that the guest has not asked for.
    pub fn spare(&self) -> u64 {
        let objectives = self.objectives();
        let kept = objectives.dram_bytes / 8 + objectives.keep_unused_bytes;
        (objectives.dram_bytes).saturating_sub(self.used() + kept)
    }

    /// Whether the store has grown so large that a denser, slower codec pays.
    pub fn wants_density(&self, supply: &Supply) -> bool {
        supply.arena > self.objectives().dram_bytes / 4
    }

    /// Whether making cold pages denser would spare hotter ones from compression, or end a fault.
    ///
    /// It starts a little ahead of compression. With more than that unused, it would only spend CPU
    /// to leave DRAM idle that is paid for.
    pub fn wants_cold_tier(&self, supply: &Supply) -> bool {
        let unused = self.balance() + (self.overdraft() + supply.reclaimable).cast_signed();
        unused < (self.goal(supply) + self.reserve() / 2).cast_signed()
    }

    /// What the balloons of the block's VMs should take or may give back, all together.
    pub fn pressure(&self, supply: &Supply) -> Pressure {
        let compressible = supply.listed.saturating_sub(self.floor(supply)) / PAGE_BYTES;
        let potential = compressible * u64::from(self.mean_saving) + supply.reclaimable;
        let have = self.objectives().dram_bytes + potential;
        let need = self.used() + supply.spilled + self.goal(supply);
        let faulted = self.rung != Rung::Within || supply.spilled > 0;
        Pressure {
            shortfall_bytes: if faulted {
                need.saturating_sub(have)
            } else {
                0
            },
            surplus_bytes: have.saturating_sub(need),
            guaranteed_bytes: self.objectives().dram_bytes,
        }
    }
}
