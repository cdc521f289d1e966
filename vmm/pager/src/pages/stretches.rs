//! What the pager notes on its heap about each stretch that a guest has touched.

use std::collections::BTreeSet;

use bellows_policy::{FRAME_PAGES, STRETCH_PAGES};

/// What is known of one frame. Nothing that keeps a page's contents safe relies on it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Frame {
    /// How many of its pages are in RAM.
    pub resident: u16,
    /// The VMM is taken to map it as one huge page.
    pub is_huge: bool,
}

impl Frame {
    pub fn is_whole(self) -> bool {
        u32::from(self.resident) == FRAME_PAGES
    }
}

#[derive(Default)]
struct Stretch {
    /// A bit for each writable page in RAM whose old copy is still in the store.
    kept: [u64; STRETCH_PAGES as usize / 64],
    frames: [Frame; (STRETCH_PAGES / FRAME_PAGES) as usize],
}

/// Takes page numbers. A stretch is here exactly while its table entries and nodes are allocated.
pub(crate) struct Stretches {
    list: Vec<Option<Box<Stretch>>>,
    count: u32,
    huge_frames: u32,
    /// The first page of each frame that has become whole, or been split while it was.
    whole: BTreeSet<u32>,
    /// The first page of each that has lost pages since it was last looked at.
    thinned: BTreeSet<u32>,
}

fn index(page: u32) -> usize {
    (page / STRETCH_PAGES) as usize
}

fn frame_index(page: u32) -> usize {
    (page % STRETCH_PAGES / FRAME_PAGES) as usize
}

fn bit(page: u32) -> (usize, u64) {
    ((page % STRETCH_PAGES / 64) as usize, 1 << (page % 64))
}

impl Stretches {
    pub(super) fn new(pages: u32) -> Self {
        let count = pages.div_ceil(STRETCH_PAGES);
        Self {
            list: (0..count).map(|_| None).collect(),
            count: 0,
            huge_frames: 0,
            whole: BTreeSet::new(),
            thinned: BTreeSet::new(),
        }
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn has(&self, page: u32) -> bool {
        self.list[index(page)].is_some()
    }

    pub(super) fn add(&mut self, page: u32) {
        self.count += u32::from(self.list[index(page)].replace(Box::default()).is_none());
    }

    pub(super) fn remove(&mut self, page: u32) {
        self.count -= u32::from(self.list[index(page)].take().is_some());
    }

    pub(super) fn note_thinned(&mut self, page: u32) {
        self.thinned.insert(page - page % STRETCH_PAGES);
    }

    pub(super) fn next_thinned(&mut self) -> Option<u32> {
        self.thinned.pop_first()
    }

    /// The frame that has `page`.
    pub fn frame(&self, page: u32) -> Frame {
        let stretch = self.list[index(page)].as_ref();
        stretch.map_or_else(Frame::default, |it| it.frames[frame_index(page)])
    }

    fn frame_mut(&mut self, page: u32) -> &mut Frame {
        let stretch = self.list[index(page)].as_mut();
        &mut stretch.expect("a page in RAM has its stretch").frames[frame_index(page)]
    }

    pub fn huge_frames(&self) -> u32 {
        self.huge_frames
    }

    pub(super) fn entered(&mut self, page: u32) {
        self.frame_mut(page).resident += 1;
        if self.frame(page).is_whole() {
            self.whole.insert(page - page % FRAME_PAGES);
        }
    }

    pub(super) fn left(&mut self, page: u32) {
        self.frame_mut(page).resident -= 1;
        self.set_huge(page, false);
    }

    /// Only a frame that is whole can be huge.
    pub fn set_huge(&mut self, page: u32, is_huge: bool) {
        let frame = self.frame(page);
        if frame.is_huge != (is_huge && frame.is_whole()) {
            self.frame_mut(page).is_huge = !frame.is_huge;
            self.huge_frames =
                self.huge_frames + u32::from(!frame.is_huge) - u32::from(frame.is_huge);
            if frame.is_huge && frame.is_whole() {
                self.whole.insert(page - page % FRAME_PAGES);
            }
        }
    }

    /// The first page of a frame that could be joined since this was last asked.
    pub fn next_whole(&mut self) -> Option<u32> {
        self.whole.pop_first()
    }

    pub fn is_kept(&self, page: u32) -> bool {
        let (word, bit) = bit(page);
        (self.list[index(page)].as_ref()).is_some_and(|stretch| stretch.kept[word] & bit != 0)
    }

    /// Says whether that changed anything.
    pub(super) fn set_kept(&mut self, page: u32, kept: bool) -> bool {
        let ((word, bit), changes) = (bit(page), self.is_kept(page) != kept);
        if let Some(stretch) = self.list[index(page)].as_mut().filter(|_| changes) {
            stretch.kept[word] ^= bit;
        }
        changes
    }

    pub fn kept(&self) -> impl Iterator<Item = u32> {
        let stretches = self.list.iter().zip((0..).step_by(STRETCH_PAGES as usize));
        (stretches.filter_map(|(stretch, first)| Some((stretch.as_ref()?, first))))
            .flat_map(|(stretch, first)| stretch.kept.iter().zip((first..).step_by(64)))
            .filter(|(word, _)| **word != 0)
            .flat_map(|(_, first)| first..first + 64)
            .filter(|&page| self.is_kept(page))
    }
}
