//! The sizes of most guests.

use bellows_integration_tests::MIB;

pub const MEMORY: u64 = 1024 * MIB;
pub const DRAM: u64 = 256 * MIB;
pub const SMALL_DRAM: u64 = 64 * MIB;
