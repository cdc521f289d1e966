//! The start of a cluster's first piece.

use super::filter;
use crate::Page;

/// Pages in a full cluster.
pub const CLUSTER_PAGES: usize = 16;

/// Pages in a small one, which takes little longer to decode than a page by itself.
pub const SMALL_CLUSTER_PAGES: usize = 3;

const FILTERS: usize = 4;
const TAGS: usize = FILTERS + CLUSTER_PAGES;
const USERS: usize = TAGS + 2 * CLUSTER_PAGES;

/// Where a cluster's filtered pages are in a bale. It follows the head of a stub.
#[derive(Clone, Copy)]
pub(super) struct Link {
    pub bale: u32,
    pub first: u32,
}

impl Link {
    pub const BYTES: usize = 8;

    pub fn read(stub: &[u8]) -> Option<Self> {
        let (words, _) = stub
            .get(Head::BYTES..Head::BYTES + Self::BYTES)?
            .as_chunks();
        let [bale, first] = [0, 1].map(|word| u32::from_le_bytes(words[word]));
        Some(Self { bale, first })
    }

    pub fn write(self, stub: &mut [u8]) {
        let words = [self.bale, self.first].map(u32::to_le_bytes);
        stub[Head::BYTES..][..Self::BYTES].copy_from_slice(words.as_flattened());
    }
}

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
    pub link: Option<Link>,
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
            link: None,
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
        filter::undo(self.filters[position], &payload[self.rank(position)], out);
    }

    /// Where a member is among the pages of the payload.
    pub fn rank(&self, position: usize) -> usize {
        (self.present & ((1 << position) - 1)).count_ones() as usize
    }

    pub fn is_small(&self) -> bool {
        self.count() <= SMALL_CLUSTER_PAGES && self.link.is_none()
    }

    /// How many table entries name it, if it is small.
    pub fn small_pages(&self) -> u64 {
        let users = self.users.iter().map(|&users| u64::from(users));
        u64::from(self.is_small()) * users.sum::<u64>()
    }

    pub fn in_use(&self) -> usize {
        self.users.iter().filter(|&&users| users > 0).count()
    }

    /// The unused members' share of the cluster, taking all members for equal. A bale counts its own.
    pub fn stale_bytes(&self) -> u64 {
        if self.link.is_some() {
            return 0;
        }
        (usize::from(self.len) * self.count().saturating_sub(self.in_use()) / self.count()) as u64
    }
}

fn put_words(bytes: &mut [u8], words: &[u16]) {
    for (pair, word) in bytes.as_chunks_mut().0.iter_mut().zip(words) {
        *pair = word.to_le_bytes();
    }
}
