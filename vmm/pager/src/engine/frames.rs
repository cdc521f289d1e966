//! Puts frames on huge pages: at their first touch while there is room, and when they are whole again.
//!
//! A courier does it, one errand for each guest at a time. Splitting is the pin test's work.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bellows_policy::tuning::{
    FILL_AHEAD_SHARE, FILL_RESIDENT_PAGES, GUESS_ROOM_BYTES, HUGE_PAGE_RETRY, JOIN_AFTER, JOIN_REST,
};
use bellows_policy::{BATCH_PAGES, FRAME_PAGES, Place, Rung};

use super::block::Block;
use super::errand::{Errand, Join, JoinKind};
use super::guest::Guest;
use super::guests::Run;
use super::progress::Progress;
use crate::error::{During, Result};
use crate::pages::states::{OldCopy, State};
use crate::protocol::{Format, Tracking};
use crate::reach::{Joined, frame_around};
use crate::sys::huge::FRAME_BYTES;
use crate::units::{bytes, narrow};

/// A huge page that a back end maps too could not be split.
fn takes_huge_pages(guest: &Guest) -> bool {
    guest.framing.is_on && guest.is_live() && guest.mapping.views().is_empty()
}

/// Joining ends write protection, by which a copy of the guest's memory hears of changes.
fn can_send(block: &Block, index: usize) -> bool {
    block.guests[index].mapping.joining.is_empty()
        && block.guests[index].capture.is_none()
        && block.couriers.has_idle()
        && !block.is_audit_due
}

/// Whether pages have no contents outside RAM, and nothing is being done to them.
fn are_at_rest(block: &Block, index: usize, mut pages: Range<u32>) -> bool {
    let guest = &block.guests[index];
    pages.all(|page| {
        let state = block.states.state(&guest.pages, page);
        matches!(state, State::Absent | State::Resident) && !guest.arrivals.has(page)
    })
}

/// Has the frame of a first touch filled, if the block can spare that. Says whether the fault is to wait.
pub(super) fn fill(block: &mut Block, index: usize, page: u32) -> bool {
    let (guest, frame) = (&block.guests[index], frame_around(page));
    // The small pages and the huge one are both there for a moment.
    let fills = takes_huge_pages(guest)
        && block.states.budget.spare() >= 2 * FRAME_BYTES
        && guest.framing.fill_at <= Some(block.now())
        && u32::from(guest.pages.stretches.frame(page).resident) <= FILL_RESIDENT_PAGES
        && guest.mapping.reach().is_aligned(page)
        && are_at_rest(block, index, frame.clone());
    if !fills || !can_send(block, index) {
        return fills && !guest.mapping.joining.is_empty();
    }
    let end = guest.mapping.region(page).end;
    let later = (frame.end..end).step_by(FRAME_PAGES as usize);
    let next_empty = (later.take(guest.framing.ahead.reach() as usize))
        .find(|&first| guest.pages.stretches.frame(first).resident == 0);
    let limit = block.states.budget.objectives().dram_bytes / FILL_AHEAD_SHARE / FRAME_BYTES;
    let framing = &mut block.guests[index].framing;
    let [touched, next_empty] = [page, next_empty.unwrap_or(end)].map(|page| page / FRAME_PAGES);
    let ahead = (framing.ahead).touched(touched, next_empty, narrow(limit.min(u16::MAX.into())));
    framing.to_fill = ahead.start * FRAME_PAGES..(ahead.end * FRAME_PAGES).min(end);
    send(block, index, frame, JoinKind::Touched);
    true
}

/// Fills the frames that a run of first touches has earned, as far as they are empty.
fn fill_ahead(block: &mut Block, index: usize) {
    let wanted = std::mem::take(&mut block.guests[index].framing.to_fill);
    let (guest, mut end) = (&block.guests[index], wanted.start);
    while end + FRAME_PAGES <= wanted.end
        && end + FRAME_PAGES < guest.mapping.region(wanted.start).end
        && bytes(end - wanted.start) + 2 * FRAME_BYTES <= block.states.budget.spare()
        && guest.pages.stretches.frame(end).resident == 0
        && guest.pages.stretches.frame(end + FRAME_PAGES).resident == 0
        && are_at_rest(block, index, end..end + FRAME_PAGES + 1)
    {
        end += FRAME_PAGES;
    }
    if end > wanted.start && block.may_add_stretch(index) {
        for page in (wanted.start..=end).step_by(FRAME_PAGES as usize) {
            (block.states).add_stretch(&mut block.guests[index].pages, page);
        }
        send(block, index, wanted.start..end, JoinKind::Ahead);
    }
}

fn send(block: &mut Block, index: usize, frames: Range<u32>, kind: JoinKind) {
    let (guest, open) = (&mut block.guests[index], kind.open(&frames));
    // A discard goes unseen meanwhile, and must leave no copy behind.
    open.clone().for_each(|page| guest.pages.drop_kept(page));
    let reserved_bytes =
        FRAME_BYTES + bytes(narrow(open.len())) * u64::from(kind != JoinKind::Whole);
    block.states.budget.reserve_for(reserved_bytes);
    guest.mapping.joining = open;
    let join = Join {
        frames,
        kind,
        reach: Arc::clone(guest.mapping.reach()),
        reserved_bytes,
        since: Instant::now(),
        outcome: Ok(Joined::NotNow),
    };
    block.couriers.send(Errand::Join(guest.pages.id(0), join));
}

