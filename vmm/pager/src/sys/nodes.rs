//! The memory behind a block's recency nodes.
//!
//! It is a memfd of the pager's own, so that the kernel's figures for our files include it.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut, Range};

use bellows_policy::{Node, PAGE_BYTES, STRETCH_PAGES};
use memmap2::{Advice, MmapMut, RemapOptions};
use rustix::fs::{MemfdFlags, memfd_create};

use super::ram::punch;
use crate::units::narrow;

const NODE_BYTES: u64 = size_of::<Node>() as u64;
const _: () = assert!((STRETCH_PAGES as u64 * NODE_BYTES).is_multiple_of(PAGE_BYTES));
const _: () = assert!(STRETCH_PAGES == bellows_compressor::STRETCH_PAGES);

/// DRAM that the nodes of `pages` pages take.
pub(crate) fn bytes_for(pages: u32) -> u64 {
    u64::from(pages.next_multiple_of(STRETCH_PAGES)) * NODE_BYTES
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

    /// Makes room for the nodes of the ids below `end`, and takes no DRAM.
    pub fn cover(&mut self, end: u32) -> io::Result<()> {
        let len = narrow(bytes_for(end));
        if len > self.map.len() {
            self.file.set_len(len as u64)?;
            // SAFETY: the file now covers the new length, and `&mut self` rules out borrowed nodes.
            unsafe { self.map.remap(len, RemapOptions::new().may_move(true))? };
        }
        Ok(())
    }

    /// Backs the nodes of whole stretches that are covered.
    pub fn allocate(&mut self, ids: Range<u32>) {
        let [start, end]: [usize; 2] = [ids.start, ids.end].map(|id| narrow(bytes_for(id)));
        self.map[start..end].fill(0);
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
