//! A host's DRAM, divided among control blocks. The implicit block owns whatever is left.

/// What one block takes from the host. All sizes are bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// Its purchase.
    pub sold: u64,
    /// What it still holds above a purchase that was lowered.
    pub returning: u64,
    /// The overhead and the grace of its VMs.
    pub reserved: u64,
    /// The least that the implicit block's VMs can run in. It stays unallocated, and is not for sale.
    pub unsellable: u64,
}

impl Claim {
    fn total(self) -> u128 {
        [self.sold, self.returning, self.reserved, self.unsellable]
            .map(u128::from)
            .iter()
            .sum()
    }
}

/// A request for more DRAM than is for sale.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    /// How much more the claim would take.
    pub needed_bytes: u64,
    /// How much is for sale.
    pub available_bytes: u64,
}

/// The sum of all claims. Every operation is a few additions, however many blocks there are.
#[derive(Clone, Debug)]
pub struct Ledger {
    dram: u64,
    claimed: Claim,
}

impl Ledger {
    /// A host with nothing sold.
    pub fn new(dram_bytes: u64) -> Self {
        Self {
            dram: dram_bytes,
            claimed: Claim::default(),
        }
    }

    /// The host's DRAM in all.
    pub fn dram(&self) -> u64 {
        self.dram
    }

    /// All claims together.
    pub fn claimed(&self) -> Claim {
        self.claimed
    }

    /// The implicit block's DRAM.
    pub fn unallocated(&self) -> u64 {
        self.dram - self.claimed.sold - self.claimed.returning - self.claimed.reserved
    }

    /// What a new claim could take.
    pub fn available(&self) -> u64 {
        self.unallocated() - self.claimed.unsellable
    }

    /// Replaces `claim`, which is the default or was granted here, or changes nothing.
    pub fn amend(&mut self, claim: &mut Claim, wanted: Claim) -> Result<(), Shortage> {
        let needed = wanted.total().saturating_sub(claim.total());
        if needed > u128::from(self.available()) {
            return Err(Shortage {
                needed_bytes: needed.try_into().unwrap_or(u64::MAX),
                available_bytes: self.available(),
            });
        }
        let sum = &mut self.claimed;
        sum.sold = sum.sold - claim.sold + wanted.sold;
        sum.returning = sum.returning - claim.returning + wanted.returning;
        sum.reserved = sum.reserved - claim.reserved + wanted.reserved;
        sum.unsellable = sum.unsellable - claim.unsellable + wanted.unsellable;
        *claim = wanted;
        Ok(())
    }
}
