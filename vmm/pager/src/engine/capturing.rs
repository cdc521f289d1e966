//! Copies a guest's memory out while it runs: stored pages as they are, the others as they are in RAM.
//!
//! Every page is *owed* at first. One in RAM is write-protected before it is read, and whatever lets a page
//! change makes it owed again. So once the guest is paused and none is owed, the reader has all of them.
//! Nothing here changes where a page is, so a kill loses only the copy.

use bellows_compressor::snapshot::{Mark, Shipment};
use bellows_policy::tuning::{SHIPMENT_BYTES, SWEEP_PAGES};
use bellows_policy::{BATCH_PAGES, Convergence, Pass, Place};
use fail::fail_point;

use super::block::Block;
use super::capture::{Capture, Stage};
use super::errand::{Errand, Load, Pages};
use super::guest::Guest;
use super::progress::Progress;
use crate::error::{During, Result};
use crate::pages::page_set::PageSet;
use crate::pages::states::{Picks, State};
use crate::pages::table::Location;
use crate::protocol::{Format, Tracking};
use crate::sys::uffd::Refusal;
use crate::units::narrow;

/// The most that a shipment takes. It fits in the part of the grace that is left for the pager's heap.
const STAGING_BYTES: u64 = 1 << 20;

/// Does a step of one guest's copy. The others wait for their turn.
pub(super) fn step(block: &mut Block) -> Progress {
    let stage = |guest: &Guest| Some(guest.capture.as_ref()?.stage);
    let begun =
        (block.guests.iter()).position(|it| stage(it).is_some_and(|it| it != Stage::Waiting));
    let Some(index) = begun.or_else(|| block.guests.iter().position(|it| stage(it).is_some()))
    else {
        return Progress::Idle;
    };
    let mut capture = block.guests[index].capture.take().expect("it was found");
    let progress = match capture.stage {
        Stage::Releasing => release(block, index, &mut capture),
        _ => Some(advance(block, index, &mut capture)),
    };
    match progress {
        Some(_) => block.guests[index].capture = Some(capture),
        None => block.states.budget.release(capture.bytes),
    }
    progress.unwrap_or(Progress::Made)
}

fn advance(block: &mut Block, index: usize, capture: &mut Capture) -> Progress {
    if capture.is_loading {
        return Progress::Idle;
    }
    let heard = capture.hears_of_pause().and_then(|is_paused| {
        if is_paused && capture.stage == Stage::Ready {
            capture.stage = Stage::Finishing;
            fail_point!("capture.finishing");
        }
        capture.send()
    });
    match heard {
        Ok(false) => return Progress::Busy,
        Ok(true) if capture.stage != Stage::Ending => {}
        _ => {
            block.guests[index].pages.stop_owing();
            (capture.stage, capture.cursor) = (Stage::Releasing, 0);
            return Progress::Made;
        }
    }
    let worked = match block.guests[index].obstacle_to_copy() {
        Some(obstacle) => Err(obstacle),
        None => work(block, index, capture).map_err(|error| error.to_string()),
    };
    worked.unwrap_or_else(|reason| {
        capture.fail(reason);
        Progress::Made
    })
}

fn work(block: &mut Block, index: usize, capture: &mut Capture) -> Result<Progress> {
    if capture.stage == Stage::Waiting {
        return Ok(begin(block, index, capture));
    }
    let guest = &block.guests[index];
    let owed = guest.pages.owed_pages();
    match capture.stage {
        Stage::Ready if !Convergence::is_behind(owed) => return Ok(Progress::Busy),
        // What a courier has installed is owed once it is back.
        Stage::Finishing if owed == 0 && guest.is_ahead_of_books() => return Ok(Progress::Idle),
        Stage::Finishing if owed == 0 => {
            capture.shipment.mark(Mark::End);
            capture.stage = Stage::Ending;
            return Ok(Progress::Made);
        }
        _ => {}
    }
    if guest.pages.next_owed(capture.cursor).is_none() {
        end_pass(capture, owed);
        return Ok(Progress::Made);
    }
    let (resident, spilled) = ship_stored(block, index, capture)?;
    let progress = ship_resident(block, index, capture, &resident)?;
    fail_point!("capture.batch");
    (capture.shipment).mark(Mark::Left(block.guests[index].pages.owed_pages()));
    match spilled.first() {
        Some(&first) if !send_for(block, index, capture, spilled.clone()) => {
            capture.cursor = capture.cursor.min(first);
            Ok(Progress::Busy)
        }
        _ => Ok(progress),
    }
}

