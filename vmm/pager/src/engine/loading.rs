//! Brings spilled pages back. A courier waits for the disk, and this thread checks and installs them.

use bellows_policy::{BATCH_PAGES, PAGE_BYTES, Window};
use fail::fail_point;

use super::block::Block;
use super::errand::{Errand, Load, Pages, first_run};
use super::guest::Guest;
use super::install::{self, Wanted};
use super::progress::Progress;
use crate::pages::table::Location;
use crate::sys::uffd::Access;
use crate::units::narrow;

/// Sends for the wanted pages of a window that are spilled, if a courier can go. There is room for them.
pub(super) fn start(block: &mut Block, index: usize, window: &Window, wanted: Wanted) -> bool {
    let table = &block.guests[index].pages;
    if table.store().usage().spilled_pages == 0 || !block.couriers.has_idle() {
        return false;
    }
    let slot = |page: &u32| table.location(*page).slot();
    let is_wanted = |page: &u32| slot(page).is_some() && wanted.matches(block, index, *page);
    let pages: Pages = window.pages().filter(is_wanted).collect();
    let slots: Vec<_> = pages.iter().filter_map(slot).collect();
    if pages.is_empty() || !table.spill.is_worth_reading() {
        return false;
    }
    let (budget, bytes) = (&mut block.states.budget, pages.len() as u64 * PAGE_BYTES);
    budget.reserve_for(bytes);
    let Some(kit) = block.kits.take(budget) else {
        budget.release(bytes);
        return false;
    };
    let guest = &mut block.guests[index];
    guest.arrivals.begin(pages.clone(), None);
    let load = Load {
        reserved_pages: narrow(pages.len()),
        pages,
        kit,
        transfer: guest.pages.spill.begin_read(slots.into_iter()),
    };
    block.couriers.send(Errand::Load(guest.pages.id(0), load));
    true
}

/// Whether page `at` of a load was read, and has not been discarded since.
fn is_current(guest: &Guest, load: &Load, at: usize) -> bool {
    at < load.transfer.done
        && guest.pages.location(load.pages[at]) == Location::Spilled(load.transfer.slots[at])
}

/// Checks and decrypts what a courier has read, for [`install_loaded`].
pub(super) fn finish(block: &mut Block, index: usize, mut load: Load) {
    fail_point!("spill.read");
    let guest = &mut block.guests[index];
    guest.pages.spill.end_read(&load.transfer);
    for (at, (&page, &slot)) in load.pages.iter().zip(&load.transfer.slots).enumerate() {
        if is_current(guest, &load, at)
            && let Err(error) = guest.pages.unseal(page, slot, &mut load.kit.buffer[at])
        {
            guest.fail(error);
        }
    }
    guest.loaded.push(load);
}

/// Installs the pages that have been read. Those that the kernel is too busy for are tried again.
pub(super) fn install_loaded(block: &mut Block) -> Progress {
    let mut progress = Progress::Idle;
    for index in 0..block.guests.len() {
        for mut load in std::mem::take(&mut block.guests[index].loaded) {
            let outcome = install(block, index, &mut load);
            progress = progress.max(outcome);
            if outcome == Progress::Busy {
                block.guests[index].loaded.push(load);
            } else {
                load.release(&mut block.states.budget, u32::MAX);
                block.guests[index].arrivals.end(&load.pages);
                block.kits.put_back(load.kit);
            }
        }
    }
    progress
}

fn install(block: &mut Block, index: usize, load: &mut Load) -> Progress {
    let is_discarding = block.guests[index].mapping.is_discarding();
    loop {
        let guest = &block.guests[index];
        let is_awaited = |page| guest.faults.waiting.iter().any(|fault| fault.page == page);
        let is_due = |&at: &usize| {
            is_current(guest, load, at) && (!is_discarding || is_awaited(load.pages[at]))
        };
        let Some(first) = (0..load.pages.len())
            .find(is_due)
            .filter(|_| guest.is_live())
        else {
            return Progress::Made;
        };
        let count = (first..load.pages.len()).take_while(is_due).count();
        let run = first_run(&load.pages[first..first + count]).expect("it has a first page");
        let copied =
            (guest.mapping).copy(run.clone(), &load.kit.buffer[first..], Access::ReadWrite);
        load.release(&mut block.states.budget, copied.unwrap_or(0));
        match install::settle(block, index, run, copied, Access::ReadWrite) {
            Ok(_) => {}
            Err(Progress::Busy) => return Progress::Busy,
            Err(_) => return Progress::Made,
        }
    }
}

/// Lets go of what has been read for a guest that is leaving.
pub(super) fn abandon(block: &mut Block, index: usize) {
    for mut load in std::mem::take(&mut block.guests[index].loaded) {
        load.release(&mut block.states.budget, u32::MAX);
        block.kits.put_back(load.kit);
    }
}

/// Sends for one window of spilled pages, of the guest that has the most.
pub(super) fn unspill(block: &mut Block) -> Progress {
    let spilled = |guest: &Guest| match guest.pages.spill.is_worth_trying() {
        true => guest.pages.store().usage().spilled_pages,
        false => 0,
    };
    let Some(index) = block.guests.live_with_most(spilled) else {
        return Progress::Idle;
    };
    let guest = &mut block.guests[index];
    if !guest.arrivals.is_empty() {
        return Progress::Idle;
    }
    if guest.mapping.is_discarding() {
        return Progress::Busy;
    }
    let Some(page) = guest.pages.search(|at| matches!(at, Location::Spilled(_))) else {
        return Progress::Made;
    };
    let mut window = Window::single(page);
    window.span.end = page + narrow::<u32>(BATCH_PAGES);
    let window = window.within(guest.mapping.region(page));
    match start(block, index, &window, Wanted::All) {
        true => Progress::Made,
        false => Progress::Idle,
    }
}
