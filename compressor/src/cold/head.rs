//! The start of a cluster's first piece.

use super::filter;
use crate::Page;

/// Pages in a full cluster.
pub const CLUSTER_PAGES: usize = 16;

const FILTERS: usize = 4;
const TAGS: usize = FILTERS + CLUSTER_PAGES;
const USERS: usize = TAGS + 2 * CLUSTER_PAGES;

#[derive(Clone, Copy, Default)]
pub(super) struct Head {
    /// The size of the cluster, this head included.
    pub len: u16,
    /// One bit for each position that holds a page. The payload has those pages in order.
    pub present: u16,
    pub filters: [u8; CLUSTER_PAGES],
    /// Bits of each member's checksum, which rule out most false duplicates without decoding.
    pub tags: [u16; CLUSTER_PAGES],
    /// How many table entries name each member.
    pub users: [u16; CLUSTER_PAGES],
}

impl Head {
    pub const BYTES: usize = USERS + 2 * CLUSTER_PAGES;

    pub fn tag(checksum: u32) -> u16 {
        (checksum >> 12 & 0xffff) as u16
    }

    pub fn read(payload: &[u8]) -> Option<Self> {
        let bytes = payload.get(..Self::BYTES)?;
        let word = |at: usize| u16::from_le_bytes([bytes[at], bytes[at + 1]]);
        let head = Self {
            len: word(0),
            present: word(2),
            filters: std::array::from_fn(|position| bytes[FILTERS + position]),
            tags: std::array::from_fn(|position| word(TAGS + 2 * position)),
            users: std::array::from_fn(|position| word(USERS + 2 * position)),
        };
        (head.present != 0).then_some(head)
    }

    pub fn write(&self, payload: &mut [u8]) {
        put_words(payload, &[self.len, self.present]);
        payload[FILTERS..TAGS].copy_from_slice(&self.filters);
        put_words(&mut payload[TAGS..], &self.tags);
        self.write_users(payload);
    }

    pub fn write_users(&self, payload: &mut [u8]) {
        put_words(&mut payload[USERS..], &self.users);
    }

    pub fn has(&self, position: usize) -> bool {
        self.present >> position & 1 == 1
    }

    pub fn count(&self) -> usize {
        self.present.count_ones() as usize
    }

    /// Restores a member from the decoded payload.
    pub fn unfilter(&self, payload: &[Page], position: usize, out: &mut Page) {
        let rank = (self.present & ((1 << position) - 1)).count_ones() as usize;
        filter::undo(self.filters[position], &payload[rank], out);
    }

    pub fn in_use(&self) -> usize {
        self.users.iter().filter(|&&users| users > 0).count()
    }

    /// The unused members' share of the cluster, taking all members for equal.
    pub fn stale_bytes(&self) -> u64 {
        (usize::from(self.len) * self.count().saturating_sub(self.in_use()) / self.count()) as u64
    }
}

fn put_words(bytes: &mut [u8], words: &[u16]) {
    for (pair, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *pair = word.to_le_bytes();
    }
}
