//! Makes sure that leaving pages cannot change. Those that a device holds stay in RAM, off the recency
//! list, until it lets go.

use std::iter::from_fn;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use bellows_policy::tuning::{PIN_REVIEW_EVERY, URGENT_PIN_REVIEW_EVERY};
use bellows_policy::{BATCH_PAGES, Place};

use super::aging::sorted;
use super::block::Block;
use super::progress::Progress;
use crate::error::{During, Result};
use crate::pages::states::Picks;
use crate::protocol::Format;

/// Write-protects the chosen pages, and returns those that it could. The others go `back_to`.
pub(super) fn protect(block: &mut Block, chosen: &Picks, back_to: Place) -> (Picks, Progress) {
    let (mut protected, mut progress) = (Picks::new(), Progress::Made);
    for run in block.guests.runs(chosen) {
        let guest = &mut block.guests[run.guest];
        let ids = chosen[run.slots].iter().copied();
        // The pages of a guest that is over stay off every list until it is detached.
        if !guest.is_live() {
            continue;
        }
        match guest.mapping.protect(run.pages.clone()) {
            Ok(()) => {
                (run.pages).for_each(|page| guest.pages.stretches.set_huge(page, false));
                protected.extend(ids);
            }
            Err(refusal) => {
                progress = guest.refused(refusal);
                ids.for_each(|id| block.states.put_back(id, back_to));
            }
        }
    }
    (protected, progress)
}

/// Takes the pinned pages out of those chosen.
pub(super) fn set_pinned_aside(block: &mut Block, chosen: &mut Picks) -> Result<()> {
    let runs = block.guests.runs(chosen);
    let sources = runs.iter().map(|run| block.source(run, Format::Auto));
    let sources: ArrayVec<_, BATCH_PAGES> = sources.collect();
    let pinned = (block.worker.find_pinned_here(&sources)).during("test pages for pins")?;
    for run in runs {
        for (page, _) in (run.pages.zip(run.slots)).filter(|(_, slot)| pinned >> slot & 1 == 1) {
            block.states.pin(&mut block.guests[run.guest].pages, page);
        }
    }
    chosen.retain(|id| !block.states.recency().is_pinned(*id));
    Ok(())
}

/// Paces the tests of pages that are pinned already.
pub(super) struct PinReview {
    fruitless_at: Instant,
}

impl PinReview {
    pub fn new() -> Self {
        let fruitless_at = Instant::now();
        Self { fruitless_at }
    }

    /// Tests a batch of pinned pages again, and puts those that are free back on the recency list.
    pub fn step(&mut self, block: &mut Block) -> Result<Progress> {
        if !self.due_in(block).is_zero() {
            return Ok(Progress::Idle);
        }
        let mut free = sorted(from_fn(|| block.states.unpin_oldest()));
        set_pinned_aside(block, &mut free)?;
        if free.is_empty() {
            self.fruitless_at = Instant::now();
            return Ok(Progress::Idle);
        }
        Ok(Progress::Made)
    }

    pub fn due_in(&self, block: &Block) -> Duration {
        let pause = match block.states.recency().pinned_count() {
            0 => return Duration::MAX,
            _ if block.guests.are_waiting() && block.is_short_of_room() => URGENT_PIN_REVIEW_EVERY,
            _ => PIN_REVIEW_EVERY,
        };
        pause.saturating_sub(self.fruitless_at.elapsed())
    }
}
