//! The last rung: cold pages go to the spill file, one batch at a time. A courier waits for the disk.

use bellows_policy::tuning::SPILL_STORE_TURN;
use bellows_policy::{BATCH_PAGES, Place};

use super::aging;
use super::block::Block;
use super::errand::{Errand, Pages};
use super::guest::Guest;
use super::kits::Kit;
use super::pins::{protect, set_pinned_aside};
use super::progress::Progress;
use crate::error::{During, Result};
use crate::pages::states::Seeking;
use crate::pages::table::Location;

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

    /// Sends one batch on its way. Returns nothing if it has to wait for an errand to come back.
    pub fn spill(&mut self, block: &mut Block) -> Result<Option<Progress>> {
        // A lent page's copy must stay in the store.
        debug_assert_eq!(block.states.recency().count(Place::Lent), 0);
        if !block.guests.iter().any(may_spill) {
            return Ok(Some(Progress::Idle));
        }
        let can_go = !block.states.is_spilling() && block.couriers.has_idle();
        let Some(Some(mut kit)) = can_go.then(|| block.kits.take(&mut block.states.budget)) else {
            return Ok(None);
        };
        self.batches = self.batches.wrapping_add(1);
        let store_turn =
            self.batches.is_multiple_of(SPILL_STORE_TURN) && std::mem::take(&mut self.refaulted);
        let mut batch = match store_turn {
            true => read_stored(block, &mut kit),
            false => Err(Progress::Idle),
        };
        if batch == Err(Progress::Idle) {
            batch = read_resident(block, &mut kit)?;
        }
        if batch == Err(Progress::Idle) {
            batch = read_stored(block, &mut kit);
        }
        match batch {
            Ok((index, pages)) => {
                let table = &mut block.guests[index].pages;
                let writing = block.states.begin_spill(table, &pages, &mut kit.buffer);
                block
                    .couriers
                    .send(Errand::Spill(table.id(0), writing, kit));
                Ok(Some(Progress::Made))
            }
            Err(progress) => {
                block.kits.put_back(kit);
                Ok(Some(progress))
            }
        }
    }
}

fn may_spill(guest: &Guest) -> bool {
    guest.is_live() && guest.pages.spill.is_worth_trying()
}

/// A guest, and those of its pages whose contents are in the kit. Or else what came of the search.
type Batch = Result<(usize, Pages), Progress>;

/// Takes the oldest incompressible pages. One write is of one guest, so the others' keep their turn.
fn read_resident(block: &mut Block, kit: &mut Kit) -> Result<Batch> {
    let before = block.states.recency().count(Place::Incompressible);
    let (mut chosen, _) = aging::choose(block, Seeking::ColdIncompressible, BATCH_PAGES);
    let owners = chosen.iter().map(|&id| block.guests.owner(id));
    let index = { owners }.find(|&index| may_spill(&block.guests[index]));
    chosen.retain(|&mut id| {
        let owner = block.guests.owner(id);
        match &block.guests[owner] {
            _ if Some(owner) == index => return true,
            guest if may_spill(guest) => block.states.put_back(id, Place::Incompressible),
            guest if guest.is_live() => block.states.reject(id),
            // The pages of a guest that is over stay off every list until it is detached.
            _ => {}
        }
        false
    });
    let (mut chosen, progress) = protect(block, &chosen, Place::Incompressible);
    if progress == Progress::Busy && chosen.is_empty() {
        return Ok(Err(Progress::Busy));
    }
    set_pinned_aside(block, &mut chosen)?;
    let runs = block.guests.runs(&chosen);
    for run in &runs {
        let (ram, out) = (block.guests[run.guest].pages.ram(), run.slots.clone());
        (ram.read(run.pages.start, &mut kit.buffer[out])).during("read guest RAM")?;
    }
    Ok(match runs.first() {
        Some(first) => Ok((
            first.guest,
            runs.iter().flat_map(|run| run.pages.clone()).collect(),
        )),
        None if block.states.recency().count(Place::Incompressible) < before => Err(Progress::Made),
        None => Err(Progress::Idle),
    })
}

/// Takes compressed pages, in address order. Compaction later returns their DRAM.
fn read_stored(block: &mut Block, kit: &mut Kit) -> Batch {
    let stored = |guest: &Guest| match may_spill(guest) {
        true => guest.pages.store().usage().compressed_pages,
        false => 0,
    };
    let index = block.guests.live_with_most(stored).ok_or(Progress::Idle)?;
    let (guest, mut pages) = (&mut block.guests[index], Pages::new());
    while !pages.is_full()
        && let Some(page) = guest.pages.search(|at| at == Location::Compressed)
        && pages.last().is_none_or(|&last| page > last)
    {
        if let Err(error) = (guest.pages).read_stored(page, &mut kit.buffer[pages.len()]) {
            guest.fail(error);
            return Err(Progress::Made);
        }
        pages.push(page);
    }
    match pages.is_empty() {
        true => Err(Progress::Made),
        false => Ok((index, pages)),
    }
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
