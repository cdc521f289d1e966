//! Brings a restored guest's pages from its snapshot: those it waits for, its working set, then the rest.
//!
//! Couriers read the file, still compressed, into DRAM that all guests from that file share. A page is
//! decoded from there like one in the store.

use bellows_policy::tuning::{CLONE_RUN_SHARE, SNAPSHOT_STRIDE_BYTES};
use bellows_policy::{BATCH_PAGES, FRAME_PAGES, Supply, Window};

use super::block::Block;
use super::errand::Errand;
use super::guest::Guest;
use super::install::{Installer, Wanted};
use super::progress::Progress;
use crate::error::Result;
use crate::pages::origin::Lookup;
use crate::pages::states::PageStates;
use crate::sys::uffd::Access;
use crate::units::narrow;

/// Says whether an inherited page can be installed now. If not, it is sent for as soon as that can be.
pub(super) fn prepare(block: &mut Block, index: usize, page: u32) -> bool {
    let guest = &mut block.guests[index];
    let Some(origin) = guest.pages.origin().cloned() else {
        return true;
    };
    let mut origin = origin.borrow_mut();
    let sent = match origin.look_up(page) {
        Ok(Lookup::Ready(_)) => return true,
        Ok(Lookup::Lacks(_)) if !block.couriers.has_idle() => Ok(None),
        Ok(Lookup::Lacks(place)) => origin.send_for(&place, &mut block.states.budget),
        Err(error) => Err(error.into()),
    };
    match sent {
        Ok(reading) => _ = reading.map(|it| block.couriers.send(Errand::Read(it))),
        Err(error) => guest.fail(format_args!("cannot use its snapshot: {error}")),
    }
    false
}

/// What a clone gets for a fault on an inherited page. A wrong guess would be its own copy of a page that it
/// could share. So it gets more only in proportion to the unbroken run in RAM that leads up to the page.
pub(super) fn window_of_clone(states: &PageStates, guest: &Guest, page: u32) -> Window {
    let region = guest.mapping.region(page);
    let is_in_ram = |&it: &u32| guest.pages.has_stretch(it) && !states.is_away(guest.pages.id(it));
    let before = (region.start..page)
        .rev()
        .take(CLONE_RUN_SHARE * BATCH_PAGES);
    let pages = (before.take_while(is_in_ram).count() / CLONE_RUN_SHARE).max(1);
    let mut window = Window::single(page);
    window.span.end = page + narrow::<u32>(pages);
    window.within(region)
}

/// Gives up some of the snapshots' DRAM if the block has better uses for it. Says whether it did.
pub(super) fn make_way(block: &mut Block, supply: &Supply) -> Result<bool> {
    let mut has_shrunk = false;
    for origin in &block.origins {
        let most_unclaimed = block
            .heirs_of(origin)
            .map(|it| it.pages.inherited_pages())
            .max();
        let (mut origin, budget) = (origin.borrow_mut(), &mut block.states.budget);
        let needed = origin.share_for(most_unclaimed.unwrap_or(0)) * block.origins.len() as u64;
        if let Some(bytes) = budget.snapshot_allowance(supply, needed) {
            origin.stop_reading_ahead();
            has_shrunk |= origin.shrink_towards(bytes / block.origins.len() as u64, budget)?;
        }
    }
    Ok(has_shrunk)
}

/// Does a step of what no guest waits for yet, with DRAM that the block can spare.
pub(super) fn step(block: &mut Block) -> Progress {
    let (mut progress, is_hurried) = (Progress::Idle, block.is_hurried());
    for origin in &block.origins {
        let (mut origin, budget) = (origin.borrow_mut(), &mut block.states.budget);
        if budget.spare() < SNAPSHOT_STRIDE_BYTES {
            origin.stop_reading_ahead();
        }
        if origin.unread_bytes() > 0 && is_hurried && origin.has_working_set() {
            // The rest would take the disk and a core from the faults.
            progress = progress.max(Progress::Busy);
        } else if origin.unread_bytes() > 0 && !origin.is_reading() && block.couriers.has_idle() {
            if let Some(reading) = origin.read_ahead(budget) {
                block.couriers.send(Errand::Read(reading));
            }
            progress = Progress::Made;
        }
    }
    (0..block.guests.len()).fold(progress, |all, index| all.max(warm(block, index)))
}

/// Installs the next part of a guest's working set.
fn warm(block: &mut Block, index: usize) -> Progress {
    let guest = &block.guests[index];
    let (Some(start), Some(origin)) = (guest.warmed_to, guest.pages.origin()) else {
        return Progress::Idle;
    };
    // The cold pages take less room in the file's form than these would in RAM, so they keep theirs.
    let has_room =
        block.states.budget.spare() > origin.borrow().unread_bytes() + SNAPSHOT_STRIDE_BYTES;
    if !origin.borrow().has_working_set() || guest.capture.is_some() {
        return Progress::Idle;
    } else if !(has_room && guest.is_live() && start < guest.pages.len()) {
        block.guests[index].warmed_to = None;
        return Progress::Idle;
    } else if block.is_hurried() || block.guests[index].mapping.is_discarding() {
        return Progress::Busy;
    }
    let guest = &mut block.guests[index];
    let end = guest.pages.len().min(start + FRAME_PAGES);
    let Some(first) = (start..end).find(|&page| guest.pages.is_of_working_set(page)) else {
        guest.warmed_to = Some(end);
        return Progress::Made;
    };
    block.states.add_stretch(&mut guest.pages, first);
    let mut window = Window::single(first);
    window.span.end = guest
        .pages
        .stretch_around(first)
        .end
        .min(first + narrow::<u32>(BATCH_PAGES));
    let window = window.within(guest.mapping.region(first));
    match Installer::new(block, index, Wanted::WorkingSet).install(&window, Access::ReadWrite) {
        Ok(()) => block.guests[index].warmed_to = Some(window.span.end),
        Err(progress) => return progress,
    }
    Progress::Made
}
