//! Checksums of original pages, tied to the page's number.

use crate::{Error, Page, PageIndex, Result};

/// The CRC-32 of a page's contents, before it is known where the page belongs.
#[derive(Clone, Copy)]
pub(crate) struct Checksum(u32);

impl Checksum {
    pub fn of(contents: &Page) -> Self {
        Self(crc32fast::hash(contents))
    }

    /// The stored form. The multiplier is odd, so no two pages store the same value for the same
    /// contents.
    pub fn bound_to(self, page: PageIndex) -> u32 {
        self.0 ^ page.0.wrapping_mul(0x9e37_79b1)
    }
}

/// Checks `contents` against the value stored for `page`.
pub(crate) fn verify(page: PageIndex, contents: &Page, stored: u32) -> Result<()> {
    if Checksum::of(contents).bound_to(page) == stored {
        Ok(())
    } else {
        Err(Error::Damaged {
            page,
            reason: "its contents do not match their checksum",
        })
    }
}
