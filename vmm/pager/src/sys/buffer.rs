//! Page-aligned staging memory for guest pages.

use std::io;
use std::ops::{Deref, DerefMut};

use bellows_compressor::{PAGE_SIZE, Page};
use bellows_policy::BATCH_PAGES;
use memmap2::{Advice, MmapMut};

/// Room for one batch, aligned for direct I/O and left out of core dumps.
pub(crate) struct PageBuffer(MmapMut);

impl PageBuffer {
    pub const BYTES: usize = BATCH_PAGES * PAGE_SIZE;

    pub fn new() -> io::Result<Self> {
        let map = MmapMut::map_anon(Self::BYTES)?;
        map.advise(Advice::DontDump)?;
        Ok(Self(map))
    }
}

impl Deref for PageBuffer {
    type Target = [Page];

    fn deref(&self) -> &[Page] {
        self.0.as_chunks().0
    }
}

impl DerefMut for PageBuffer {
    fn deref_mut(&mut self) -> &mut [Page] {
        self.0.as_chunks_mut().0
    }
}
