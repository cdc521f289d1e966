//! A size class's free list.

/// The free slots of a class, as a bitmap that yields the lowest first.
///
/// Filling from the bottom leaves compaction less to move. Unlike a list threaded through the
/// free slots, a bitmap cannot be misled by damage to the arena.
#[derive(Default)]
pub(crate) struct Holes {
    /// One bit a slot.
    words: Vec<u64>,
    /// One bit for each of `words`, set if that word is not zero.
    summary: Vec<u64>,
    /// No word of `summary` below this has a bit set.
    floor: usize,
}

impl Holes {
    /// Makes room for `slots` slots, so that no other method allocates.
    pub fn cover(&mut self, slots: usize) {
        let words = slots.div_ceil(64).max(self.words.len());
        self.words.resize(words, 0);
        self.summary.resize(words.div_ceil(64), 0);
    }

    pub fn contains(&self, slot: usize) -> bool {
        self.words[slot / 64] & bit(slot) != 0
    }

    pub fn insert(&mut self, slot: usize) {
        let word = slot / 64;
        self.words[word] |= bit(slot);
        self.summary[word / 64] |= bit(word);
        self.floor = self.floor.min(word / 64);
    }

    pub fn remove(&mut self, slot: usize) {
        let word = slot / 64;
        self.words[word] &= !bit(slot);
        if self.words[word] == 0 {
            self.summary[word / 64] &= !bit(word);
        }
    }

    pub fn take_lowest(&mut self) -> Option<usize> {
        while *self.summary.get(self.floor)? == 0 {
            self.floor += 1;
        }
        let word = self.floor * 64 + self.summary[self.floor].trailing_zeros() as usize;
        let slot = word * 64 + self.words[word].trailing_zeros() as usize;
        self.remove(slot);
        Some(slot)
    }
}

fn bit(index: usize) -> u64 {
    1 << (index % 64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn yields_the_lowest_across_summary_words() {
        let mut holes = Holes::default();
        holes.cover(20_000);
        for slot in [19_999, 4096, 4095, 64, 9000] {
            holes.insert(slot);
        }
        holes.remove(9000);
        let taken: Vec<_> = std::iter::from_fn(|| holes.take_lowest()).collect();
        assert_eq!(taken, [64, 4095, 4096, 19_999]);
        holes.insert(3);
        assert_eq!(holes.take_lowest(), Some(3));
    }
}
