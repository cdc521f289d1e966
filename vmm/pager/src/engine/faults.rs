//! Reads what the kernel says about a VMM, applies its discards and answers its faults.

use std::time::Instant;

use bellows_policy::tuning::HURRY_TIME;
use bellows_policy::{Guess, Holds, PAGE_BYTES, Place, Window};
use fail::fail_point;

use super::block::Block;
use super::guest::{Fault, Found, Guest};
use super::install::{self, Installer, Wanted};
use super::progress::{Progress, Served};
use super::spilling::Spiller;
use super::waits::Cause;
use super::{fetching, frames, inheriting, loading, ticket};
use crate::error::{During, Result};
use crate::pages::states::PageStates;
use crate::pages::table::Location;
use crate::sys::uffd::{Access, Event, Message, Refusal};

/// Reads a guest's events, and says whether there was a discard among them.
///
/// Discards take effect at once and faults are only queued, so a fault never gets bytes that an
/// event in the same read has made stale.
///
/// While a courier is installing pages, they stay unread. Its return is a matter of microseconds.
pub(super) fn read_events(guest: &mut Guest, states: &mut PageStates) -> Result<bool> {
    let mut messages = Default::default();
    let read = ticket::between_installs(guest.arrivals.tickets(), || {
        messages = guest.mapping.read()?;
        Ok::<_, std::io::Error>(messages.iter().any(Message::is_discard))
    });
    match read {
        Some(read) => _ = read.during("read a userfaultfd")?,
        None => std::thread::yield_now(),
    }
    let (since, mut discarded) = (Instant::now(), false);
    for event in messages.iter().filter_map(Message::event) {
        match event {
            Event::Missing(address) | Event::Protected(address) => {
                let pages = guest.mapping.pages_at(address..address + 1).next();
                let protected = matches!(event, Event::Protected(_));
                let fault = pages.map(|pages| Fault::new(pages.start, protected, since));
                guest.faults.waiting.extend(fault);
            }
            Event::Removed(addresses) => {
                fail_point!("discard.read");
                guest.mapping.note_discard(since);
                (guest.mapping.pages_at(addresses))
                    .try_for_each(|pages| states.discard(&mut guest.pages, pages))?;
                discarded = true;
                fail_point!("discard.applied");
            }
        }
    }
    guest.mapping.mark_applied(&messages);
    for view in guest.mapping.views() {
        let waits = view.read().during("read a back end's userfaultfd")?;
        let faults = (waits.iter()).map(|wait| Fault::new(wait.page, wait.protected, since));
        guest.faults.waiting.extend(faults);
    }
    Ok(answer_discard_gate(guest, states)? || discarded)
}

/// Does what another VMM does for itself, a punch and then its event, and says whether there was one.
fn answer_discard_gate(guest: &mut Guest, states: &mut PageStates) -> Result<bool> {
    let (Some(gate), mut waiting) = (&mut guest.mapping.discard_gate, None) else {
        return Ok(false);
    };
    let read = ticket::between_installs(guest.arrivals.tickets(), || {
        waiting = gate.next()?;
        Ok::<_, std::io::Error>(waiting.is_some())
    });
    read.transpose().during("read a VMM's discard gate")?;
    let Some(discard) = waiting else {
        return Ok(false);
    };
    fail_point!("discard.read");
    for pages in guest.mapping.pages_at(discard.addresses()) {
        (guest.pages.ram().punch(pages.clone())).during("free guest pages")?;
        states.discard(&mut guest.pages, pages)?;
    }
    fail_point!("discard.applied");
    (guest.mapping.discard_gate.iter()).for_each(|gate| gate.finish(&discard));
    Ok(true)
}

/// Applies the discards that were read before the guest was on the books.
pub(super) fn finish_discards(guest: &mut Guest, states: &mut PageStates) -> Result<()> {
    let messages = guest.mapping.unapplied();
    for event in messages.iter().filter_map(Message::event) {
        if let Event::Removed(addresses) = event {
            (guest.mapping.pages_at(addresses))
                .try_for_each(|pages| states.discard(&mut guest.pages, pages))?;
        }
    }
    guest.mapping.mark_applied(&messages);
    answer_discard_gate(guest, states).map(drop)
}

