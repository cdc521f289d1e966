//! Where each piece of a cluster is: one word an id, in the arena file after its segments.

use std::fs::File;
use std::ops::Range;

use crate::entry::{Entry, Extent};
use crate::holes::Holes;
use crate::mapping::{Mapping, backed_prefix};
use crate::{Codec, Error, PAGE_SIZE, PageIndex, Result, narrow};

const WORD_BYTES: usize = 8;

/// What a piece is the first of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// Nothing: another piece leads to it.
    Sequel,
    Cluster,
    /// A cluster whose pages are in a bale. It has no other piece.
    Stub,
    Bale,
}

/// A word is a compressed page's entry, whose codec field has the role.
const ROLES: [(Role, Codec); 4] = [
    (Role::Sequel, Codec::Lz4),
    (Role::Cluster, Codec::Zstd),
    (Role::Stub, Codec::Mxt),
    (Role::Bale, Codec::Compresso),
];

#[derive(Clone, Copy)]
pub(crate) struct Piece {
    pub role: Role,
    pub extent: Extent,
}

impl Piece {
    fn pack(self) -> u64 {
        let (codec, extent) = (ROLES[self.role as usize].1, self.extent);
        Entry::Compressed { codec, extent }.pack(PageIndex(0))
    }

    pub fn unpack(word: u64) -> Option<Self> {
        let Ok(Entry::Compressed { codec, extent }) = Entry::unpack(word, PageIndex(0)) else {
            return None;
        };
        let (role, _) = *ROLES.iter().find(|(_, its)| *its == codec)?;
        Some(Self { role, extent })
    }
}

/// The pages under ids `0..len` are allocated, and no others.
pub(crate) struct Directory {
    map: Mapping,
    place: Range<usize>,
    /// In an object's header, piece 0 has the number after the last page's.
    first_owner: u32,
    len: u32,
    free: Holes,
    free_count: u32,
}

impl Directory {
    pub fn open(file: &File, place: Range<usize>, pages: u32) -> Result<Self> {
        // `Layout` gives a directory 2^28 words at most.
        let len = narrow(backed_prefix(file, place.clone())? / WORD_BYTES);
        let mut directory = Self {
            map: Mapping::new(file)?,
            place,
            first_owner: pages,
            len,
            free: Holes::default(),
            free_count: 0,
        };
        directory.free.cover(len as usize);
        for id in 0..len {
            if directory.word(id) == 0 {
                directory.release(id);
            } else if directory.get(id).is_none() {
                return Err(Error::DamagedArena {
                    offset: directory.offset(id),
                    reason: "a word of its directory is unreadable",
                });
            }
        }
        Ok(directory)
    }

    /// No id at or above this is in use.
    pub fn len(&self) -> u32 {
        self.len
    }

    pub fn backed_bytes(&self) -> usize {
        (self.len as usize * WORD_BYTES).next_multiple_of(PAGE_SIZE)
    }

    pub fn owner(&self, id: u32) -> PageIndex {
        PageIndex(self.first_owner + id)
    }

    /// The id that an object's owner stands for, if it is not a page.
    pub fn id_of(&self, owner: PageIndex) -> Option<u32> {
        owner.0.checked_sub(self.first_owner)
    }

    pub fn get(&self, id: u32) -> Option<Piece> {
        Piece::unpack(if id < self.len { self.word(id) } else { 0 })
    }

    pub fn has_room(&self, pieces: usize) -> bool {
        (self.len - self.free_count) as usize + pieces <= self.place.len() / WORD_BYTES
    }

    /// The lowest free id, which the caller must publish.
    pub fn take(&mut self) -> u32 {
        if let Some(id) = self.free.take_lowest() {
            self.free_count -= 1;
            return narrow(id);
        }
        self.len += 1;
        self.free.cover(self.len as usize);
        self.len - 1
    }

    pub fn publish(&mut self, id: u32, piece: Piece) {
        self.map.publish(self.offset(id), piece.pack());
    }

    pub fn remove(&mut self, id: u32) -> Option<Piece> {
        let piece = self.get(id)?;
        self.map.publish(self.offset(id), 0);
        self.release(id);
        Some(piece)
    }

    /// Gives up the free ids at the end, and the pages under them.
    pub fn trim(&mut self) -> Result<()> {
        let before = self.backed_bytes();
        while self.len > 0 && self.free.contains(self.len as usize - 1) {
            (self.len, self.free_count) = (self.len - 1, self.free_count - 1);
            self.free.remove(self.len as usize);
        }
        self.map
            .punch(self.place.start + self.backed_bytes()..self.place.start + before)
    }

    fn release(&mut self, id: u32) {
        self.free.insert(id as usize);
        self.free_count += 1;
    }

    fn offset(&self, id: u32) -> usize {
        self.place.start + id as usize * WORD_BYTES
    }

    fn word(&self, id: u32) -> u64 {
        u64::from_le_bytes(self.map.bytes()[self.offset(id)..].as_chunks().0[0])
    }
}
