//! What every step of a pass works on. Each of the parts guards its own state.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_policy::tuning::{
    ASSURED_MEMORY_BYTES, COMPACTION_MOVES, FAULT_ROOM_BYTES, HURRIED_MOVES, WORKING_DRAM_BYTES,
};
use bellows_policy::{ColdCredit, PAGE_BYTES, Place, SplitCredit, Supply};

use super::cluster_encoder::ClusterEncoder;
use super::couriers::Couriers;
use super::guest::Guest;
use super::guests::{Guests, Run};
use super::kits::{Kit, Kits};
use super::progress::Progress;
use super::worker::{Source, Worker};
use crate::error::{During, Result};
use crate::pages::origin::Origin;
use crate::pages::states::PageStates;
use crate::protocol::{Format, Work};
use crate::sys::buffer::PageBuffer;
use crate::units::bytes;

/// What a block always has of staging buffers.
pub(super) const STAGING_BYTES: u64 = Kit::BYTES
    + (Worker::BYTES + PageBuffer::BYTES + bellows_compressor::ClusterEncoder::STAGING_BYTES)
        as u64;

pub(super) struct Block {
    pub guests: Guests,
    pub states: PageStates,
    /// The snapshots that its guests were restored from.
    pub origins: Vec<Rc<RefCell<Origin>>>,
    pub worker: Worker,
    pub cluster_encoder: ClusterEncoder,
    pub couriers: Couriers,
    pub kits: Kits,
    /// What a baler takes of the budget.
    pub baling_bytes: u64,
    /// No courier may add pages to RAM, until those have been counted.
    pub is_audit_due: bool,
    pub cold_credit: ColdCredit,
    pub split_credit: SplitCredit,
    pub buffer: PageBuffer,
    pub work: Work,
    pub hurried_until: Instant,
    /// From the pager's start to the end of the latest pass.
    lifetime: Range<Instant>,
}

impl Block {
    pub fn new(worker: Worker) -> Result<Self> {
        Ok(Self {
            guests: Guests::default(),
            states: PageStates::new(STAGING_BYTES)?,
            origins: Vec::new(),
            cluster_encoder: ClusterEncoder::start(Arc::clone(worker.event()))?,
            couriers: Couriers::start(worker.event())?,
            kits: Kits::new()?,
            baling_bytes: 0,
            is_audit_due: false,
            cold_credit: ColdCredit::default(),
            split_credit: SplitCredit::default(),
            worker,
            buffer: PageBuffer::new().during("allocate a staging buffer")?,
            work: Work::default(),
            hurried_until: Instant::now(),
            lifetime: Instant::now()..Instant::now(),
        })
    }

    pub fn end_pass(&mut self) {
        self.lifetime.end = Instant::now();
    }

    /// When the latest pass ended. It saves reading the clock.
    pub fn now(&self) -> Instant {
        self.lifetime.end
    }

    /// The same, as the recency list counts it.
    pub fn clock(&self) -> Duration {
        self.lifetime.end - self.lifetime.start
    }

    /// Whether background work is to go in short steps, which cost more in all. It cannot afford them
    /// once it has fallen behind.
    pub fn is_hurried(&self) -> bool {
        let budget = &self.states.budget;
        self.hurried_until > self.now() && budget.room() > budget.reserve() / 4
    }

    pub fn staging_bytes(&self) -> u64 {
        let origins = self.origins.iter().map(|it| it.borrow().staging_bytes());
        let copies = self
            .guests
            .iter()
            .filter_map(|it| Some(it.capture.as_ref()?.bytes));
        STAGING_BYTES
            + self.kits.further_bytes()
            + self.baling_bytes
            + origins.chain(copies).sum::<u64>()
    }

    /// The guests that were restored from a snapshot.
    pub fn heirs_of(&self, origin: &Rc<RefCell<Origin>>) -> impl Iterator<Item = &Guest> {
        (self.guests.iter())
            .filter(|it| it.pages.origin().is_some_and(|own| Rc::ptr_eq(own, origin)))
    }

    /// Whether a guest has the same snapshot as another.
    pub fn is_clone(&self, index: usize) -> bool {
        let origin = self.guests[index].pages.origin();
        origin.is_some_and(|origin| self.heirs_of(origin).nth(1).is_some())
    }

    /// Lets go of the snapshots that no guest has any more.
    pub fn close_origins(&mut self) {
        while let Some(at) = self
            .origins
            .iter()
            .position(|it| self.heirs_of(it).next().is_none())
        {
            self.origins
                .remove(at)
                .borrow_mut()
                .close(&mut self.states.budget);
        }
    }

    pub fn is_short_of_room(&self) -> bool {
        self.states.budget.room() < FAULT_ROOM_BYTES
    }

    /// Whether a guest may touch one more stretch. The metadata of a very large one could otherwise
    /// leave its block no DRAM for pages.
    pub fn may_add_stretch(&self, index: usize) -> bool {
        let metadata = self.guests.iter().map(|it| it.pages.metadata_bytes());
        bytes(self.guests[index].pages.described_pages()) < ASSURED_MEMORY_BYTES
            || metadata.sum::<u64>() + WORKING_DRAM_BYTES
                < self.states.budget.objectives().dram_bytes
    }

    /// Where the block's memory is. The engine adds what is due and what is under way.
    pub fn sizes(&self) -> Supply {
        let recency = self.states.recency();
        let mut supply = Supply {
            fixed: self.staging_bytes() + bytes(recency.pinned_count()),
            listed: bytes(recency.listed()),
            lent: bytes(recency.count(Place::Lent)),
            in_flight: self.states.pages_in_flight() * PAGE_BYTES,
            ..Supply::default()
        };
        supply.fixed += self
            .origins
            .iter()
            .map(|it| it.borrow().held_bytes())
            .sum::<u64>();
        for guest in self.guests.iter() {
            supply.fixed += guest.pages.metadata_bytes();
            if guest.is_live() {
                let usage = guest.pages.store().usage();
                supply.arena += usage.arena_bytes;
                supply.reclaimable += usage.reclaimable_bytes;
                supply.spilled += usage.spilled_pages * PAGE_BYTES;
            }
        }
        supply
    }

    /// Does a step of compaction, where it returns the most.
    pub fn compact(&mut self) -> Progress {
        let reclaimable = |guest: &Guest| guest.pages.store().usage().reclaimable_bytes;
        let Some(index) = self.guests.live_with_most(reclaimable) else {
            return Progress::Idle;
        };
        let moves = if self.is_hurried() {
            HURRIED_MOVES
        } else {
            COMPACTION_MOVES
        };
        if let Err(error) = (self.guests[index].pages).compact(moves, &mut self.states.budget) {
            self.guests[index].fail(error);
        }
        Progress::Made
    }

    /// Drops the old copies of pages in RAM, and says whether there were any.
    pub fn drop_kept_copies(&mut self) -> bool {
        (self.guests.iter_mut()).fold(false, |any, guest| guest.pages.drop_all_kept() | any)
    }

    /// A run as the worker needs it. `auto` stands in for [`Format::Auto`].
    pub fn source(&self, run: &Run, auto: Format) -> Source {
        let guest = &self.guests[run.guest];
        Source {
            ram: Arc::clone(guest.pages.ram()),
            pages: run.pages.clone(),
            huge_in: (guest.pages.spill.journal.tells_of_huge_pages())
                .then(|| Arc::clone(guest.mapping.reach())),
            codecs: match guest.format {
                Format::Auto => auto.codecs(),
                format => format.codecs(),
            },
        }
    }
}