/// Answers every fault that can be answered now.
pub(super) fn serve_all(block: &mut Block, spiller: &mut Spiller) -> Progress {
    block.guests.next_turn();
    let mut progress = Progress::Idle;
    for index in block.guests.in_turn() {
        let mut short_of_room = false;
        for _ in 0..block.guests[index].faults.waiting.len() {
            if block.guests[index].is_live()
                && let Some(mut fault) = block.guests[index].faults.waiting.pop_front()
            {
                let served = serve(block, spiller, index, &mut fault, &mut short_of_room);
                let Guest {
                    faults, mapping, ..
                } = &mut block.guests[index];
                let now = Instant::now();
                faults.waits.count(fault.cause, fault.since..now);
                match served {
                    Ok(()) => {
                        mapping.wake_views(&(fault.page..fault.page + 1));
                        faults.latency.record(now - fault.since);
                    }
                    Err(outcome) => {
                        progress = progress.max(outcome);
                        faults.waiting.push_back(fault);
                    }
                }
            }
        }
    }
    progress
}

/// Once one fault is `short_of_room`, later ones that need room wait behind it.
fn serve(
    block: &mut Block,
    spiller: &mut Spiller,
    index: usize,
    fault: &mut Fault,
    short_of_room: &mut bool,
) -> Served {
    fail_point!("fault.read");
    if block.guests[index].is_with_courier(fault.page) {
        return Err(Progress::Idle);
    }
    if block.guests[index].is_held_for_copy() {
        return Err(Progress::Busy);
    }
    if !block.guests[index].pages.has_stretch(fault.page) {
        let may_grow = block.may_add_stretch(index);
        *short_of_room |= may_grow && block.is_short_of_room();
        if *short_of_room || !may_grow {
            fault.cause = Cause::Room;
            return Err(Progress::Idle);
        }
        (block.states).add_stretch(&mut block.guests[index].pages, fault.page);
    }
    let clock = block.clock();
    let (states, guest) = (&mut block.states, &mut block.guests[index]);
    let (page, id) = (fault.page, guest.pages.id(fault.page));
    if fault.cause == Cause::Room {
        (guest.faults.waits).count(Cause::Room, fault.since..Instant::now());
    }
    if !states.is_away(id) {
        serve_resident(guest, states, fault)?;
        if let Some(found) = fault.found {
            learn(block, spiller, index, found);
        }
        return Ok(());
    }
    let location = guest.pages.location(page);
    let found = Found {
        location,
        away_for: states.recency().away_for(id, clock),
        would_have_stayed: states.recency().would_have_stayed(id),
    };
    if location == Location::Absent && frames::fill(block, index, page) {
        fault.cause = Cause::Other;
        return Err(Progress::Idle);
    }
    if location == Location::Inherited && !inheriting::prepare(block, index, page) {
        fault.cause = Cause::Spilled;
        return Err(Progress::Idle);
    }
    let is_clone = block.is_clone(index);
    let (states, guest) = (&mut block.states, &mut block.guests[index]);
    let probing = location != Location::Absent
        && (guest.prefetcher).can_probe(states, &guest.pages, &guest.mapping, fault.since);
    let window = fault.window.get_or_insert_with(|| {
        if location == Location::Inherited && is_clone {
            return inheriting::window_of_clone(states, guest, page);
        }
        let holds = match location {
            Location::Absent if states.budget.should_track() => Holds::Nothing,
            Location::Absent => Holds::NothingWithRoom,
            _ => Holds::Data,
        };
        let listed = states.recency().listed() + states.recency().count(Place::Lent);
        let pages = u64::from(listed) + states.budget.room() / PAGE_BYTES;
        guest.prefetcher.read_ahead.fit_within(pages);
        let window = guest.prefetcher.read_ahead.window(page, holds, probing);
        window.within(guest.mapping.region(page))
    });
    if guest.pages.spill.trouble().is_some() {
        // A neighbour that cannot be read must not hold this page up.
        *window = Window::single(page);
    }
    if *short_of_room || states.budget.room() < window.pages().len() as u64 * PAGE_BYTES {
        (*short_of_room, fault.cause) = (true, Cause::Room);
        return Err(Progress::Idle);
    }
    fault.cause = Cause::of(location);
    if location != Location::Absent && window.pages().len() == 1 {
        block.hurried_until = fault.since + HURRY_TIME;
    }
    let wanted = match window.guess {
        _ if guest.mapping.is_discarding() => Wanted::EmptyAnd(page),
        _ if is_clone && location == Location::Absent => Wanted::EmptyAnd(page),
        Some(Guess::Together) => Wanted::EvictedAround(states.recency().eviction(id)),
        _ => Wanted::All,
    };
    // A fault that a courier has failed is served here, which finds the reason.
    let is_first_try = fault.found.replace(found).is_none();
    if let Location::Spilled(_) = location {
        // The rest is a guess, and may fail.
        let _ = Installer::new(block, index, wanted).install(window, Access::ReadWrite);
        loading::start(block, index, window, wanted);
        return Err(Progress::Idle);
    }
    // The probe is one of the pages in the middle, as the guest is quick to reach the near end, and
    // runs stop before the far end.
    let guessed = || (window.pages()).filter(|&it| it != page && wanted.has(block, index, it));
    let probe = (window.guess.filter(|_| probing))
        .and_then(|guess| Some((guessed().nth(guessed().count() / 2)?, guess)));
    let access = install::access_to(block, index, window);
    if (is_first_try && probe.is_none() && access == Access::ReadWrite)
        && block.guests.have_faults_to_try()
        && fetching::start(block, index, window, wanted, access)
    {
        return Err(Progress::Idle);
    }
    let installed = Installer::new(block, index, wanted).install_around(window, page, access);
    loading::start(block, index, window, wanted);
    let (states, guest) = (&mut block.states, &mut block.guests[index]);
    if let Some((probe, guess)) = probe {
        let placed = !states.is_away(guest.pages.id(probe)) && guest.mapping.unmap(probe);
        (guest.prefetcher).probed(&guest.pages, placed.then_some(probe), guess, fault.since);
    }
    if states.is_away(id) {
        return installed.and(Err(Progress::Made));
    }
    learn(block, spiller, index, found);
    Ok(())
}

