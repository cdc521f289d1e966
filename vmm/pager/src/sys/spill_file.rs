//! A VM's spill file: an array of page-sized slots, read and written past the page cache.
//!
//! The translation table says which page is in which slot, so the file has no header.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use arrayvec::ArrayVec;
use bellows_compressor::{Page, SpillSlot};
use bellows_policy::BATCH_PAGES;

use crate::units::{bytes, narrow};

pub(crate) struct SpillFile {
    file: Arc<File>,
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
            file: Arc::new(file),
            quota: quota.min(SpillSlot::LIMIT),
            taken: Vec::new(),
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

    /// No slot from this one on is taken.
    pub fn end(&self) -> u32 {
        let last = self.taken.iter().rposition(|&word| word != 0);
        last.map_or(0, |word| {
            narrow::<u32>(word + 1) * 64 - self.taken[word].leading_zeros()
        })
    }

    /// Takes the lowest free slot, unless the quota is reached.
    pub fn take_lowest(&mut self) -> io::Result<SpillSlot> {
        while self.taken.get(self.first_free_word) == Some(&u64::MAX) {
            self.first_free_word += 1;
        }
        let word = self.taken.get(self.first_free_word).copied().unwrap_or(0);
        let slot = narrow::<u32>(self.first_free_word) * 64 + word.trailing_ones();
        if slot >= self.quota {
            let reason = format!("it has reached its quota of {} bytes", bytes(self.quota));
            return Err(io::Error::new(io::ErrorKind::QuotaExceeded, reason));
        }
        self.take(SpillSlot(slot));
        Ok(SpillSlot(slot))
    }

    /// A read or a write that has no slots yet.
    pub fn transfer(&self) -> Transfer {
        Transfer {
            file: Arc::clone(&self.file),
            slots: ArrayVec::new(),
            done: 0,
            error: None,
        }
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

/// Moves a batch of pages between a buffer and their slots, on any thread.
pub(crate) struct Transfer {
    file: Arc<File>,
    pub slots: ArrayVec<SpillSlot, BATCH_PAGES>,
    /// How many have been moved, from the first.
    pub done: usize,
    /// Why there are no more.
    pub error: Option<io::Error>,
}

impl Transfer {
    pub fn write(&mut self, pages: &[Page]) {
        self.run(|file, at, part| file.write_at(pages[part].as_flattened(), at));
    }

    pub fn read(&mut self, pages: &mut [Page]) {
        fail::fail_point!("spill.reading");
        self.run(|file, at, part| {
            let bytes = pages[part].as_flattened_mut();
            file.read_exact_at(bytes, at).map(|()| bytes.len())
        });
    }

    /// Makes one call for each run of neighbouring slots.
    fn run(&mut self, mut call: impl FnMut(&File, u64, Range<usize>) -> io::Result<usize>) {
        while let Some(run) = (self.slots[self.done..].chunk_by(|a, b| a.0 + 1 == b.0)).next() {
            let moved = call(
                &self.file,
                bytes(run[0].0),
                self.done..self.done + run.len(),
            );
            match moved.map(|bytes| bytes / size_of::<Page>()) {
                Ok(0) => return self.error = Some(io::ErrorKind::StorageFull.into()),
                Ok(pages) => self.done += pages,
                Err(error) => return self.error = Some(error),
            }
        }
    }
}
