//! Where each of 512 pages is in a file.

use std::ops::Range;

use super::bytes::Bytes;
use crate::object::MAX_PAYLOAD_BYTES;
use crate::{BALE_PAGES, Codec, PAGE_SIZE};

/// Pages in a leaf, which starts at a multiple of this.
pub const LEAF_PAGES: u32 = 512;
const PAGES: usize = LEAF_PAGES as usize;
pub(super) const SPOT_BYTES: usize = 20;
/// A leaf's size before it is compressed.
pub(super) const LEAF_BYTES: usize = PAGES * SPOT_BYTES;
/// More than zstd makes of a bale's worth of noise.
const MAX_FRAME_BYTES: usize = (BALE_PAGES + 4) * PAGE_SIZE;

/// By their numbers in the file.
const CODECS: [Codec; 4] = [Codec::Lz4, Codec::Zstd, Codec::Mxt, Codec::Compresso];
const FILLED: u8 = 1;
const SINGLE: u8 = 2;
const MEMBER: u8 = 3;

/// What a page's bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// It has none, and repeats the four of its check.
    Filled,
    /// The page alone.
    Single(Codec),
    /// A zstd frame of filtered pages, of which `last` is the last and `slot` is this one.
    Member { last: u8, slot: u8, filter: u8 },
}

/// Where one page is, and how to decode and check it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spot {
    pub(crate) offset: u64,
    pub(crate) len: u32,
    pub(crate) form: Form,
    /// The page's CRC-32, or for a member its low 28 bits.
    pub(crate) check: u32,
}

impl Spot {
    /// Its bytes in the file.
    pub fn place(&self) -> Range<u64> {
        self.offset..self.offset + u64::from(self.len)
    }

    pub(super) fn pack(&self) -> [u8; SPOT_BYTES] {
        let form = match self.form {
            Form::Filled => [FILLED, 0, 0, 0],
            Form::Single(codec) => {
                let number = (0..).zip(CODECS).find(|it| it.1 == codec);
                [SINGLE, number.expect("each has a number").0, 0, 0]
            }
            Form::Member { last, slot, filter } => [MEMBER, last, slot, filter],
        };
        let mut out = [0; SPOT_BYTES];
        out[..8].copy_from_slice(&self.offset.to_le_bytes());
        let rest = [self.len.to_le_bytes(), form, self.check.to_le_bytes()];
        out[8..].copy_from_slice(rest.as_flattened());
        out
    }

    /// None for a page that the file lacks, and for a spot that no writer makes.
    pub(super) fn unpack(bytes: &[u8; SPOT_BYTES]) -> Option<Self> {
        let mut bytes = Bytes(bytes);
        let (offset, len) = (bytes.u64()?, bytes.u32()?);
        let form = match (bytes.array::<4>()?, len as usize) {
            ([FILLED, ..], 0) => Form::Filled,
            ([SINGLE, codec, ..], 1..=MAX_PAYLOAD_BYTES) => {
                Form::Single(*CODECS.get(usize::from(codec))?)
            }
            ([MEMBER, last, slot, filter], 1..=MAX_FRAME_BYTES) if slot <= last => {
                Form::Member { last, slot, filter }
            }
            _ => return None,
        };
        offset.checked_add(len.into())?;
        Some(Self {
            offset,
            len,
            form,
            check: bytes.u32()?,
        })
    }
}

/// The spots of a leaf's pages.
pub struct Leaf(Box<[[u8; SPOT_BYTES]; PAGES]>);

impl Leaf {
    /// How much memory one takes.
    pub const BYTES: usize = LEAF_BYTES;

    pub(super) fn empty() -> Self {
        Self(Box::new([[0; SPOT_BYTES]; PAGES]))
    }

    /// The spot of one of its pages, by that page's number in the file.
    pub fn spot(&self, page: u32) -> Option<Spot> {
        Spot::unpack(&self.0[page as usize % PAGES])
    }

    pub(super) fn set(&mut self, page: u32, spot: Option<Spot>) {
        self.0[page as usize % PAGES] = spot.map_or([0; SPOT_BYTES], |spot| spot.pack());
    }

    /// A bit for each page that it has, lowest first.
    pub(super) fn presence(&self) -> [u8; PAGES / 8] {
        let (eights, _) = self.0.as_chunks::<8>();
        std::array::from_fn(|at| {
            let present = eights[at].iter().map(|spot| *spot != [0; SPOT_BYTES]);
            present.rev().fold(0, |bits, is| bits << 1 | u8::from(is))
        })
    }

    /// Each offset becomes its distance from the last, and like bytes come together, for zstd to find.
    pub(super) fn to_planes(&self) -> Vec<u8> {
        let (mut planes, mut last) = (vec![0; LEAF_BYTES], 0);
        for (page, mut spot) in self.0.iter().copied().enumerate() {
            change_offset(&mut spot, |offset| {
                offset.wrapping_sub(std::mem::replace(&mut last, offset))
            });
            (spot.into_iter().enumerate()).for_each(|(at, byte)| planes[at * PAGES + page] = byte);
        }
        planes
    }

    pub(super) fn from_planes(planes: &[u8; LEAF_BYTES]) -> Self {
        let (mut leaf, mut last) = (Self::empty(), 0_u64);
        for (page, spot) in leaf.0.iter_mut().enumerate() {
            *spot = std::array::from_fn(|at| planes[at * PAGES + page]);
            change_offset(spot, |distance| {
                last = last.wrapping_add(distance);
                last
            });
        }
        leaf
    }
}

/// Leaves a spot alone if its page has no bytes.
fn change_offset(spot: &mut [u8; SPOT_BYTES], change: impl FnOnce(u64) -> u64) {
    let (offset, rest) = spot.split_first_chunk_mut().expect("it starts with one");
    if rest[..4] != [0; 4] {
        *offset = change(u64::from_le_bytes(*offset)).to_le_bytes();
    }
}
