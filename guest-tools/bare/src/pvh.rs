//! What a PVH loader tells its guest.

use core::ffi::{CStr, c_char};
use core::ops::Range;

use crate::power::crash;

const MAGIC: u32 = 0x336e_c578;
const KIND_RAM: u32 = 1;

/// Xen's `hvm_start_info`. Only the loader makes one, so its pointers are good.
#[repr(C)]
pub struct StartInfo {
    magic: u32,
    version: u32,
    _flags_and_modules: [u64; 2],
    cmdline: *const c_char,
    _rsdp: u64,
    regions: *const Region,
    region_count: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Region {
    start: u64,
    bytes: u64,
    kind: u32,
}

impl StartInfo {
    pub(crate) fn cmdline(&self) -> &str {
        if self.cmdline.is_null() {
            return "";
        }
        // SAFETY: the loader left a terminated string there, which nothing overwrites.
        let text = unsafe { CStr::from_ptr(self.cmdline) }.to_str();
        text.unwrap_or_else(|_| crash("the command line is not UTF-8"))
    }

    /// The physical addresses of RAM.
    pub(crate) fn ram(&self) -> impl Iterator<Item = Range<u64>> + Clone {
        if self.magic != MAGIC || self.version < 1 {
            crash("the loader gave no PVH memory map");
        }
        (0..self.region_count as usize)
            // SAFETY: from version 1 on, the loader leaves that many regions there.
            .map(|index| unsafe { self.regions.add(index).read_unaligned() })
            .filter(|region| region.kind == KIND_RAM)
            .map(|region| region.start..region.start + region.bytes)
    }
}
