//! The workload's part of RAM: the pages' states, then the pages. The balloon grows from the far end.

use core::ops::Range;
use core::{fmt, slice};

use bellows_workload::{Data, PAGE_BYTES, PageState, Span};

use crate::paging::Ram;

pub struct Memory {
    ram: Ram,
    state_pages: usize,
    capacity: usize,
    held: usize,
}

pub struct TooSmall {
    wanted_pages: usize,
    room_pages: usize,
}

impl fmt::Display for TooSmall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (wanted, room) = (self.wanted_pages.div_ceil(256), self.room_pages / 256);
        write!(
            f,
            "the steps hold {wanted} MiB, but this guest has room for {room} MiB"
        )
    }
}

impl Memory {
    /// Makes room for up to `capacity` pages, and touches none.
    pub fn new(ram: Ram, capacity: usize) -> Result<Self, TooSmall> {
        const STATES_PER_PAGE: usize = PAGE_BYTES / size_of::<PageState>();
        let room_pages = ram.pages() - ram.pages().div_ceil(STATES_PER_PAGE + 1);
        if capacity > room_pages {
            return Err(TooSmall {
                wanted_pages: capacity,
                room_pages,
            });
        }
        Ok(Self {
            ram,
            state_pages: capacity.div_ceil(STATES_PER_PAGE),
            capacity,
            held: 0,
        })
    }

    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    pub fn held_pages(&self) -> usize {
        self.held
    }

    /// The pages of RAM that the workload does not need.
    pub fn unused(&self) -> Range<usize> {
        self.state_pages + self.held..self.ram.pages()
    }

    /// Holds `pages` more pages, which are yet to be filled.
    pub fn grow(&mut self, pages: usize, data: Data) {
        assert!(pages <= self.capacity - self.held);
        let states = self.ram.base().cast::<PageState>();
        for index in self.held..self.held + pages {
            // SAFETY: RAM starts with room for `capacity` states, and no span is alive.
            unsafe { states.add(index).write(PageState::new(data)) };
        }
        self.held += pages;
    }

    /// Lets go of all pages, and returns their place in RAM.
    pub fn free(&mut self) -> Range<usize> {
        self.state_pages..self.state_pages + core::mem::take(&mut self.held)
    }

    /// All pages that are held, and the RAM that they are part of.
    pub fn span(&mut self, seed: u64) -> (Span<'_>, &Ram) {
        let base = self.ram.base();
        // SAFETY: `grow` wrote `held` states, as many pages follow the states' room, any bytes are a
        // valid page, and `&mut self` keeps both slices exclusive.
        let (pages, states) = unsafe {
            (
                slice::from_raw_parts_mut(base.add(self.state_pages), self.held),
                slice::from_raw_parts_mut(base.cast(), self.held),
            )
        };
        (Span::new(seed, pages, states), &self.ram)
    }
}
