//! A run of pages in memory, with a record of what each should hold.

use crate::{Corruption, Data, Header, Page, Place};

/// What a page should hold. It is kept outside the page, so that a stale copy fails its check.
#[derive(Clone, Copy, Debug)]
pub struct PageState {
    version: u32,
    data: Data,
}

impl PageState {
    /// The state of a page that is about to be filled with `data`.
    pub const fn new(data: Data) -> Self {
        Self { version: 0, data }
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

    /// Writes a page as its state says, without reading it.
    pub fn fill(&mut self, index: usize) {
        self.header(index).write(&mut self.pages[index]);
    }

    /// Checks a page.
    pub fn check(&self, index: usize) -> Result<(), Corruption> {
        self.header(index).check(&self.pages[index])
    }

    pub(crate) fn check_word(&self, index: usize) -> Result<(), Corruption> {
        self.header(index).check_word(&self.pages[index])
    }

    /// Checks a page, then writes its next version, as `data` if that is given.
    pub fn rewrite(&mut self, index: usize, data: Option<Data>) -> Result<(), Corruption> {
        self.check(index)?;
        let state = &mut self.states[index];
        state.version = state.version.wrapping_add(1);
        state.data = data.unwrap_or(state.data);
        self.fill(index);
        Ok(())
    }

    fn header(&self, index: usize) -> Header {
        let PageState { version, data } = self.states[index];
        let page = self.first + index as u64;
        Header {
            place: Place::Memory,
            seed: self.seed,
            page,
            version,
            data,
        }
    }
}