fn begin(block: &mut Block, index: usize, capture: &mut Capture) -> Progress {
    let (guest, budget) = (&mut block.guests[index], &mut block.states.budget);
    let stretches = guest.pages.stretches_in_use();
    let set_bytes = stretches.len() as u64 * PageSet::STRETCH_BYTES;
    // A frame that is being joined loses its write protection.
    if !guest.mapping.joining.is_empty() || budget.room() < set_bytes {
        return Progress::Busy;
    }
    capture.bytes = STAGING_BYTES + set_bytes;
    budget.reserve_for(capture.bytes);
    guest.pages.start_owing(stretches);
    capture.shipment.mark(Mark::Left(guest.pages.owed_pages()));
    capture.stage = Stage::Copying;
    fail_point!("capture.begun");
    Progress::Made
}

fn end_pass(capture: &mut Capture, owed: u32) {
    capture.cursor = 0;
    if capture.convergence.pass() == Pass::Away {
        capture.shipment.mark(Mark::WorkingSet);
    }
    if capture.convergence.end_pass(owed) && capture.stage == Stage::Copying {
        capture.shipment.mark(Mark::Ready);
        capture.stage = Stage::Ready;
    }
}

/// Goes on with the pass, and ships what needs no reading. Returns the pages that it has come by which
/// are in RAM, and those that are spilled.
fn ship_stored(block: &mut Block, index: usize, capture: &mut Capture) -> Result<(Picks, Pages)> {
    let (states, guest, out) = (
        &block.states,
        &mut block.guests[index],
        &mut capture.shipment,
    );
    let (mut resident, mut spilled, pass) =
        (Picks::new(), Pages::new(), capture.convergence.pass());
    for _ in 0..SWEEP_PAGES {
        let is_full =
            resident.is_full() || spilled.is_full() || out.as_bytes().len() >= SHIPMENT_BYTES;
        let Some(page) = guest.pages.next_owed(capture.cursor).filter(|_| !is_full) else {
            break;
        };
        capture.cursor = page + 1;
        let (id, table) = (guest.pages.id(page), &mut guest.pages);
        match (states.recency().place(id), pass) {
            (Place::Away, _) => match table.location(page) {
                Location::Spilled(_) if guest.arrivals.has(page) => {}
                Location::Spilled(_) => spilled.push(page),
                _ => {
                    table.ship(page, out)?;
                    capture.convergence.note_tried(1);
                }
            },
            (_, Pass::Away) | (Place::Hot, Pass::Cool) => {}
            _ => resident.push(id),
        }
    }
    Ok((resident, spilled))
}

fn ship_resident(
    block: &mut Block,
    index: usize,
    capture: &mut Capture,
    ids: &Picks,
) -> Result<Progress> {
    let runs = block.guests.runs(ids);
    for run in &runs {
        let guest = &mut block.guests[index];
        if let Err(refusal) = guest.mapping.protect(run.pages.clone()) {
            capture.cursor = runs[0].pages.start;
            return Ok(guest.refused(refusal));
        }
        (run.pages.clone()).for_each(|page| guest.pages.stretches.set_huge(page, false));
    }
    // The devices of a guest that is paused have finished their work.
    let mut pinned = 0;
    if capture.may_pin && capture.stage != Stage::Finishing {
        let sources: Vec<_> = runs
            .iter()
            .map(|run| block.source(run, Format::Auto))
            .collect();
        pinned = (block.worker.find_pinned_here(&sources)).during("test pages for pins")?;
    }
    let table = &mut block.guests[index].pages;
    for run in runs {
        let contents = &mut block.buffer[..run.pages.len()];
        (table.ram().read(run.pages.start, contents)).during("read guest RAM")?;
        for ((page, slot), contents) in run.pages.zip(run.slots).zip(contents.chunks(1)) {
            if pinned >> slot & 1 == 0 {
                capture.shipment.add_plain(page, contents);
                table.pay(page);
            }
        }
    }
    capture.convergence.note_tried(narrow(ids.len()));
    Ok(Progress::Made)
}

