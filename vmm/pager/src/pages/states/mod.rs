//! The states of a block's pages, and every move between them.
//!
//! ```text
//! Absent, Stored, Spilled ── install ──► Resident ── pick ──► Leaving ── store, evict ──► Stored
//!          ▲      │                       ▲ ▲ ▲                │ │ └──── spill, evict ──► Spilled
//!  discard │      └─ install ─► Lent ─────┘ │ └──── Pinned ◄───┘ │
//!     (any state)                 end_loans └── Incompressible ◄─┘
//! ```
//!
//! Two rules make a kill at any instruction harmless:
//! - A page enters the store before it leaves RAM, and leaves the store after it enters RAM.
//! - So a page that is in both is current in RAM. A new pager drops the copy.
//!
//! A lent page is in both. So is a page whose old copy is *kept* in case it leaves unchanged. The
//! guest may write to that one, so its copy is stored again only after a comparison of every byte.
//!
//! An inherited page is like a stored one whose copy is in a snapshot. It is *claimed* when that copy is
//! dropped.
//!
//! With debug assertions, a move from the wrong state panics before it changes that page.

mod leaving;
mod metadata;
mod picking;
mod reconciling;

use std::ops::Range;

use arrayvec::ArrayVec;
use bellows_policy::tuning::WORKER_BATCHES;
use bellows_policy::{BATCH_PAGES, PageId, Place, Recency};

use super::budget::Budget;
use super::table::{Location, PageTable};
use crate::error::{During, Result};
use crate::sys::nodes::Nodes;

/// The pages of one batch. A `u64` has a bit for each.
pub(crate) type Picks = ArrayVec<PageId, BATCH_PAGES>;
const _: () = assert!(BATCH_PAGES <= u64::BITS as usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Never touched, or discarded.
    Absent,
    Stored,
    Spilled,
    /// As the snapshot that its guest was restored from has it.
    Inherited,
    /// In RAM, and on the recency list.
    Resident,
    /// In RAM, and first in line for the spill file.
    Incompressible,
    /// In RAM, and picked for eviction.
    Leaving,
    /// In RAM, until a device lets go of it.
    Pinned,
    /// In RAM, write-protected, and still in the store. Whatever could let it change must end the
    /// loan first. Evicting it takes only a punch.
    Lent,
}

/// What becomes of the copy of a page that is installed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum OldCopy {
    Dropped,
    /// Unless the page is hot, or the copy is quick to make again.
    Kept,
    /// It stays current, because the page is write-protected.
    Lent,
}

/// Where the copies of a batch go.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Destination {
    Store,
    Spill,
}

/// Which candidates a search is after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Seeking {
    /// Pages on the recency list that were not touched: to compress.
    Cold,
    /// The same, touched or not.
    Oldest,
    /// Incompressible pages that were not touched: to spill.
    ColdIncompressible,
    /// Incompressible pages that were touched, or passed over: to try again.
    Changed,
}

/// Keeps the recency list, each VM's table and counts, and the budget in step.
pub(crate) struct PageStates {
    pub budget: Budget,
    recency: Recency<Nodes>,
    /// The sorted batches that are being encoded or spilled, oldest first, each with a bit for every page
    /// whose copy is void. A state cannot say that, as a page may be leaving for a second time.
    in_flight: ArrayVec<(Picks, u64, Destination), { WORKER_BATCHES + 1 }>,
}

impl PageStates {
    /// A block with no VM, which uses `fixed_bytes`.
    pub fn new(fixed_bytes: u64) -> Result<Self> {
        Ok(Self {
            budget: Budget::new(fixed_bytes),
            recency: Recency::new(Nodes::new().during("allocate recency nodes")?),
            in_flight: ArrayVec::new(),
        })
    }

    pub fn recency(&self) -> &Recency<Nodes> {
        &self.recency
    }

    pub fn is_away(&self, id: PageId) -> bool {
        self.recency.place(id) == Place::Away
    }

    pub fn state(&self, table: &PageTable, page: u32) -> State {
        self.in_ram(table.id(page))
            .unwrap_or_else(|| match table.location(page) {
                Location::Absent => State::Absent,
                Location::Filled | Location::Compressed => State::Stored,
                Location::Spilled(_) => State::Spilled,
                Location::Inherited => State::Inherited,
            })
    }

    fn in_ram(&self, id: PageId) -> Option<State> {
        Some(match self.recency.place(id) {
            Place::Away => return None,
            Place::Fresh | Place::Watched | Place::Hot => State::Resident,
            Place::Incompressible => State::Incompressible,
            Place::Leaving if self.recency.is_pinned(id) => State::Pinned,
            Place::Leaving => State::Leaving,
            Place::Lent => State::Lent,
        })
    }

    #[track_caller]
    fn expect_leaving(&self, id: PageId) {
        debug_assert_eq!(self.in_ram(id), Some(State::Leaving), "{id:?}");
    }

    /// Away pages have been put in RAM. Lent ones must be from the store.
    pub fn install(&mut self, table: &mut PageTable, pages: Range<u32>, old_copy: OldCopy) {
        for page in pages {
            let id = table.id(page);
            debug_assert!(self.is_away(id), "page {page} is in RAM");
            self.void_copies(id);
            let promoted = table.location(page) != Location::Absent;
            if old_copy == OldCopy::Lent {
                debug_assert_eq!(self.state(table, page), State::Stored);
                self.recency.put(id, Place::Lent);
            } else {
                table.owe(page..page + 1);
                self.recency.admit(id);
                match (old_copy, self.recency.place(id)) {
                    (OldCopy::Kept, Place::Fresh) => table.keep_copy(page),
                    _ => table.drop_copy(page),
                }
            }
            table.counts.promoted_pages += u64::from(promoted);
            table.entered(page);
        }
        table.settle(&mut self.budget);
    }

    /// Makes the lent pages among `pages` ordinary ones. They stay protected.
    pub fn end_loans(&mut self, table: &mut PageTable, pages: Range<u32>) {
        for page in pages {
            if self.recency.place(table.id(page)) == Place::Lent {
                table.drop_copy(page);
                self.recency.put(table.id(page), Place::Fresh);
            }
        }
    }

    /// The guest is about to use a page in RAM, so a copy on its way to the store is void.
    pub fn touch(&mut self, id: PageId) {
        debug_assert!(!self.is_away(id), "{id:?} is not in RAM");
        self.void_copies(id);
        self.recency.touched(id);
    }
}
