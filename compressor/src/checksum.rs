//! Checksums of original pages, tied to the page's number.

use crate::{Error, Page, PageIndex, Result};

const SHORT_MASK: u32 = (1 << 28) - 1;

/// The CRC-32 of a page's contents, before it is known where the page belongs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Checksum(u32);

impl Checksum {
    pub fn of(contents: &Page) -> Self {
        Self(crc32fast::hash(contents))
    }

    /// Undoes [`Self::bound_to`].
    pub fn from_stored(stored: u32, page: PageIndex) -> Self {
        Self(Self(stored).bound_to(page))
    }

    pub fn whole(self) -> u32 {
        self.0
    }

    /// The 28 bits that a cold page's entry has room for.
    pub fn short(self) -> u32 {
        self.0 & SHORT_MASK
    }

    /// Turns [`Self::short`] into its stored form, and back.
    pub fn bind_short(short: u32, page: PageIndex) -> u32 {
        Self(short).bound_to(page) & SHORT_MASK
    }

    /// The stored form. The multiplier is odd, so no two pages store the same value for the same
    /// contents.
    pub fn bound_to(self, page: PageIndex) -> u32 {
        self.0 ^ page.0.wrapping_mul(0x9e37_79b1)
    }
}

/// Checks `contents` against the value stored for `page`.
pub(crate) fn verify(page: PageIndex, contents: &Page, stored: u32) -> Result<()> {
    judge(page, Checksum::of(contents).bound_to(page) == stored)
}

/// Like [`verify`], for a cold page.
pub(crate) fn verify_short(page: PageIndex, contents: &Page, stored: u32) -> Result<()> {
    judge(
        page,
        Checksum::bind_short(Checksum::of(contents).short(), page) == stored,
    )
}

fn judge(page: PageIndex, matches: bool) -> Result<()> {
    let reason = "its contents do not match their checksum";
    if matches {
        Ok(())
    } else {
        Err(Error::Damaged { page, reason })
    }
}
