//! A set of one guest's pages, which takes memory only for the stretches that it has some of.

use std::collections::BTreeMap;
use std::ops::Range;

use bellows_policy::STRETCH_PAGES;

const WORDS: usize = STRETCH_PAGES as usize / 64;

#[derive(Default)]
pub(crate) struct PageSet {
    /// By first page.
    stretches: BTreeMap<u32, Box<[u64; WORDS]>>,
    count: u32,
}

fn place(page: u32) -> (u32, usize, u64) {
    let within = page % STRETCH_PAGES;
    (page - within, within as usize / 64, 1 << (page % 64))
}

impl PageSet {
    /// About the memory that it takes for each stretch.
    pub const STRETCH_BYTES: u64 = WORDS as u64 * 8 + 48;

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn insert(&mut self, mut pages: Range<u32>) {
        while !pages.is_empty() {
            let (first, word, _) = place(pages.start);
            let len = (64 - pages.start % 64).min(pages.end - pages.start);
            let bits = u64::MAX >> (64 - len) << (pages.start % 64);
            let word = &mut self.stretches.entry(first).or_default()[word];
            self.count += (bits & !*word).count_ones();
            *word |= bits;
            pages.start += len;
        }
    }

    pub fn remove(&mut self, page: u32) {
        let (first, word, bit) = place(page);
        if let Some(words) = self.stretches.get_mut(&first) {
            self.count -= u32::from(words[word] & bit != 0);
            words[word] &= !bit;
            if words[word] == 0 && **words == [0; WORDS] {
                self.stretches.remove(&first);
            }
        }
    }

    /// Its first page from `page` on.
    pub fn next(&self, page: u32) -> Option<u32> {
        self.stretches
            .range(place(page).0..)
            .find_map(|(&first, words)| {
                let skipped = page.saturating_sub(first);
                let mut words = (first..)
                    .step_by(64)
                    .zip(**words)
                    .skip(skipped as usize / 64);
                words.find_map(|(start, word)| {
                    let word = word & u64::MAX << page.saturating_sub(start);
                    (word != 0).then(|| start + word.trailing_zeros())
                })
            })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn it_is_a_set() {
        let (mut set, mut model) = (PageSet::default(), BTreeSet::new());
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..3000 {
            let start = rng.u32(..4 * STRETCH_PAGES);
            if rng.u8(..4) == 0 {
                let pages = start..start + rng.u32(..150);
                set.insert(pages.clone());
                model.extend(pages);
            } else {
                (start..start + 400).for_each(|page| set.remove(page));
                model.retain(|page| !(start..start + 400).contains(page));
            }
            let from = rng.u32(..5 * STRETCH_PAGES);
            assert_eq!(set.next(from), model.range(from..).next().copied());
            assert_eq!(set.count() as usize, model.len());
        }
    }
}
