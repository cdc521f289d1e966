//! How much memory a guest's agent should keep free, by dropping clean page cache.

use crate::balloon::Pressure;

/// Holds a guest to what its block can keep in DRAM, from the first shortfall on. Before that, how
/// well the guest's pages compress is not known.
#[derive(Clone, Debug, Default)]
pub struct CacheLimit {
    in_force: bool,
}

impl CacheLimit {
    /// The answer for a guest that has `usable_bytes` outside its balloon, of which `held_bytes` are
    /// in RAM, in the store or spilled. It never leaves the guest less than it bought.
    pub fn keep_free(&mut self, usable_bytes: u64, held_bytes: u64, pressure: Pressure) -> u64 {
        // With a margin the block comes to rest, and hot pages that were compressed can stay in RAM.
        // A wide one ends a shortfall sooner, as it frees runs that are long enough to be reported.
        let share = if pressure.shortfall_bytes > 0 { 8 } else { 32 };
        let wanting = pressure.shortfall_bytes + pressure.guaranteed_bytes / share;
        let capacity = (held_bytes + pressure.surplus_bytes).saturating_sub(wanting);
        let bytes = usable_bytes.saturating_sub(capacity.max(pressure.guaranteed_bytes));
        self.in_force = bytes > 0 && (self.in_force || pressure.shortfall_bytes > 0);
        if self.in_force { bytes } else { 0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_starts_with_a_shortfall_and_ends_when_the_whole_guest_would_fit() {
        let mut limit = CacheLimit::default();
        let steps = [(0, 0), (20, 0), (0, 50), (400, 0), (0, 1600), (0, 0)];
        let answers = steps.map(|(shortfall_bytes, surplus_bytes)| {
            let pressure = Pressure {
                shortfall_bytes,
                surplus_bytes,
                guaranteed_bytes: 500,
            };
            limit.keep_free(2000, 600, pressure)
        });
        assert_eq!(answers, [0, 1482, 1365, 1500, 0, 0]);
    }
}