/// Books what a courier has made of some frames.
pub(super) fn finish(block: &mut Block, index: usize, join: &Join) -> Result<()> {
    let (states, guest, now) = (&mut block.states, &mut block.guests[index], Instant::now());
    let (table, framing) = (&mut guest.pages, &mut guest.framing);
    let (open, joined) = (
        std::mem::take(&mut guest.mapping.joining),
        join.outcome == Ok(Joined::All),
    );
    states.budget.release(join.reserved_bytes);
    let mut pages = join.frames.clone();
    while let Some(first) = pages.find(|&page| joined && states.is_away(table.id(page))) {
        let end = pages.find(|&page| !states.is_away(table.id(page)));
        states.install(table, first..end.unwrap_or(pages.end), OldCopy::Dropped);
    }
    // The guest may have touched or discarded pages while no fault or event said so.
    if table.ram().resident_pages().during("measure guest RAM")? != table.counts().resident {
        states.adopt(table, open, Place::Fresh)?;
    }
    let is_tracking = states.budget.should_track();
    for first in join.frames.clone().step_by(FRAME_PAGES as usize) {
        table.stretches.set_huge(first, joined);
        if join.kind != JoinKind::Whole || !is_tracking {
            framing.unexamined.insert(first);
        }
    }
    match (join.kind, join.outcome) {
        (JoinKind::Whole, Ok(Joined::All)) => {
            let place = if is_tracking {
                Place::Hot
            } else {
                Place::Fresh
            };
            states.regroup(table, join.frames.clone(), place);
            framing.join_at = is_tracking.then(|| now + (now - join.since) * JOIN_REST);
        }
        (JoinKind::Whole, _) => framing.put_off(join.frames.start, JOIN_AFTER.start * 4, now),
        (_, Ok(Joined::All)) => {}
        (_, Ok(Joined::NoMemory)) => framing.fill_at = Some(now + HUGE_PAGE_RETRY),
        // The fault is served with small pages, which know how to wait for a busy VMM.
        _ => framing.fill_at = Some(now + HUGE_PAGE_RETRY / 64),
    }
    if let Err(refusal) = join.outcome {
        guest.refused(refusal);
    }
    Ok(())
}

/// Sends each guest's next errand, if one is due.
pub(super) fn step(block: &mut Block) -> Progress {
    let (now, mut progress) = (block.now(), Progress::Idle);
    for index in 0..block.guests.len() {
        let guest = &mut block.guests[index];
        while let Some(frame) = guest.pages.stretches.next_whole() {
            if takes_huge_pages(guest) && !guest.pages.stretches.frame(frame).is_huge {
                guest.framing.consider(frame, now);
            }
        }
        if !can_send(block, index) {
            continue;
        }
        let guest = &mut block.guests[index];
        if guest.framing.fill_at > Some(now) || !takes_huge_pages(guest) {
            guest.framing.to_fill = 0..0;
        }
        if !guest.framing.to_fill.is_empty() {
            fill_ahead(block, index);
        } else if let Some((first, pause)) = guest.framing.next_due(now) {
            progress = Progress::Made;
            let frame = guest.pages.stretches.frame(first);
            if frame.is_huge
                || !(frame.is_whole() && takes_huge_pages(guest))
                || !guest.mapping.reach().is_aligned(first)
            {
                continue;
            }
            match is_worth_joining(block, index, frame_around(first)) {
                true => send(block, index, frame_around(first), JoinKind::Whole),
                false => block.guests[index].framing.put_off(first, pause, now),
            }
        }
    }
    progress
}

/// When [`step`] has work next, with no event to say so.
pub(super) fn due_at(block: &Block) -> Option<Instant> {
    let free = (0..block.guests.len()).filter(|&index| can_send(block, index));
    free.filter_map(|index| block.guests[index].framing.due_at())
        .min()
}

/// Near the limit, a whole frame must have no page that is watched and has not been touched.
fn is_worth_joining(block: &Block, index: usize, frame: Range<u32>) -> bool {
    let (guest, budget) = (&block.guests[index], &block.states.budget);
    let has_room = budget.room() >= FRAME_BYTES + GUESS_ROOM_BYTES;
    if !has_room || budget.rung() != Rung::Within || budget.overdraft() > 0 {
        return false;
    }
    let is_tracking = budget.should_track();
    frame.step_by(BATCH_PAGES).all(|first| {
        let pages = first..first + narrow::<u32>(BATCH_PAGES);
        let touched = match guest.mapping.tracking() {
            Tracking::ReadsAndWrites if is_tracking => guest.mapping.mapped(pages.clone()),
            _ => 0,
        };
        (pages.enumerate()).all(|(bit, page)| {
            match block.states.recency().place(guest.pages.id(page)) {
                Place::Fresh | Place::Hot => true,
                Place::Watched => !is_tracking || touched >> bit & 1 == 1,
                Place::Incompressible => !is_tracking,
                _ => false,
            }
        })
    })
}

/// Splits all of a guest's huge pages, while its VMM alone maps them.
pub(super) fn split_all(block: &mut Block, index: usize) -> Result<()> {
    let table = &block.guests[index].pages;
    let frames = (table.store().stretches()).flat_map(|pages| pages.step_by(FRAME_PAGES as usize));
    let may_be_huge = table.spill.journal.tells_of_huge_pages();
    let whole = frames.filter(|&first| may_be_huge && table.stretches.frame(first).is_whole());
    for first in whole.collect::<Vec<_>>() {
        let run = Run {
            guest: index,
            pages: first..first + 1,
            slots: 0..1,
        };
        let source = block.source(&run, Format::Auto);
        (block.worker.find_pinned_here(&[source])).during("split a huge page")?;
        block.guests[index].pages.stretches.set_huge(first, false);
    }
    Ok(())
}
