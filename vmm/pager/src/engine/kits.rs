//! The memory that errands take along. One kit is always there, and the others only while in use.

use std::time::Instant;

use bellows_compressor::Parcel;
use bellows_policy::tuning::{GUESS_ROOM_BYTES, KIT_REST};

use crate::error::{During, Result};
use crate::pages::budget::Budget;
use crate::sys::buffer::PageBuffer;

pub(super) struct Kit {
    pub buffer: PageBuffer,
    pub parcel: Parcel,
}

impl Kit {
    pub const BYTES: u64 = (PageBuffer::BYTES + Parcel::BYTES) as u64;

    pub fn new() -> Result<Self> {
        Ok(Self {
            buffer: PageBuffer::new().during("allocate a staging buffer")?,
            parcel: Parcel::new()?,
        })
    }
}

pub(super) struct Kits {
    free: Vec<Kit>,
    /// How many there are beside the first.
    further: u64,
    /// When all were last in use.
    needed_at: Instant,
}

impl Kits {
    pub fn new() -> Result<Self> {
        Ok(Self {
            free: vec![Kit::new()?],
            further: 0,
            needed_at: Instant::now(),
        })
    }

    /// What those beside the first take of the budget.
    pub fn further_bytes(&self) -> u64 {
        self.further * Kit::BYTES
    }

    /// A kit with an empty parcel, if one is free or the budget has room for another.
    pub fn take(&mut self, budget: &mut Budget) -> Option<Kit> {
        // Freeing more than that would look like a guest that has shrunk, and end its spilling.
        let most = budget.reserve() - PageBuffer::BYTES as u64;
        if self.free.is_empty()
            && self.further_bytes() + Kit::BYTES <= most
            && budget.room() >= Kit::BYTES + GUESS_ROOM_BYTES
        {
            self.free.push(Kit::new().ok()?);
            self.further += 1;
            budget.reserve_for(Kit::BYTES);
        }
        if self.free.len() <= 1 && self.further > 0 {
            self.needed_at = Instant::now();
        }
        self.free.pop()
    }

    pub fn put_back(&mut self, mut kit: Kit) {
        kit.parcel.clear();
        self.free.push(kit);
    }

    /// Frees the kits that have not been needed lately.
    pub fn trim(&mut self, budget: &mut Budget, now: Instant) {
        while self.further > 0 && now >= self.needed_at + KIT_REST && self.free.pop().is_some() {
            self.further -= 1;
            budget.release(Kit::BYTES);
        }
    }
}

#[cfg(test)]
mod tests {
    use bellows_policy::Objectives;

    use super::*;
    use crate::pages::states::PageStates;

    #[test]
    fn a_small_block_has_few_kits_and_gets_their_dram_back() {
        for (dram, expected) in [(48 << 20, 2), (256 << 20, 9)] {
            let (mut kits, mut budget) = (Kits::new().unwrap(), PageStates::new(0).unwrap().budget);
            budget.set_objectives(Objectives::new(dram));
            let taken: Vec<_> = std::iter::from_fn(|| kits.take(&mut budget)).collect();
            assert_eq!(taken.len(), expected);
            taken.into_iter().for_each(|kit| kits.put_back(kit));
            kits.trim(&mut budget, Instant::now() + KIT_REST);
            assert_eq!((kits.free.len(), budget.used()), (1, 0));
        }
    }
}
