//! A bale in the making: gathered by the store, encoded on any thread, committed by the store.

use zstd_safe::{CCtx, CParameter};

use crate::codec::{zstd_context, zstd_error};
use crate::object::MAX_PAYLOAD_BYTES;
use crate::{BALE_PAGES, PAGE_SIZE, Page, Result, narrow};

/// Clusters are gathered until they take this much. Their bale is nearly always smaller.
pub(super) const GATHERED_BYTES: usize = 512 << 10;
pub(super) const MAX_BALE_PIECES: usize = GATHERED_BYTES / MAX_PAYLOAD_BYTES + 8;
/// A bale starts with the number of its pages.
pub(super) const COUNT_BYTES: usize = 2;
const LEVEL: i32 = 19;

/// The encoder and the staging memory for one bale at a time.
pub struct Baler {
    zstd: CCtx<'static>,
    /// The pages of its clusters, filtered as they were there.
    pub(super) pages: Vec<Page>,
    /// Which gathering of its store this is.
    pub(super) ticket: u64,
    /// Empty until it has been encoded, and if it did not fit.
    pub(super) encoded: Vec<u8>,
}

impl Baler {
    /// About how much memory one takes.
    pub const BYTES: u64 = 7680 << 10;
    /// The most that committing a bale adds to the arena before anything is freed: its pieces and stubs,
    /// a page of the directory, and the room to decode it in.
    pub const MAX_GROWTH_BYTES: u64 = ((MAX_BALE_PIECES + 8 + BALE_PAGES) * PAGE_SIZE) as u64;

    /// Makes one.
    pub fn new() -> Result<Self> {
        let mut zstd = zstd_context(LEVEL)?;
        // The level's own tables are sized for much more input.
        for parameter in [CParameter::HashLog(17), CParameter::ChainLog(20)] {
            zstd.set_parameter(parameter).map_err(zstd_error)?;
        }
        Ok(Self {
            zstd,
            pages: Vec::with_capacity(BALE_PAGES),
            ticket: 0,
            encoded: Vec::new(),
        })
    }

    /// Whether there is nothing to encode.
    pub fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    /// Compresses what has been gathered. That takes about half a second.
    pub fn encode(&mut self) {
        self.encoded.resize(MAX_BALE_PIECES * MAX_PAYLOAD_BYTES, 0);
        let (count, frame) = self.encoded.split_at_mut(COUNT_BYTES);
        count.copy_from_slice(&narrow::<u16>(self.pages.len()).to_le_bytes());
        let len = self.zstd.compress2(frame, self.pages.as_flattened());
        (self.encoded).truncate(len.map_or(0, |len| COUNT_BYTES + len));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_no_more_memory_than_it_says() {
        let mut baler = Baler::new().unwrap();
        baler.pages.resize(BALE_PAGES, [7; PAGE_SIZE]);
        baler.encode();
        let bytes = baler.zstd.sizeof() + BALE_PAGES * PAGE_SIZE + baler.encoded.capacity();
        assert!(
            (Baler::BYTES * 9 / 10..=Baler::BYTES).contains(&(bytes as u64)),
            "{bytes}"
        );
    }
}
