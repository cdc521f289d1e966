//! Finds a member by the checksum of its contents.
//!
//! It is only a hint: a newer member takes an older one's slot, nothing is ever removed, and the
//! caller compares contents. So it needs no recovery, and doubles by copying itself.

use std::fs::File;
use std::ops::Range;

use super::CLUSTER_PAGES;
use crate::entry::Member;
use crate::mapping::{Mapping, backed_prefix};
use crate::{PAGE_SIZE, Result, narrow};

const SLOT_BYTES: usize = 4;

pub(super) struct Index {
    map: Mapping,
    place: Range<usize>,
    /// Zero or a power of two, all allocated.
    bytes: usize,
}

impl Index {
    pub fn new(file: &File, place: Range<usize>) -> Result<Self> {
        let backed = backed_prefix(file, place.clone())?;
        let bytes = backed.checked_ilog2().map_or(0, |bits| 1 << bits);
        let mut map = Mapping::new(file)?;
        // A kill can leave a doubling half done.
        map.punch(place.start + bytes..place.end)?;
        Ok(Self { map, place, bytes })
    }

    pub fn backed_bytes(&self) -> usize {
        self.bytes
    }

    fn offset(&self, checksum: u32) -> Option<usize> {
        Some(self.place.start + (checksum as usize * SLOT_BYTES).checked_rem(self.bytes)?)
    }

    pub fn get(&self, checksum: u32) -> Option<Member> {
        let slot = u32::from_le_bytes(self.map.bytes()[self.offset(checksum)?..].as_chunks().0[0]);
        Some(Member {
            cluster: slot >> CLUSTER_PAGES.ilog2(),
            position: slot as usize % CLUSTER_PAGES,
        })
    }

    pub fn insert(&mut self, checksum: u32, member: Member) {
        if let Some(offset) = self.offset(checksum) {
            let slot: u32 = narrow(member.cluster as usize * CLUSTER_PAGES + member.position);
            self.map.bytes_mut()[offset..][..SLOT_BYTES].copy_from_slice(&slot.to_le_bytes());
        }
    }

    /// Doubles when it has fewer than three slots for every two members, if the budget allows.
    pub fn grow(&mut self, members: u64, budget: &mut u64) {
        let (start, more) = (self.place.start, self.bytes.max(PAGE_SIZE));
        let crowded = members * 3 / 2 >= (self.bytes / SLOT_BYTES) as u64;
        if crowded && more as u64 <= *budget && self.bytes + more <= self.place.len() {
            match self.bytes {
                0 => self.map.bytes_mut()[start..start + more].fill(0),
                bytes => self
                    .map
                    .bytes_mut()
                    .copy_within(start..start + bytes, start + bytes),
            }
            self.bytes += more;
            *budget -= more as u64;
        }
    }

    pub fn clear(&mut self) -> Result<()> {
        self.map
            .punch(self.place.start..self.place.start + std::mem::take(&mut self.bytes))
    }
}
