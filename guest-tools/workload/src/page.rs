//! What a page holds, and how it is written and checked.

use crate::rng::Rng;

/// The size of a page.
pub const PAGE_BYTES: usize = 4096;

/// A page, as the words it is written in.
pub type Page = [u64; PAGE_BYTES / 8];

const ROW_WORDS: usize = 8;
const ROWS: usize = PAGE_BYTES / 8 / ROW_WORDS;
type Row = [u64; ROW_WORDS];

/// The text columns of a compressible row.
static TEXTS: [[u64; 6]; 2] = [
    text(b"\0\0\0\0status=shipped;region=eu-west;carrier=post;\n"),
    text(b"\0\0\0\0status=pending;region=us-east;carrier=none;\n"),
];

const fn text(bytes: &[u8; 48]) -> [u64; 6] {
    let mut words = [0; 6];
    let mut i = 0;
    while i < bytes.len() {
        words[i / 8] |= (bytes[i] as u64) << (i % 8 * 8);
        i += 1;
    }
    words
}

worded_enum! {
    /// How well pages compress.
    Data {
        /// Rows like those of a database table.
        Compressible = "compressible",
        /// Incompressible.
        Random = "random",
        /// Even pages are compressible, odd pages random.
        Mixed = "mixed",
        /// Even versions are compressible, odd versions random.
        Changing = "changing",
        /// Small 32-bit integers, which compress line by line as well.
        Numbers = "numbers",
    }
}

/// Where a page was written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Anonymous memory.
    Memory,
    /// A file or block device.
    File,
}

impl Place {
    fn magic(self) -> u64 {
        u64::from_le_bytes(match self {
            Self::Memory => *b"BELLOWS1",
            Self::File => *b"BELLOWSF",
        })
    }
}

/// The first wrong byte that a check found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corruption {
    /// The page's number.
    pub page: u64,
    /// The byte's offset in the page.
    pub offset: u64,
}

/// The start of a page, from which all the rest follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Where the page was written to.
    pub place: Place,
    /// The workload's seed.
    pub seed: u64,
    /// The page's number.
    pub page: u64,
    /// How often the page has been rewritten.
    pub version: u32,
    /// The kind of data.
    pub data: Data,
}

impl Header {
    /// The size of a header in a page.
    pub const BYTES: usize = 32;

    /// Reads the header at the start of `bytes`, if there is one.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let words = bytes.as_chunks().0.first_chunk::<4>()?;
        let [magic, seed, page, state] = words.map(u64::from_le_bytes);
        let places = [Place::Memory, Place::File];
        let kinds = [
            Data::Compressible,
            Data::Random,
            Data::Mixed,
            Data::Changing,
            Data::Numbers,
        ];
        Some(Self {
            place: places.into_iter().find(|place| place.magic() == magic)?,
            seed,
            page,
            version: (state & 0xffff_ffff) as u32,
            data: kinds.into_iter().find(|&data| data as u64 == state >> 32)?,
        })
    }

    /// Writes the page that this header describes.
    pub fn write(&self, page: &mut Page) {
        let rows = page.as_chunks_mut::<ROW_WORDS>().0;
        let _never_fails = self.generate(|index, row| {
            for (slot, word) in rows[index].iter_mut().zip(row) {
                // SAFETY: `slot` is an exclusive reference. The write is volatile so that it is
                // not merged into vector instructions, which are slow under emulation.
                unsafe { core::ptr::write_volatile(slot, word.to_le()) };
            }
            Ok(())
        });
    }

    /// Checks every byte of `page` against what this header describes.
    pub fn check(&self, page: &Page) -> Result<(), Corruption> {
        let rows = page.as_chunks::<ROW_WORDS>().0;
        self.generate(|index, row| {
            for (column, (slot, word)) in rows[index].iter().zip(row).enumerate() {
                self.compare(slot, word, index * ROW_WORDS + column)?;
            }
            Ok(())
        })
    }

    /// Checks the word after the header, which depends on every field of it.
    pub(crate) fn check_word(&self, page: &Page) -> Result<(), Corruption> {
        let header = self.words();
        self.compare(
            &page[header.len()],
            Rng::keyed(&header).next(),
            header.len(),
        )
    }

    #[inline(always)]
    fn compare(&self, slot: &u64, word: u64, position: usize) -> Result<(), Corruption> {
        // SAFETY: `slot` is a live reference. The read is volatile because the point is to see what
        // memory holds now, not what the compiler knows was stored.
        match u64::from_le(unsafe { core::ptr::read_volatile(slot) }) ^ word {
            0 => Ok(()),
            wrong => Err(Corruption {
                page: self.page,
                offset: position as u64 * 8 + u64::from(wrong.trailing_zeros() / 8),
            }),
        }
    }

    fn words(&self) -> [u64; 4] {
        let state = (self.data as u64) << 32 | u64::from(self.version);
        [self.place.magic(), self.seed, self.page, state]
    }

    fn is_random(&self) -> bool {
        match self.data {
            Data::Compressible | Data::Numbers => false,
            Data::Random => true,
            Data::Mixed => self.page & 1 == 1,
            Data::Changing => self.version & 1 == 1,
        }
    }

    #[inline(always)]
    fn generate(
        &self,
        mut visit: impl FnMut(usize, Row) -> Result<(), Corruption>,
    ) -> Result<(), Corruption> {
        let header = self.words();
        let mut rng = Rng::keyed(&header);
        let first = core::array::from_fn(|i| header.get(i).copied().unwrap_or_else(|| rng.next()));
        visit(0, first)?;

        if self.is_random() {
            for index in 1..ROWS {
                visit(index, core::array::from_fn(|_| rng.next()))?;
            }
        } else if self.data == Data::Numbers {
            for index in 1..ROWS {
                let bits = rng.next();
                visit(
                    index,
                    core::array::from_fn(|i| bits >> (2 * i) & 0x3_0000_0003),
                )?;
            }
        } else {
            for index in 1..ROWS {
                let bits = rng.next();
                let name = bits & 0x0f0f_0f0f_0f0f_0f0f | 0x6060_6060_6060_6060;
                let amount = (bits >> 4) & 0x0f;
                let id = self.page << 6 | index as u64;
                let [a, b, c, d, e, f] = TEXTS[(bits >> 63) as usize];
                visit(index, [name, id << 8 | amount, a, b, c, d, e, f])?;
            }
        }
        Ok(())
    }
}
