//! Page tables, built from ring 3. Entries are only ever added, so no TLB needs flushing.

use core::ops::Range;
use core::sync::atomic::{Ordering::SeqCst, fence};

use bellows_workload::{PAGE_BYTES, Page};

use crate::convert::fit;
use crate::power::crash;

const ENTRIES: usize = 512;
const FRAME_PAGES: usize = ENTRIES;
const FRAME_BYTES: u64 = (FRAME_PAGES * PAGE_BYTES) as u64;
/// Present, writable, open to ring 3 and accessed.
const TABLE: u64 = 0x27;
/// Also dirty and 2 MiB large.
const FRAME: u64 = TABLE | 0xc0;
const UNCACHED: u64 = 0x18;
const ADDRESS: u64 = 0x000f_ffff_ffff_f000;
/// Devices are mapped from here on, above the first 4 GiB.
const DEVICE_BASE: u64 = 4 << 30;
/// RAM is mapped from here on, without its holes.
const RAM_BASE: u64 = 8 << 30;
/// Pages after the image that are kept for devices' tables, queues and buffers, and for RAM's upper tables.
const SPARE_PAGES: u64 = 128;

/// A page table of any level.
pub type Table = [u64; ENTRIES];

pub struct AddressSpace {
    top: *mut Table,
    /// Unused pages after the image.
    spare: Range<u64>,
    next_device: u64,
}

/// All RAM that the guest does not need for itself, as one run of pages.
pub struct Ram {
    top: *const Table,
    pages: usize,
    /// The rest of RAM.
    pub reserved_bytes: u64,
}

impl AddressSpace {
    /// # Safety
    /// `top` is the live top table, and nothing else uses the RAM from `image_end` on.
    pub unsafe fn new(top: *mut Table, image_end: *mut Table) -> Self {
        let start = image_end as u64;
        Self {
            top,
            spare: start..start,
            next_device: DEVICE_BASE,
        }
    }

    /// Maps the whole frames of `regions` that lie above the image and its tables. This comes first.
    pub fn map_ram(&mut self, regions: impl Iterator<Item = Range<u64>> + Clone) -> Ram {
        let total: u64 = regions
            .clone()
            .map(|region| region.end - region.start)
            .sum();
        let directories = total.div_ceil(FRAME_BYTES * ENTRIES as u64);
        self.spare.end += (directories + SPARE_PAGES) * PAGE_BYTES as u64;
        let mut mapped = 0;
        for region in regions {
            let first = region.start.max(self.spare.end).div_ceil(FRAME_BYTES);
            for frame in first..region.end / FRAME_BYTES {
                self.map(RAM_BASE + mapped, (frame * FRAME_BYTES) | FRAME);
                mapped += FRAME_BYTES;
            }
        }
        Ram {
            top: self.top,
            pages: fit(mapped / PAGE_BYTES as u64),
            reserved_bytes: total - mapped,
        }
    }

    /// Maps a device's registers, and returns their virtual address.
    pub fn map_device(&mut self, physical: u64, bytes: u64) -> usize {
        let start = self.next_device + physical % FRAME_BYTES;
        for frame in physical / FRAME_BYTES..(physical + bytes).div_ceil(FRAME_BYTES) {
            self.map(self.next_device, (frame * FRAME_BYTES) | FRAME | UNCACHED);
            self.next_device += FRAME_BYTES;
        }
        fit(start)
    }

    /// Zeroed pages whose virtual and physical addresses are the same.
    pub fn allocate(&mut self, pages: usize) -> *mut Page {
        let first = self.spare.start as *mut Page;
        self.spare.start += (pages * PAGE_BYTES) as u64;
        if self.spare.start > self.spare.end {
            crash("out of pages for tables and queues");
        }
        // SAFETY: the pages were spare, so they are unused RAM in the first 4 GiB.
        unsafe { first.write_bytes(0, pages) };
        first
    }

    fn map(&mut self, address: u64, entry: u64) {
        let mut table = self.top;
        // SAFETY: every table is in the first 4 GiB, and only entries that were absent change.
        unsafe {
            for shift in [39, 30] {
                let slot = &raw mut (*table)[slot_index(address, shift)];
                if *slot == 0 {
                    slot.write_volatile(self.allocate(1) as u64 | TABLE);
                }
                table = (*slot & ADDRESS) as *mut Table;
            }
            (&raw mut (*table)[slot_index(address, 21)]).write_volatile(entry);
        }
        fence(SeqCst);
    }
}

impl Ram {
    pub fn base(&self) -> *mut Page {
        RAM_BASE as *mut Page
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    /// The physical address of a page.
    pub fn physical(&self, page: usize) -> u64 {
        assert!(page < self.pages);
        let address = RAM_BASE + (page * PAGE_BYTES) as u64;
        let frame = [39, 30, 21]
            .into_iter()
            .fold(self.top as u64, |table, shift| {
                // SAFETY: the page is mapped, so each level leads to a table in the first 4 GiB.
                unsafe { (*(table as *const Table))[slot_index(address, shift)] & ADDRESS }
            });
        frame + address % FRAME_BYTES
    }

    /// Cuts `pages` into physically contiguous pieces, each an address and a length in bytes.
    pub fn pieces(&self, pages: Range<usize>) -> impl Iterator<Item = (u64, usize)> {
        (pages.start / FRAME_PAGES..pages.end.div_ceil(FRAME_PAGES)).filter_map(move |frame| {
            let start = pages.start.max(frame * FRAME_PAGES);
            let end = pages.end.min((frame + 1) * FRAME_PAGES);
            (start < end).then(|| (self.physical(start), (end - start) * PAGE_BYTES))
        })
    }
}

fn slot_index(address: u64, shift: u32) -> usize {
    fit((address >> shift) % ENTRIES as u64)
}
