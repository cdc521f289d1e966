//! The 8-byte table entry. `docs/internals/store.md` has the bit layout.

use std::ops::Range;

use crate::object::{GRANULE, MAX_PAYLOAD_BYTES, slot_bytes};
use crate::{Codec, Error, PageIndex, Result, SpillSlot};

/// A run of bits in an entry.
#[derive(Clone, Copy)]
struct Field {
    shift: u32,
    bits: u32,
}

impl Field {
    const fn at(run: Range<u32>) -> Self {
        let (shift, bits) = (run.start, run.end - run.start);
        Self { shift, bits }
    }

    fn get(self, word: u64) -> u64 {
        (word >> self.shift) & ((1 << self.bits) - 1)
    }

    fn with(self, value: u64) -> u64 {
        assert!(
            value >> self.bits == 0,
            "{value} does not fit in {} bits",
            self.bits
        );
        value << self.shift
    }
}

const PARITY: Field = Field::at(63..64);
const KIND: Field = Field::at(60..63);
const FILL_CHECK: Field = Field::at(32..60);
const FILL_PATTERN: Field = Field::at(0..32);
const CODEC: Field = Field::at(56..60);
const LENGTH: Field = Field::at(44..56);
const GRANULES: Field = Field::at(0..44);
const SPILL_SLOT: Field = Field::at(32..32 + SpillSlot::LIMIT.ilog2());
const SPILL_CHECKSUM: Field = Field::at(0..32);

const COLD_CLUSTER: Field = Field::at(32..60);
const COLD_POSITION: Field = Field::at(28..32);
const COLD_CHECK: Field = Field::at(0..28);

const KIND_FILLED: u64 = 1;
const KIND_COMPRESSED: u64 = 2;
const KIND_SPILLED: u64 = 3;
const KIND_COLD: u64 = 4;

const CODEC_LZ4: u64 = 0;
const CODEC_ZSTD: u64 = 1;
const CODEC_MXT: u64 = 2;
const CODEC_COMPRESSO: u64 = 3;

/// Where a compressed page is in the arena.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    /// Of the slot, in bytes from the start of the arena.
    pub offset: usize,
    /// Of the payload alone.
    pub len: usize,
}

impl Extent {
    pub fn slot_bytes(self) -> usize {
        slot_bytes(self.len)
    }
}

/// One page of one cluster.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Member {
    pub cluster: u32,
    pub position: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    Absent,
    Filled([u8; 4]),
    Compressed { codec: Codec, extent: Extent },
    Spilled { slot: SpillSlot, checksum: u32 },
    Cold { member: Member, check: u32 },
}

impl Entry {
    pub const ZEROS: Self = Self::Filled([0; 4]);

    pub fn pack(self, page: PageIndex) -> u64 {
        let word = match self {
            Self::Absent => 0,
            Self::Filled(pattern) => {
                let pattern = u32::from_le_bytes(pattern).into();
                KIND.with(KIND_FILLED)
                    | FILL_CHECK.with(fill_check(page, pattern))
                    | FILL_PATTERN.with(pattern)
            }
            Self::Compressed { codec, extent } => {
                let codec = match codec {
                    Codec::Lz4 => CODEC_LZ4,
                    Codec::Zstd => CODEC_ZSTD,
                    Codec::Mxt => CODEC_MXT,
                    Codec::Compresso => CODEC_COMPRESSO,
                };
                KIND.with(KIND_COMPRESSED)
                    | CODEC.with(codec)
                    | LENGTH.with(extent.len as u64)
                    | GRANULES.with((extent.offset / GRANULE) as u64)
            }
            Self::Cold { member, check } => {
                KIND.with(KIND_COLD)
                    | COLD_CLUSTER.with(member.cluster.into())
                    | COLD_POSITION.with(member.position as u64)
                    | COLD_CHECK.with(check.into())
            }
            Self::Spilled { slot, checksum } => {
                KIND.with(KIND_SPILLED)
                    | SPILL_SLOT.with(slot.0.into())
                    | SPILL_CHECKSUM.with(checksum.into())
            }
        };
        word | PARITY.with((word.count_ones() % 2).into())
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "each field is read into a type that has all its bits"
    )]
    pub fn unpack(word: u64, page: PageIndex) -> Result<Self> {
        let damaged = |reason| Err(Error::Damaged { page, reason });
        if word == 0 {
            return Ok(Self::Absent);
        }
        if word.count_ones() % 2 == 1 {
            return damaged("its table entry fails its parity check");
        }
        match KIND.get(word) {
            KIND_FILLED => {
                let pattern = FILL_PATTERN.get(word);
                if FILL_CHECK.get(word) != fill_check(page, pattern) {
                    return damaged("its fill pattern does not match its check bits");
                }
                Ok(Self::Filled((pattern as u32).to_le_bytes()))
            }
            KIND_COMPRESSED => {
                let codec = match CODEC.get(word) {
                    CODEC_LZ4 => Codec::Lz4,
                    CODEC_ZSTD => Codec::Zstd,
                    CODEC_MXT => Codec::Mxt,
                    CODEC_COMPRESSO => Codec::Compresso,
                    _ => return damaged("its table entry names an unknown codec"),
                };
                let len = LENGTH.get(word) as usize;
                if !(1..=MAX_PAYLOAD_BYTES).contains(&len) {
                    return damaged("its table entry has an impossible length");
                }
                let offset = GRANULES.get(word) as usize * GRANULE;
                Ok(Self::Compressed {
                    codec,
                    extent: Extent { offset, len },
                })
            }
            KIND_COLD => Ok(Self::Cold {
                member: Member {
                    cluster: COLD_CLUSTER.get(word) as u32,
                    position: COLD_POSITION.get(word) as usize,
                },
                check: COLD_CHECK.get(word) as u32,
            }),
            KIND_SPILLED => Ok(Self::Spilled {
                slot: SpillSlot(SPILL_SLOT.get(word) as u32),
                checksum: SPILL_CHECKSUM.get(word) as u32,
            }),
            _ => damaged("its table entry is of an unknown kind"),
        }
    }
}

/// The top bits of a multiplicative hash, which depend on every bit of the page and the pattern.
fn fill_check(page: PageIndex, pattern: u64) -> u64 {
    let key = (u64::from(page.0) << 32) | pattern;
    key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - FILL_CHECK.bits)
}
