//! A run of pages in memory, with a record of what each should hold.

use crate::checksum::{self, PROBED_WORD};
use crate::{Corruption, Data, Header, Page, Place};

/// What a page should hold. It is kept outside the page, so that a stale copy fails its check.
#[derive(Clone, Copy, Debug)]
pub struct PageState(Contents);

#[derive(Clone, Copy, Debug)]
enum Contents {
    Generated { version: u32, data: Data },
    Loaded { page_sum: u32, word_sum: u16 },
}

impl PageState {
    /// The state of a page that is about to be filled with `data`.
    pub const fn new(data: Data) -> Self {
        Self(Contents::Generated { version: 0, data })
    }

    fn loaded(page: &Page) -> Self {
        Self(Contents::Loaded {
            page_sum: checksum::of_page(page),
            word_sum: checksum::of_word(page),
        })
    }
}

/// Consecutive pages that one thread works on. Methods take an index into the span, and panic if
/// it is out of range.
pub struct Span<'a> {
    seed: u64,
    first: u64,
    pages: &'a mut [Page],
    states: &'a mut [PageState],
}

impl<'a> Span<'a> {
    /// Numbers `pages` from 0.
    ///
    /// # Panics
    /// Unless there is one state for each page.
    pub fn new(seed: u64, pages: &'a mut [Page], states: &'a mut [PageState]) -> Self {
        assert_eq!(pages.len(), states.len());
        Self {
            seed,
            first: 0,
            pages,
            states,
        }
    }

    /// The number of pages.
    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    pub(crate) fn seed(&self) -> u64 {
        self.seed
    }

    /// Splits off the first `count` pages. All pages keep their numbers.
    pub fn take_front(&mut self, count: usize) -> Self {
        let (pages, other_pages) = core::mem::take(&mut self.pages).split_at_mut(count);
        let (states, other_states) = core::mem::take(&mut self.states).split_at_mut(count);
        let front = Self {
            seed: self.seed,
            first: self.first,
            pages,
            states,
        };
        self.first += count as u64;
        self.pages = other_pages;
        self.states = other_states;
        front
    }

    /// Divides the span into `count` nearly equal shares.
    pub fn shares(mut self, count: usize) -> impl Iterator<Item = Self> {
        (1..=count)
            .rev()
            .map(move |left| self.take_front(self.pages() / left))
    }

    /// Writes a page as its state says, without reading it. A loaded page is left as it is.
    pub fn fill(&mut self, index: usize) {
        if let Contents::Generated { version, data } = self.states[index].0 {
            self.header(index, version, data)
                .write(&mut self.pages[index]);
        }
    }

    /// Copies `source` into a page, which is checked against a checksum from then on.
    pub fn load(&mut self, index: usize, source: &Page) {
        self.states[index] = PageState::loaded(source);
        self.pages[index] = *source;
    }

    /// Checks a page. For a loaded page, the offset of a corruption is unknown and given as 0.
    pub fn check(&self, index: usize) -> Result<(), Corruption> {
        let page = &self.pages[index];
        match self.states[index].0 {
            Contents::Generated { version, data } => self.header(index, version, data).check(page),
            Contents::Loaded { page_sum, .. } => {
                self.verdict(index, checksum::of_page(page) == page_sum)
            }
        }
    }

    /// Zero, which the CPU cannot know until the page's first words have arrived.
    pub(crate) fn zero_after(&self, index: usize) -> usize {
        let word = self.pages[index][PROBED_WORD];
        crate::to_usize(core::hint::black_box(word) ^ word)
    }

    pub(crate) fn check_word(&self, index: usize) -> Result<(), Corruption> {
        let page = &self.pages[index];
        match self.states[index].0 {
            Contents::Generated { version, data } => {
                self.header(index, version, data).check_word(page)
            }
            Contents::Loaded { word_sum, .. } => {
                self.verdict(index, checksum::of_word(page) == word_sum)
            }
        }
    }

    /// Checks a page, then writes its next version, as `data` if that is given. Otherwise a loaded
    /// page changes in one word only, so that it compresses as before.
    pub fn rewrite(&mut self, index: usize, data: Option<Data>) -> Result<(), Corruption> {
        self.check(index)?;
        self.states[index] = match (self.states[index].0, data) {
            (Contents::Generated { version, data: old }, _) => PageState(Contents::Generated {
                version: version.wrapping_add(1),
                data: data.unwrap_or(old),
            }),
            (Contents::Loaded { .. }, Some(data)) => PageState::new(data),
            (Contents::Loaded { .. }, None) => {
                let page = &mut self.pages[index];
                page[PROBED_WORD] = page[PROBED_WORD].wrapping_add(1);
                PageState::loaded(page)
            }
        };
        self.fill(index);
        Ok(())
    }

    fn verdict(&self, index: usize, intact: bool) -> Result<(), Corruption> {
        let page = self.first + index as u64;
        intact.then_some(()).ok_or(Corruption { page, offset: 0 })
    }

    fn header(&self, index: usize, version: u32, data: Data) -> Header {
        Header {
            place: Place::Memory,
            seed: self.seed,
            page: self.first + index as u64,
            version,
            data,
        }
    }
}