/// Has a courier read spilled pages, if one can go. Nothing is installed in their place meanwhile.
fn send_for(block: &mut Block, index: usize, capture: &mut Capture, pages: Pages) -> bool {
    let kit = (block.couriers.has_idle()).then(|| block.kits.take(&mut block.states.budget));
    let Some(kit) = kit.flatten() else {
        return false;
    };
    let guest = &mut block.guests[index];
    let slots: Vec<_> = (pages
        .iter()
        .filter_map(|&page| guest.pages.location(page).slot()))
    .collect();
    guest.arrivals.begin(pages.clone(), None);
    let load = Load {
        reserved_pages: 0,
        pages,
        kit,
        transfer: guest.pages.spill.begin_read(slots.into_iter()),
    };
    block.couriers.send(Errand::Copy(guest.pages.id(0), load));
    capture.is_loading = true;
    true
}

fn ship_loaded(guest: &mut Guest, load: &mut Load, out: &mut Shipment) -> Result<()> {
    if let Some(cause) = load.transfer.error.take() {
        return Err(cause).during("read the spill file");
    }
    for (at, (&page, &slot)) in load.pages.iter().zip(&load.transfer.slots).enumerate() {
        if guest.pages.location(page) == Location::Spilled(slot) {
            guest.pages.unseal(page, slot, &mut load.kit.buffer[at])?;
            out.add_plain(page, &load.kit.buffer[at..=at]);
            guest.pages.pay(page);
        }
    }
    Ok(())
}

/// Adds what a courier has read to the shipment at once, since faults may be waiting for those pages.
pub(super) fn finish_loading(block: &mut Block, index: usize, mut load: Load) {
    let guest = &mut block.guests[index];
    let mut capture = guest.capture.take().expect("it outlives its errands");
    guest.pages.spill.end_read(&load.transfer);
    if let Err(error) = ship_loaded(guest, &mut load, &mut capture.shipment) {
        capture.fail(error.to_string());
    }
    capture.convergence.note_tried(narrow(load.pages.len()));
    capture.is_loading = false;
    guest.capture = Some(capture);
    guest.arrivals.end(&load.pages);
    block.kits.put_back(load.kit);
}

/// Takes the write protection off some more pages, so that the guest's next writes need not fault. None
/// once that is done.
fn release(block: &mut Block, index: usize, capture: &mut Capture) -> Option<Progress> {
    let guest = &mut block.guests[index];
    let start = guest.pages.store().skip_to_stretch(capture.cursor);
    // Under write tracking, protection is also how a page is watched.
    let pays = guest.is_live() && guest.mapping.tracking() == Tracking::ReadsAndWrites;
    if !pays || start >= guest.pages.len() {
        return None;
    }
    let end = guest
        .mapping
        .region(start)
        .end
        .min(start + 8 * narrow::<u32>(BATCH_PAGES));
    let may_change = |page: u32| {
        let state = block.states.state(&guest.pages, page);
        matches!(
            state,
            State::Resident | State::Incompressible | State::Pinned
        )
    };
    let pages: Vec<_> = (start..end).filter(|&page| may_change(page)).collect();
    for run in pages.chunk_by(|a, b| a + 1 == *b) {
        match guest.mapping.unprotect(run[0]..run[run.len() - 1] + 1) {
            Ok(()) => {}
            Err(Refusal::Busy) => return Some(Progress::Busy),
            Err(_) => return None,
        }
    }
    capture.cursor = end;
    Some(Progress::Made)
}
