//! A VM's spill file: an array of page-sized slots, read and written past the page cache.
//!
//! The translation table says which page is in which slot, so the file has no header.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bellows_compressor::{Page, SpillSlot};

use crate::units::{bytes, narrow};

pub(crate) struct SpillFile {
    file: File,
    /// How many slots the quota allows.
    quota: u32,
    /// One bit a slot, up to the highest that has been taken.
    taken: Vec<u64>,
    /// No word before this one has a free slot.
    first_free_word: usize,
}

impl SpillFile {
    /// A file of at most `quota` slots, all free.
    pub fn new(file: File, quota: u32) -> Self {
        Self {
            file,
            quota: quota.min(SpillSlot::LIMIT),
            taken: Vec::with_capacity(quota as usize / 64 + 1),
            first_free_word: 0,
        }
    }

    /// Marks a slot as holding a page.
    pub fn take(&mut self, slot: SpillSlot) {
        let word = slot.0 as usize / 64;
        if word >= self.taken.len() {
            self.taken.resize(word + 1, 0);
        }
        self.taken[word] |= 1 << (slot.0 % 64);
    }

    pub fn free(&mut self, slot: SpillSlot) {
        let word = slot.0 as usize / 64;
        self.taken[word] &= !(1 << (slot.0 % 64));
        self.first_free_word = self.first_free_word.min(word);
    }

    fn is_taken(&self, slot: u32) -> bool {
        self.taken
            .get(slot as usize / 64)
            .is_some_and(|word| word >> (slot % 64) & 1 == 1)
    }

    /// No slot from this one on is taken.
    pub fn end(&self) -> u32 {
        let last = self.taken.iter().rposition(|&word| word != 0);
        last.map_or(0, |word| {
            narrow::<u32>(word + 1) * 64 - self.taken[word].leading_zeros()
        })
    }

    /// Writes the first of `pages` or more to the lowest free slots, and says which it took.
    pub fn write(&mut self, pages: &[Page]) -> io::Result<Range<u32>> {
        while self.taken.get(self.first_free_word) == Some(&u64::MAX) {
            self.first_free_word += 1;
        }
        let word = self.taken.get(self.first_free_word).copied().unwrap_or(0);
        let start = narrow::<u32>(self.first_free_word) * 64 + word.trailing_ones();
        let free = (start..self.quota)
            .take(pages.len())
            .take_while(|&slot| !self.is_taken(slot))
            .count();
        if free == 0 {
            let reason = format!("it has reached its quota of {} bytes", bytes(self.quota));
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, reason));
        }
        let done = (self.file).write_at(pages[..free].as_flattened(), bytes(start))?;
        let written = match narrow::<u32>(done / size_of::<Page>()) {
            0 => return Err(io::ErrorKind::StorageFull.into()),
            pages => start..start + pages,
        };
        written.clone().for_each(|slot| self.take(SpillSlot(slot)));
        Ok(written)
    }

    pub fn read(&self, first: SpillSlot, pages: &mut [Page]) -> io::Result<()> {
        self.file
            .read_exact_at(pages.as_flattened_mut(), bytes(first.0))
    }

    /// Gives the file system back everything past the last slot in use.
    pub fn trim(&mut self) -> io::Result<()> {
        let end = self.end();
        let words = end.div_ceil(64) as usize;
        if words < self.taken.len() {
            self.taken.truncate(words);
            self.first_free_word = self.first_free_word.min(words);
            self.file.set_len(bytes(end))?;
        }
        Ok(())
    }
}
