//! Copies of stored pages, to decode on a thread that has no store.

use std::ops::Range;

use crate::checksum;
use crate::cold::{self, CLUSTER_PAGES, Piece, Role};
use crate::entry::{Entry, Extent};
use crate::{Decoder, Error, PAGE_SIZE, Page, PageIndex, Result};

/// What the stored forms of a parcel's pages may take together.
const PACKED_BYTES: usize = 128 << 10;

/// Where a parcel gets its copies.
pub(crate) trait Shelf {
    /// A piece of a cluster, and the owner that its object has.
    fn piece(&self, id: u32) -> Option<(Piece, PageIndex)>;

    /// Appends an object's payload to `out`, if `owner` owns it. Returns its checksum field.
    fn copy(&self, extent: Extent, owner: PageIndex, out: &mut Vec<u8>) -> Option<u32>;
}

struct Item {
    page: PageIndex,
    entry: Entry,
    /// Where its payload or its cluster is among the packed bytes.
    packed: Range<usize>,
    checksum: u32,
}

/// Pages as they were when they were packed, in that order. A cluster is packed and decoded once for
/// all of its pages that follow each other.
pub struct Parcel {
    items: Vec<Item>,
    packed: Vec<u8>,
    decoder: Decoder,
    /// The cluster that was decoded last, and where it is among the packed bytes.
    cluster: Vec<Page>,
    cluster_at: Option<usize>,
}

impl Parcel {
    /// About how much memory one takes.
    pub const BYTES: usize = PACKED_BYTES + CLUSTER_PAGES * PAGE_SIZE;

    /// An empty one.
    pub fn new() -> Result<Self> {
        Ok(Self {
            items: Vec::new(),
            packed: Vec::with_capacity(PACKED_BYTES),
            decoder: Decoder::new()?,
            cluster: vec![[0; PAGE_SIZE]; CLUSTER_PAGES],
            cluster_at: None,
        })
    }

    /// Empties it.
    pub fn clear(&mut self) {
        self.items.clear();
        self.packed.clear();
        self.cluster_at = None;
    }

    /// Adds a page, unless it is spilled, baled or damaged, or there is no room for it.
    pub(crate) fn pack(&mut self, shelf: &impl Shelf, page: PageIndex, entry: Entry) -> bool {
        let start = self.packed.len();
        let item = self
            .copy(shelf, page, entry)
            .map(|(packed, checksum)| Item {
                page,
                entry,
                packed,
                checksum,
            });
        if item.is_none() {
            self.packed.truncate(start);
        }
        item.map(|item| self.items.push(item)).is_some()
    }

    fn copy(
        &mut self,
        shelf: &impl Shelf,
        page: PageIndex,
        entry: Entry,
    ) -> Option<(Range<usize>, u32)> {
        let (start, packed) = (self.packed.len(), &mut self.packed);
        let mut copy = |extent: Extent, owner| {
            (packed.len() + extent.len <= PACKED_BYTES)
                .then(|| shelf.copy(extent, owner, packed))?
        };
        let checksum = match entry {
            Entry::Spilled { .. } => return None,
            Entry::Absent | Entry::Filled(_) => 0,
            Entry::Compressed { extent, .. } => copy(extent, page)?,
            Entry::Cold { member, check } => {
                let is_sibling = |item: &&Item| {
                    matches!(item.entry, Entry::Cold { member: other, .. }
                        if other.cluster == member.cluster)
                };
                if let Some(sibling) = self.items.iter().rfind(is_sibling) {
                    return Some((sibling.packed.clone(), check));
                }
                let mut id = member.cluster;
                while id != cold::END {
                    let (piece, owner) = shelf.piece(id).filter(|it| it.0.role != Role::Stub)?;
                    id = copy(piece.extent, owner)?;
                }
                check
            }
        };
        Some((start..self.packed.len(), checksum))
    }

    /// Decodes and verifies the page that was packed as number `index`, from zero.
    pub fn unpack(&mut self, index: usize, out: &mut Page) -> Result<()> {
        let item = &self.items[index];
        let (page, packed) = (item.page, &self.packed[item.packed.clone()]);
        let damaged = |reason| Err(Error::Damaged { page, reason });
        match item.entry {
            Entry::Compressed { codec, .. } if !self.decoder.decode(codec, packed, out) => {
                return damaged("its contents do not decode");
            }
            Entry::Compressed { .. } => checksum::verify(page, out, item.checksum)?,
            Entry::Cold { member, .. } => {
                let is_ready = self.cluster_at.take() == Some(item.packed.start)
                    || cold::decode(packed, &mut self.decoder, &mut self.cluster);
                if !(is_ready && cold::extract(packed, &self.cluster, member.position, out)) {
                    return damaged("its cluster does not decode");
                }
                self.cluster_at = Some(item.packed.start);
                checksum::verify_short(page, out, item.checksum)?;
            }
            Entry::Filled(pattern) => out.as_chunks_mut().0.fill(pattern),
            Entry::Absent | Entry::Spilled { .. } => out.fill(0),
        }
        Ok(())
    }
}
