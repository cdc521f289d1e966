//! Has QEMU map a RAM file where it can have huge pages.

use bellows_api::MIB;

/// The `align` of a `memory-backend-file`, unless QEMU would refuse it for this size.
pub fn for_huge_pages(bytes: u64) -> Option<u64> {
    Some(2 * MIB).filter(|&align| bytes.is_multiple_of(align))
}
