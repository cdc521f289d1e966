//! The memory behind a block's recency nodes.
//!
//! It is a memfd of the pager's own, so that the kernel's figures for our files include it.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};

use bellows_policy::{Node, PAGE_BYTES};
use memmap2::{Advice, MmapMut, RemapOptions};
use rustix::fs::{MemfdFlags, memfd_create};

use super::ram::punch;
use crate::units::narrow;

/// A VM's nodes start at a multiple of this, which is a page boundary.
pub(crate) const ALIGNMENT: u32 = 2048;
const NODE_BYTES: u64 = size_of::<Node>() as u64;
const _: () = assert!((ALIGNMENT as u64 * NODE_BYTES).is_multiple_of(PAGE_BYTES));

/// DRAM that the nodes of `pages` pages take.
pub(crate) fn bytes_for(pages: u32) -> u64 {
    u64::from(pages.next_multiple_of(ALIGNMENT)) * NODE_BYTES
}

pub(crate) struct Nodes {
    file: File,
    map: MmapMut,
}

impl Nodes {
    pub fn new() -> io::Result<Self> {
        let file = File::from(memfd_create("bellows-recency", MemfdFlags::CLOEXEC)?);
        file.set_len(bytes_for(1))?;
        // SAFETY: no other process has the file, and it never shrinks.
        let map = unsafe { MmapMut::map_mut(&file)? };
        // This fails only on a kernel that has no huge pages to keep out.
        let _ = map.advise(Advice::NoHugePage);
        Ok(Self { file, map })
    }

    /// Backs the nodes of `ids`, which start aligned, with zeroed memory.
    pub fn allocate(&mut self, ids: Range<u32>) -> io::Result<()> {
        let [start, end]: [usize; 2] = [ids.start, ids.end].map(|id| narrow(bytes_for(id)));
        if end > self.map.len() {
            self.file.set_len(end as u64)?;
            // SAFETY: the file now covers the new length, and `&mut self` rules out borrowed nodes.
            unsafe { self.map.remap(end, RemapOptions::new().may_move(true))? };
        }
        self.map
            .advise_range(Advice::PopulateWrite, start, end - start)
    }

    /// Returns the memory of a range that was allocated.
    pub fn release(&mut self, ids: Range<u32>) -> io::Result<()> {
        punch(&self.file, bytes_for(ids.start)..bytes_for(ids.end))
    }
}

impl Deref for Nodes {
    type Target = [Node];

    fn deref(&self) -> &[Node] {
        bytemuck::cast_slice(&self.map)
    }
}

impl DerefMut for Nodes {
    fn deref_mut(&mut self) -> &mut [Node] {
        bytemuck::cast_slice_mut(&mut self.map)
    }
}