/// Counts a fault whose page has come back.
fn learn(block: &mut Block, spiller: &mut Spiller, index: usize, found: Found) {
    let guest = &mut block.guests[index];
    match found.location {
        Location::Absent | Location::Inherited => return,
        Location::Spilled(_) => spiller.note_refault(),
        Location::Filled | Location::Compressed => {
            guest.faults.on_compressed_pages += 1;
            block.states.budget.record_compressed_access();
            guest.cooling.age.faulted(found.away_for);
            if found.away_for < guest.cooling.age.get() {
                block.cold_credit.earn();
            }
        }
    }
    if found.would_have_stayed {
        block.split_credit.earn();
    }
}

/// A fault on a page that we take to be in RAM: a write to a protected page, a fault that
/// read-ahead has answered, or a touch of a hole that the VMM has punched and not yet reported.
fn serve_resident(guest: &mut Guest, states: &mut PageStates, fault: &Fault) -> Served {
    let (table, mapping) = (&mut guest.pages, &guest.mapping);
    let place = states.recency().place(table.id(fault.page));
    if place == Place::Leaving || fault.protected {
        states.touch(table.id(fault.page));
    }
    let mut pages = fault.page..fault.page + 1;
    if fault.protected && place == Place::Lent {
        // The scan writes, so the loans after this page end too.
        guest.prefetcher.ban_lending();
        let is_own = |&page: &u32| states.recency().place(table.id(page)) != Place::Lent;
        let end = mapping.region(fault.page).end;
        pages.end = (fault.page..end).find(is_own).unwrap_or(end);
        states.end_loans(table, pages.clone());
    }
    table.owe(pages.clone());
    fail_point!("fault.resident");
    let answered = match fault.protected {
        true => mapping.unprotect(pages),
        false => match mapping.zero(pages.clone()) {
            Err(Refusal::Present) => mapping.wake(pages),
            filled => filled.map(|_| states.end_loans(table, pages)),
        },
    };
    answered.map_err(|refusal| guest.refused(refusal))
}
