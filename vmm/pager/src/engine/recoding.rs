//! Turns a store's lz4 pages into zstd ones, once the block has gone over to zstd.
//!
//! That saves more for its CPU time than a cluster does, and leaves each page quick to decode. The
//! worker gets copies, and a result is stored only if its page has stayed away since.

use bellows_compressor::{Codec, PageIndex};
use bellows_policy::Supply;
use bellows_policy::tuning::{FAULT_ROOM_BYTES, SWEEP_PAGES};

use super::block::Block;
use super::guest::Guest;
use super::progress::Progress;
use super::worker::{Batch, Purpose};
use crate::protocol::Format;

/// Searches on while the block is near its limit, and sends what it finds to an idle worker.
pub(super) fn step(block: &mut Block, supply: &Supply) -> Progress {
    let budget = &block.states.budget;
    if !budget.wants_density(supply) {
        // New pages are stored as lz4, anywhere in the tables.
        block.guests.iter_mut().for_each(|it| it.recoded_to = 0);
        return Progress::Idle;
    }
    let is_due = |guest: &&mut Guest| {
        guest.format == Format::Auto && guest.is_live() && guest.recoded_to < guest.pages.len()
    };
    let pays =
        budget.wants_cold_tier(supply) && block.worker.is_idle() && !block.guests.are_waiting();
    let Some(guest) = block.guests.iter_mut().find(is_due).filter(|_| pays) else {
        return Progress::Idle;
    };
    let (states, table) = (&block.states, &guest.pages);
    let mut batch = block.worker.empty_batch(Purpose::Recode);
    guest.recoded_to = table.store().skip_to_stretch(guest.recoded_to);
    let end = table
        .len()
        .min(guest.recoded_to.saturating_add(SWEEP_PAGES));
    while guest.recoded_to < end && !batch.ids.is_full() {
        if table.store().codec(PageIndex(guest.recoded_to)) == Some(Codec::Lz4) {
            batch.add_stored(states, table, guest.recoded_to);
        }
        guest.recoded_to += 1;
    }
    match batch.ids.is_empty() {
        true => block.worker.recycle(batch),
        false => block.worker.submit(batch),
    }
    Progress::Made
}

/// Stores what the worker has made of a batch, if there is room until compaction frees the old.
pub(super) fn commit(block: &mut Block, batch: &Batch) {
    if block.states.budget.room() < FAULT_ROOM_BYTES {
        return;
    }
    let index = block.guests.owner(batch.ids[0]);
    let guest = &mut block.guests[index];
    for ((&id, copy), eviction) in batch.ids.iter().zip(&batch.encoded).zip(batch.evictions) {
        if let Some(eviction) = eviction
            && let Err(error) = block.states.recode(&mut guest.pages, id, eviction, copy)
        {
            guest.fail(error);
        }
    }
}
