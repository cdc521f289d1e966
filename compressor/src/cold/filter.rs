//! Reversible filters that turn pointers and counters into small numbers that repeat.
//!
//! Filter 0 suits heaps: the low bits of each pointer become its distance from the last pointer to
//! the same region. Any other suits arrays, and its number is their record length in 64-bit words:
//! each word becomes its difference from the word one record earlier, and the bytes are then sorted
//! into eight planes, so that the high bytes form long runs. Those loops are over whole arrays,
//! which the compiler vectorises.

use crate::{PAGE_SIZE, Page};

const WORDS: usize = PAGE_SIZE / 8;
const STRIDES: [u8; 12] = [1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32];
/// The filter for pages that are not arrays.
pub(crate) const POINTERS: u8 = 0;
const REGION_BITS: u32 = 14;

fn words(page: &Page) -> [u64; WORDS] {
    let (chunks, _) = page.as_chunks();
    std::array::from_fn(|index| u64::from_le_bytes(chunks[index]))
}

/// The array filter most likely to help, if the page looks like records at all.
pub(super) fn suggest(page: &Page) -> Option<u8> {
    let words = words(page);
    // Words that are close to their counterparts without being equal, which LZ cannot use.
    let score = |stride: u8| {
        let pairs = words.iter().zip(&words[usize::from(stride)..]);
        let (mut same, mut close) = (0_usize, 0_usize);
        for (earlier, later) in pairs {
            let difference = earlier ^ later;
            same += usize::from(difference == 0);
            close += usize::from(
                difference != 0
                    && (difference >> 32 == 0 || (difference & 0xffff_0000_ffff_0000) == 0),
            );
        }
        (same + close, close)
    };
    let best = STRIDES
        .into_iter()
        .rev()
        .map(|stride| (score(stride), stride))
        .max_by_key(|((alike, _), _)| *alike)?;
    let ((_, close), stride) = best;
    (close >= WORDS / 16).then_some(stride)
}

/// Whether a word lies where Linux puts heaps, libraries, stacks or its own data.
fn is_pointer(word: u64) -> bool {
    matches!(word >> 32, 0x1000..0x8000 | 0xffff_8000..0xffff_ffff)
}

/// Rewrites each pointer's offset in its region. `step` gets that offset and the last one seen in
/// the region, which it updates. The other bits stay, so undoing finds the same pointers.
fn map_offsets(page: &Page, out: &mut Page, step: impl Fn(u16, &mut u16) -> u16) {
    const MASK: u16 = (1 << REGION_BITS) - 1;
    let mut last = [0; 256];
    for (mut word, out) in words(page).into_iter().zip(out.as_chunks_mut().0) {
        if is_pointer(word) {
            let region = (word >> REGION_BITS).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56;
            let offset = step((word & 0xffff) as u16, &mut last[region as usize]);
            word = word & !u64::from(MASK) | u64::from(offset & MASK);
        }
        *out = word.to_le_bytes();
    }
}

/// Transposes 8 by 8 bytes.
fn transpose(mut rows: [u64; 8]) -> [u64; 8] {
    for (step, mask) in [
        (1, 0x00ff_00ff_00ff_00ff_u64),
        (2, 0x0000_ffff_0000_ffff),
        (4, 0x0000_0000_ffff_ffff),
    ] {
        for upper in (0..8).filter(|row| row & step == 0) {
            let swapped = (rows[upper] >> (8 * step) ^ rows[upper + step]) & mask;
            rows[upper + step] ^= swapped;
            rows[upper] ^= swapped << (8 * step);
        }
    }
    rows
}

/// Where each word goes: all first words of records, then all second ones, and so on.
fn columns(stride: usize) -> impl Iterator<Item = usize> {
    (0..stride).flat_map(move |field| (field..WORDS).step_by(stride))
}

pub(crate) fn apply(filter: u8, page: &Page, out: &mut Page) {
    if filter == POINTERS {
        return map_offsets(page, out, |offset, last| {
            offset.wrapping_sub(std::mem::replace(last, offset))
        });
    }
    let (words, stride) = (words(page), usize::from(filter));
    let mut deltas = [0; WORDS];
    for (delta, index) in deltas.iter_mut().zip(columns(stride)) {
        *delta = words[index].wrapping_sub(
            index
                .checked_sub(stride)
                .map_or(0, |earlier| words[earlier]),
        );
    }
    let (planes, _) = out.as_chunks_mut();
    for (group, rows) in deltas.as_chunks().0.iter().enumerate() {
        for (plane, bytes) in transpose(*rows).into_iter().enumerate() {
            planes[plane * WORDS / 8 + group] = bytes.to_le_bytes();
        }
    }
}

pub(crate) fn undo(filter: u8, page: &Page, out: &mut Page) {
    if filter == POINTERS {
        return map_offsets(page, out, |distance, last| {
            *last = last.wrapping_add(distance);
            *last
        });
    }
    let (planes, stride) = (words(page), usize::from(filter));
    let deltas: [[u64; 8]; WORDS / 8] = std::array::from_fn(|group| {
        transpose(std::array::from_fn(|plane| {
            planes[plane * WORDS / 8 + group]
        }))
    });
    let (words, _) = out.as_chunks_mut();
    for (delta, index) in deltas.as_flattened().iter().zip(columns(stride)) {
        let earlier = index
            .checked_sub(stride)
            .map_or(0, |earlier| u64::from_le_bytes(words[earlier]));
        words[index] = delta.wrapping_add(earlier).to_le_bytes();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(word: impl Fn(u64) -> u64) -> Page {
        std::array::from_fn(|at| word(at as u64 / 8).to_le_bytes()[at % 8])
    }

    #[test]
    fn every_filter_number_is_undone() {
        let original = page(|index| {
            (index + 1)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left((index % 64) as u32)
        });
        let (mut filtered, mut back) = ([0; PAGE_SIZE], [0; PAGE_SIZE]);
        for filter in 0..=u8::MAX {
            apply(filter, &original, &mut filtered);
            undo(filter, &filtered, &mut back);
            assert!(back == original, "filter {filter}");
        }
    }

    #[test]
    fn interleaved_pointers_become_their_strides_and_come_back() {
        let heap = page(|index| match index % 3 {
            0 => 0x5581_2340_0000 + 16 * index,
            1 => 0xffff_9c00_0123_3fff - 8 * index,
            _ => index * 1_000_003,
        });
        let (mut filtered, mut back) = ([0; PAGE_SIZE], [0; PAGE_SIZE]);
        apply(POINTERS, &heap, &mut filtered);
        let expected = [0x5581_2340_0030, 0xffff_9c00_0123_3fe8, 5_000_015];
        assert_eq!(words(&filtered)[3..6], expected);
        undo(POINTERS, &filtered, &mut back);
        assert!(back == heap);
    }

    #[test]
    fn an_array_of_pointers_becomes_planes_of_one_value() {
        let pointers = page(|index| 0x7f12_3456_0000 + 24 * index);
        let mut filtered = [0; PAGE_SIZE];
        assert_eq!(suggest(&pointers), Some(1));
        apply(1, &pointers, &mut filtered);
        assert!(
            filtered[1..WORDS].iter().all(|&byte| byte == 24)
                && filtered[WORDS + 1..2 * WORDS].iter().all(|&byte| byte == 0)
        );
    }
}
