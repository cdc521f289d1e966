//! Checks for pages that were loaded from an image, whose contents follow from no seed.

use crate::Page;

/// The word that a one-word read checks, and that a write changes.
pub(crate) const PROBED_WORD: usize = 4;
const LANES: usize = 4;

pub(crate) fn of_page(page: &Page) -> u32 {
    let mut lanes = [1; LANES];
    for words in page.as_chunks::<LANES>().0 {
        for (lane, word) in lanes.iter_mut().zip(words) {
            *lane = mix(*lane, read(word));
        }
    }
    (mix(lanes.into_iter().fold(0, mix), 0) & 0xffff_ffff) as u32
}

pub(crate) fn of_word(page: &Page) -> u16 {
    (mix(mix(1, read(&page[PROBED_WORD])), 0) & 0xffff) as u16
}

#[inline(always)]
fn mix(state: u64, word: u64) -> u64 {
    (state ^ word)
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        .rotate_left(29)
}

#[inline(always)]
fn read(word: &u64) -> u64 {
    // SAFETY: `word` is a live reference. The read is volatile to see what memory holds now.
    unsafe { core::ptr::read_volatile(word) }
}
