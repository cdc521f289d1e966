//! Installs the windows of a long run ahead of the guest.
//!
//! Where the worker has cores of its own, it decodes them. It gets copies. Which pages are installed
//! is decided only when they are back, and a copy is used only if its page has not been evicted
//! again since.

use bellows_policy::Window;
use bellows_policy::tuning::GUESS_ROOM_BYTES;

use super::block::Block;
use super::guest::Guest;
use super::install::{Installer, Wanted};
use super::progress::Progress;
use super::worker::{Batch, Purpose};

/// Installs one more window of each guest's run, while the guest works through the last.
pub(super) fn lead(block: &mut Block) -> Progress {
    let mut progress = Progress::Idle;
    for index in 0..block.guests.len() {
        if block.states.budget.room() < GUESS_ROOM_BYTES {
            break;
        }
        let guest = &mut block.guests[index];
        let Some(window) = guest.prefetcher.read_ahead.next_ahead() else {
            continue;
        };
        progress = Progress::Made;
        let start = window.span.start;
        let inside = takes_guesses(guest) && start < guest.pages.len();
        let window = inside.then(|| window.within(guest.mapping.region(start)));
        if !window.is_some_and(|it| offload(block, index, &it) || install(block, index, &it, None))
        {
            block.guests[index].prefetcher.read_ahead.stop_leading();
        }
    }
    progress
}

/// Installs a window that has come back from the worker, if it is still a good time for guesses.
pub(super) fn install_decoded(block: &mut Block, batch: &Batch, window: &Window) {
    let (index, room) = (block.guests.owner(batch.ids[0]), block.states.budget.room());
    let welcome = takes_guesses(&mut block.guests[index]) && room >= GUESS_ROOM_BYTES;
    if !welcome || !install(block, index, window, Some(batch)) {
        block.guests[index].prefetcher.read_ahead.stop_leading();
    }
}

fn takes_guesses(guest: &mut Guest) -> bool {
    guest.is_live() && !guest.mapping.is_discarding()
}

fn install(block: &mut Block, index: usize, window: &Window, decoded: Option<&Batch>) -> bool {
    let mut installer = Installer::new(block, index, Wanted::All);
    installer.decoded = decoded;
    installer.install_guess(window, None).is_ok()
}

/// Queues a window for the worker. False if this thread must see to it.
fn offload(block: &mut Block, index: usize, window: &Window) -> bool {
    if !block.worker.has_own_cores() {
        return false;
    }
    if block.worker.is_full() {
        block.work.offload_fallbacks += 1;
        return false;
    }
    let mut batch = block.worker.empty_batch(Purpose::Prefetch(window.clone()));
    let (states, table) = (&block.states, &block.guests[index].pages);
    for page in window.pages() {
        batch.add_stored(states, table, page);
    }
    if batch.ids.is_empty() {
        block.worker.recycle(batch);
        return false;
    }
    block.work.offloaded_batches += 1;
    block.worker.submit(batch);
    true
}
