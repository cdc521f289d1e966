//! Conversions between pages, bytes and the integer types that count them.

use bellows_policy::PAGE_BYTES;

/// The size of `pages` pages, which is also where the page of that number starts in its file.
pub(crate) fn bytes(pages: u32) -> u64 {
    u64::from(pages) * PAGE_BYTES
}

/// Converts a number that is known to fit, such as a batch's length. It panics if that is wrong.
#[track_caller]
pub(crate) fn narrow<T>(number: impl TryInto<T>) -> T {
    number.try_into().ok().expect("the number fits its type")
}
