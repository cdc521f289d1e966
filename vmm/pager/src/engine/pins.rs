//! Pages that a device holds. They stay in RAM, off the recency list, until it lets go.

use std::time::{Duration, Instant};

use bellows_policy::{BATCH_PAGES, PageId, Place};

use super::{Engine, Progress, owner};
use crate::Result;
use crate::error::During;

/// The pause between two looks at pinned pages, and the same while faults wait for their DRAM.
const REVIEW_EVERY: Duration = Duration::from_millis(100);
const URGENT_REVIEW_EVERY: Duration = Duration::from_millis(5);

impl Engine {
    /// One bit for each chosen page, set if it is pinned.
    fn test_chosen(&self) -> Result<u64> {
        let Ok(test) = &self.pin_test else {
            return Ok(0);
        };
        let guest_of = |id: &PageId| &self.guests[owner(&self.guests, *id)];
        let (mut pinned, mut slot) = (0, 0);
        for ids in (self.picks.chosen).chunk_by(|a, b| guest_of(a).base == guest_of(b).base) {
            let guest = guest_of(&ids[0]);
            let runs = ids.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| {
                let first = run[0].0 - guest.base;
                first..first + run.len() as u32
            });
            pinned |= (test.pinned(&guest.ram, runs)).during("test pages for pins")? << slot;
            slot += ids.len();
        }
        Ok(pinned)
    }

    /// Takes the pinned pages out of those chosen. If one was lent, its loan ends.
    pub(super) fn set_pinned_aside(&mut self) -> Result<()> {
        let pinned = self.test_chosen()?;
        for slot in (0..self.picks.chosen.len()).filter(|slot| pinned >> slot & 1 == 1) {
            let id = self.picks.chosen[slot];
            let index = owner(&self.guests, id);
            let guest = &mut self.guests[index];
            guest.drop_stored(id.0 - guest.base);
            self.recency.pin(id);
            self.settle(index);
        }
        self.picks.chosen.retain(|&id| !self.recency.is_pinned(id));
        Ok(())
    }

    /// Tests a batch of pinned pages again, and puts those that are free back on the recency list.
    pub(super) fn review_pins(&mut self) -> Result<Progress> {
        if !self.until_pin_review().is_zero() {
            return Ok(Progress::Idle);
        }
        self.picks.chosen.clear();
        (self.picks.chosen).extend(self.recency.pinned().take(BATCH_PAGES));
        for &id in &self.picks.chosen {
            self.recency.put(id, Place::Fresh);
        }
        self.picks.chosen.sort_unstable();
        self.set_pinned_aside()?;
        if self.picks.chosen.is_empty() {
            self.pins_reviewed_at = Instant::now();
            return Ok(Progress::Idle);
        }
        Ok(Progress::Made)
    }

    pub(super) fn until_pin_review(&self) -> Duration {
        let pause = match self.recency.pinned_count() {
            0 => return Duration::MAX,
            _ if self.faults_waiting() && self.is_short_of_room() => URGENT_REVIEW_EVERY,
            _ => REVIEW_EVERY,
        };
        pause.saturating_sub(self.pins_reviewed_at.elapsed())
    }
}
