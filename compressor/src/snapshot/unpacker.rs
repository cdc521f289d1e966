//! Turns a file's bytes back into pages.

use super::leaf::{Form, Spot};
use super::packer::FRAME_PAGES;
use crate::checksum::Checksum;
use crate::cold::filter;
use crate::{BALE_PAGES, Decoder, Error, PAGE_SIZE, Page, PageIndex, Result};

#[derive(Default)]
struct Decoded {
    offset: Option<u64>,
    pages: Vec<Page>,
}

/// Decodes the pages of one file, and keeps the latest frames for their other pages.
pub struct Unpacker {
    decoder: Decoder,
    /// The later first.
    frames: [Decoded; 2],
    /// One that is larger than a packer makes them.
    bale: Decoded,
}

impl Spot {
    /// Whether its page could hold `contents`. That takes no decoding.
    pub fn may_hold(&self, contents: &Page) -> bool {
        match self.form {
            Form::Filled => contents.starts_with(&self.check.to_le_bytes()),
            Form::Single(_) => Checksum::of(contents).whole() == self.check,
            Form::Member { .. } => Checksum::of(contents).short() == self.check,
        }
    }
}

impl Unpacker {
    /// About the most memory that one takes.
    pub const BYTES: usize = (2 * FRAME_PAGES + BALE_PAGES) * PAGE_SIZE;

    /// Makes one.
    pub fn new() -> Result<Self> {
        Ok(Self {
            decoder: Decoder::new()?,
            frames: Default::default(),
            bale: Decoded::default(),
        })
    }

    /// Decodes and checks a page, from the `bytes` at its spot's place.
    pub fn unpack(&mut self, page: u32, spot: &Spot, bytes: &[u8], out: &mut Page) -> Result<()> {
        let is_decoded = match spot.form {
            Form::Filled => {
                out.as_chunks_mut().0.fill(spot.check.to_le_bytes());
                true
            }
            Form::Single(codec) => self.decoder.decode(codec, bytes, out),
            Form::Member { last, slot, filter } => {
                let pages = self.frame(spot.offset, usize::from(last) + 1, bytes);
                (pages.map(|pages| filter::undo(filter, &pages[usize::from(slot)], out))).is_some()
            }
        };
        match is_decoded && spot.may_hold(out) {
            true => Ok(()),
            false => Err(Error::Damaged {
                page: PageIndex(page),
                reason: "its snapshot does not hold what was written",
            }),
        }
    }

    fn frame(&mut self, offset: u64, count: usize, bytes: &[u8]) -> Option<&[Page]> {
        if count <= FRAME_PAGES && self.frames[0].offset != Some(offset) {
            self.frames.swap(0, 1);
        }
        let decoded = match count {
            ..=FRAME_PAGES => &mut self.frames[0],
            _ => &mut self.bale,
        };
        if decoded.offset != Some(offset) {
            decoded.offset = None;
            if decoded.pages.len() < count {
                decoded.pages = vec![[0; PAGE_SIZE]; count];
            }
            let pages = decoded.pages[..count].as_flattened_mut();
            self.decoder.decode_zstd(bytes, pages).then_some(())?;
            decoded.offset = Some(offset);
        }
        decoded.pages.get(..count)
    }

    pub(super) fn decoder(&mut self) -> &mut Decoder {
        &mut self.decoder
    }
}
