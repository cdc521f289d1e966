//! The sizes that everything else is measured in.

/// Bytes in a guest page.
pub const PAGE_BYTES: u64 = 4096;

/// DRAM lent to a block on a compressed-memory fault. Use never exceeds the purchase plus this.
pub const GRACE_BYTES: u64 = 10 * MIB;

/// Pages that are protected, encoded and punched together, and the most that one fault installs.
pub const BATCH_PAGES: usize = 64;

pub(crate) const MIB: u64 = 1 << 20;
pub(crate) const BATCH_BYTES: u64 = BATCH_PAGES as u64 * PAGE_BYTES;

/// Metadata is allocated for this many pages at a time, aligned: a stretch.
pub const STRETCH_PAGES: u32 = 2048;

/// The pages of one huge page, aligned: a frame.
pub const FRAME_PAGES: u32 = 512;
