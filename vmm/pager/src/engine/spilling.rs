//! The last rung: cold pages go to the spill file, and come back when there is room.

use arrayvec::ArrayVec;
use bellows_compressor::{Location, Usage};
use bellows_policy::tuning::SPILL_STORE_TURN;
use bellows_policy::{BATCH_PAGES, Place, Window};

use super::aging;
use super::block::Block;
use super::eviction::protect;
use super::guest::Guest;
use super::guests::by_guest;
use super::install::{Installer, Wanted};
use super::pins::set_pinned_aside;
use super::progress::Progress;
use crate::error::{During, Result};
use crate::pages::states::Seeking;
use crate::sys::uffd::Access;
use crate::units::narrow;

/// Chooses between incompressible pages, which free the most for each write, and the store.
#[derive(Default)]
pub(super) struct Spiller {
    batches: u32,
    /// Pages have been faulted in from a spill file since the store last had its turn.
    refaulted: bool,
}

impl Spiller {
    pub fn note_refault(&mut self) {
        self.refaulted = true;
    }

    /// Spills one batch.
    pub fn spill(&mut self, block: &mut Block) -> Result<Progress> {
        // A lent page's copy must stay in the store.
        debug_assert_eq!(block.states.recency().count(Place::Lent), 0);
        if !block.guests.iter().any(may_spill) {
            return Ok(Progress::Idle);
        }
        self.batches = self.batches.wrapping_add(1);
        let store_turn =
            self.batches.is_multiple_of(SPILL_STORE_TURN) && std::mem::take(&mut self.refaulted);
        if store_turn && spill_stored(block) == Progress::Made {
            return Ok(Progress::Made);
        }
        Ok(match spill_resident(block)? {
            Progress::Idle => spill_stored(block),
            progress => progress,
        })
    }
}

fn may_spill(guest: &Guest) -> bool {
    guest.is_live() && guest.pages.spill.is_worth_trying()
}

/// The guest with the most of `pages`, among those whose spill file is worth trying.
fn guest_with_most(block: &Block, pages: fn(Usage) -> u64) -> Option<usize> {
    let pages = |guest: &Guest| pages(guest.pages.store().usage());
    (block.guests).live_with_most(|guest| if may_spill(guest) { pages(guest) } else { 0 })
}

fn spill_resident(block: &mut Block) -> Result<Progress> {
    let before = block.states.recency().count(Place::Incompressible);
    let (chosen, _) = aging::choose(block, Seeking::ColdIncompressible, BATCH_PAGES);
    let (mut chosen, progress) = protect(block, &chosen, Place::Incompressible);
    if progress == Progress::Busy && chosen.is_empty() {
        return Ok(Progress::Busy);
    }
    set_pinned_aside(block, &mut chosen)?;
    let (now, states, runs) = (block.clock(), &mut block.states, block.guests.runs(&chosen));
    for run in &runs {
        let out = &mut block.buffer[run.slots.clone()];
        let ram = block.guests[run.guest].pages.ram();
        ram.read(run.pages.start, out).during("read guest RAM")?;
    }
    // Each guest's pages go out in one write, however scattered they were in RAM.
    for (index, runs) in by_guest(&runs) {
        let guest = &mut block.guests[index];
        let pages: ArrayVec<_, BATCH_PAGES> =
            runs.iter().flat_map(|run| run.pages.clone()).collect();
        let mut written_to = runs[0].slots.start;
        if guest.is_live() {
            written_to += states.spill(&mut guest.pages, &pages, &mut block.buffer[written_to..]);
        }
        for run in runs {
            let split = written_to.clamp(run.slots.start, run.slots.end);
            (run.part(split..run.slots.end)).for_each(|page| states.reject(guest.pages.id(page)));
            if split > run.slots.start {
                states.evict(&mut guest.pages, run.part(run.slots.start..split), now)?;
            }
        }
    }
    Ok(match states.recency().count(Place::Incompressible) {
        after if after < before => Progress::Made,
        _ => Progress::Idle,
    })
}

/// Spills compressed pages, in address order. Compaction then returns their DRAM.
fn spill_stored(block: &mut Block) -> Progress {
    let Some(index) = guest_with_most(block, |usage| usage.compressed_pages) else {
        return Progress::Idle;
    };
    let (guest, mut pages) = (&mut block.guests[index], ArrayVec::<_, BATCH_PAGES>::new());
    while !pages.is_full()
        && let Some(page) = guest.pages.search(|at| at == Location::Compressed)
        && pages.last().is_none_or(|&last| page > last)
    {
        if let Err(error) = (guest.pages).read_stored(page, &mut block.buffer[pages.len()]) {
            guest.fail(error);
            return Progress::Made;
        }
        pages.push(page);
    }
    match (block.states).spill(&mut guest.pages, &pages, &mut block.buffer) {
        0 if !pages.is_empty() => Progress::Idle,
        _ => Progress::Made,
    }
}

/// Brings one window of spilled pages back into RAM.
pub(super) fn unspill(block: &mut Block) -> Progress {
    let Some(index) = guest_with_most(block, |usage| usage.spilled_pages) else {
        return Progress::Idle;
    };
    let guest = &mut block.guests[index];
    if guest.mapping.is_discarding() {
        return Progress::Busy;
    }
    let Some(page) = guest.pages.search(|at| matches!(at, Location::Spilled(_))) else {
        return Progress::Made;
    };
    let mut window = Window::single(page);
    window.span.end = page + narrow::<u32>(BATCH_PAGES);
    let window = window.within(guest.mapping.region(page));
    let mut installer = Installer::new(block, index, Wanted::Spilled);
    let installed = installer.install(&window, Access::ReadWrite);
    installed.err().unwrap_or(Progress::Made)
}

/// Forgets the errors that hold nothing up.
pub(super) fn forget_troubles(block: &mut Block) {
    let (now, has_room) = (block.now(), !block.is_short_of_room());
    for guest in block.guests.iter_mut() {
        if has_room && guest.faults.waiting.is_empty() {
            guest.pages.spill.forget_trouble(now);
        }
    }
}
