//! An object in the arena: the owner's page number, a checksum, then the codec's output.

use crate::{PAGE_SIZE, PageIndex};

pub(crate) const HEADER_BYTES: usize = 8;

/// Slot sizes, and so offsets, are multiples of this.
pub(crate) const GRANULE: usize = 16;

/// The largest slot that still compresses a page by 1.15x.
pub(crate) const MAX_SLOT_BYTES: usize = PAGE_SIZE * 100 / 115 / GRANULE * GRANULE;

/// The largest payload that fits in a slot.
pub(crate) const MAX_PAYLOAD_BYTES: usize = MAX_SLOT_BYTES - HEADER_BYTES;

/// What the arena charges for a payload.
pub(crate) fn slot_bytes(payload_bytes: usize) -> usize {
    (HEADER_BYTES + payload_bytes).next_multiple_of(GRANULE)
}

/// A view of one slot's contents.
pub(crate) struct Object<'a> {
    pub owner: PageIndex,
    pub checksum: u32,
    pub payload: &'a [u8],
}

impl<'a> Object<'a> {
    /// Views a slot. The payload runs to the slot's end; the table entry has its true length.
    pub fn in_slot(slot: &'a [u8]) -> Self {
        let (header, payload) = slot.split_at(HEADER_BYTES);
        let (words, _) = header.as_chunks();
        Self {
            owner: PageIndex(u32::from_le_bytes(words[0])),
            checksum: u32::from_le_bytes(words[1]),
            payload,
        }
    }

    /// Fills a slot. The padding is under a granule, so this touches every page the slot is on.
    pub fn write_to(&self, slot: &mut [u8]) {
        slot[..4].copy_from_slice(&self.owner.0.to_le_bytes());
        slot[4..HEADER_BYTES].copy_from_slice(&self.checksum.to_le_bytes());
        slot[HEADER_BYTES..][..self.payload.len()].copy_from_slice(self.payload);
    }
}
