//! How much of a snapshot's compressed pages a block keeps in DRAM. They are on a disk too, so they are
//! the cheapest thing to give up.

use crate::control_block::{ControlBlock, Rung};
use crate::ladder::Supply;

impl ControlBlock {
    /// The most to keep of snapshots of which the block's VMs still need about `needed_bytes`. With none,
    /// there is no reason to give up any.
    pub fn snapshot_allowance(&self, supply: &Supply, needed_bytes: u64) -> Option<u64> {
        let is_short = self.balance() < self.reserve().cast_signed();
        match () {
            () if self.rung != Rung::Within || is_short && !self.can_compress(supply) => Some(0),
            () if self.should_track() => Some(needed_bytes.min(self.objectives().dram_bytes / 2)),
            () => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control_block::Objectives;
    use crate::units::MIB;

    #[test]
    fn a_snapshot_makes_way_before_the_balloon_is_asked() {
        let allowance = |used, listed, needed| {
            let mut block = ControlBlock::new(Objectives::new(256 * MIB));
            block.charge(used * MIB);
            let supply = Supply {
                listed: listed * MIB,
                ..Supply::default()
            };
            (block.snapshot_allowance(&supply, needed * MIB)).map(|bytes| bytes / MIB)
        };
        assert_eq!(allowance(200, 0, 10), None);
        assert_eq!(allowance(255, 100, 10), Some(10));
        assert_eq!(allowance(255, 100, 500), Some(128));
        assert_eq!(allowance(255, 8, 500), Some(0));
    }
}
