//! Translates between pages of a RAM file and addresses in a process.

use std::ops::Range;

use bellows_policy::PAGE_BYTES;
use serde::{Deserialize, Serialize};

use crate::sys::uffd::HostRange;
use crate::units::{bytes, narrow};

/// One mapping of guest RAM in a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Region {
    pub address: u64,
    /// The pages of the RAM file that it maps.
    pub pages: Range<u32>,
}

impl Region {
    /// Where the VMM sees `pages`, which lie in this region.
    pub fn host_range(&self, pages: Range<u32>) -> HostRange {
        debug_assert!(self.pages.start <= pages.start && pages.end <= self.pages.end);
        HostRange {
            start: self.address + bytes(pages.start - self.pages.start),
            len: pages.len() as u64 * PAGE_BYTES,
        }
    }

    /// Those of `pages` that it maps.
    pub fn within(&self, pages: &Range<u32>) -> Range<u32> {
        pages.start.max(self.pages.start)..pages.end.min(self.pages.end)
    }

    pub fn whole(&self) -> HostRange {
        self.host_range(self.pages.clone())
    }

    /// The pages of this region that the addresses touch.
    pub fn pages_at(&self, addresses: Range<u64>) -> Range<u32> {
        let (first, len) = (self.pages.start, self.pages.len() as u64);
        let clamp = |pages: u64| first + narrow::<u32>(pages.min(len));
        let start = addresses.start.saturating_sub(self.address);
        let end = addresses.end.saturating_sub(self.address);
        clamp(start / PAGE_BYTES)..clamp(end.div_ceil(PAGE_BYTES))
    }
}
