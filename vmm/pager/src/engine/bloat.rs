//! Gives back the zeros that a guest got with a huge page and never used, before anything is compressed.

use std::iter::from_fn;

use arrayvec::ArrayVec;
use bellows_compressor::{PAGE_SIZE, Page};
use bellows_policy::tuning::{BLOAT_FRAMES, BLOAT_SAMPLES};
use bellows_policy::{BATCH_PAGES, FRAME_PAGES, Place};

use super::aging::sorted;
use super::block::Block;
use super::guest::Guest;
use super::pins::{protect, set_pinned_aside};
use super::progress::Progress;
use crate::error::{During, Result};
use crate::pages::states::Picks;
use crate::reach::frame_around;
use crate::sys::ram::Ram;
use crate::units::narrow;

fn is_zeros(page: &Page) -> bool {
    *page == [0; PAGE_SIZE]
}

/// Does one step of that. It is idle when there is no bloat, or a fault cannot wait for the search.
pub(super) fn give_back(block: &mut Block) -> Result<Progress> {
    let has_some = |guest: &Guest| {
        let framing = &guest.framing;
        guest.is_live() && !(framing.bloat.is_empty() && framing.unexamined.is_empty())
    };
    let Some(index) = block.guests.iter().position(has_some) else {
        return Ok(Progress::Idle);
    };
    let Guest { framing, pages, .. } = &mut block.guests[index];
    for _ in 0..BLOAT_FRAMES {
        if framing.bloat.is_empty()
            && let Some(first) = framing.unexamined.pop_last()
            && pages.stretches.frame(first).resident > 0
        {
            let found = search(pages.ram(), first, &mut block.buffer);
            framing.bloat = found.during("read guest RAM")?;
        }
    }
    if framing.bloat.is_empty() {
        let is_urgent = block.guests.are_waiting() && block.is_short_of_room();
        return Ok(if is_urgent {
            Progress::Idle
        } else {
            Progress::Made
        });
    }
    let ids = from_fn(|| framing.bloat.pop()).map(|page| pages.id(page));
    let chosen = sorted(ids.filter(|&id| block.states.pick(id)));
    punch(block, &chosen)
}

/// A frame's pages of zeros, if a sample says that it has many.
fn search(ram: &Ram, first: u32, buffer: &mut [Page]) -> std::io::Result<Vec<u32>> {
    let (mut zeros, frame) = (Vec::new(), frame_around(first));
    for page in frame
        .clone()
        .rev()
        .step_by((FRAME_PAGES / BLOAT_SAMPLES) as usize)
    {
        ram.read(page, &mut buffer[..1])?;
        zeros.extend(is_zeros(&buffer[0]).then_some(page));
    }
    if std::mem::take(&mut zeros).len() >= 2 {
        for first in frame.step_by(BATCH_PAGES) {
            ram.read(first, buffer)?;
            zeros.extend(
                (first..)
                    .zip(&*buffer)
                    .filter(|it| is_zeros(it.1))
                    .map(|it| it.0),
            );
        }
    }
    Ok(zeros)
}

/// Frees those of some leaving pages that are still zeros once nothing can change them.
fn punch(block: &mut Block, chosen: &Picks) -> Result<Progress> {
    let (mut protected, progress) = protect(block, chosen, Place::Watched);
    set_pinned_aside(block, &mut protected)?;
    for run in block.guests.runs(&protected) {
        let (table, mut first) = (&mut block.guests[run.guest].pages, run.pages.start);
        let contents = &mut block.buffer[..run.pages.len()];
        table.ram().read(first, contents).during("read guest RAM")?;
        let zeros: ArrayVec<_, BATCH_PAGES> = contents.iter().map(is_zeros).collect();
        for alike in zeros.chunk_by(bool::eq) {
            let pages = first..first + narrow::<u32>(alike.len());
            first = pages.end;
            match alike[0] {
                true => block.states.drop_zeros(table, pages)?,
                false => pages.for_each(|page| block.states.put_back(table.id(page), Place::Fresh)),
            }
        }
    }
    Ok(progress)
}
