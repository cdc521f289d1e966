//! Finds cold pages: arms the cold end of the recency list, and later looks at what was touched.

use bellows_policy::{BATCH_PAGES, PageId, Place};
use nix::errno::Errno;

use super::{Engine, Guest, Progress, Run, Runs};
use crate::Tracking;
use crate::sys::tracker::host_has_swap;
use crate::sys::uffd::HostRange;

/// Pages armed in one step: more than a batch, so that arming keeps ahead of eviction.
const ARM_PAGES: usize = 4 * BATCH_PAGES;
/// Batches of candidates looked at in one step.
const ROUNDS: usize = 4;
/// With faults waiting, this many touched candidates in a row end the search for cold ones.
const PATIENCE: u32 = 16384;

/// Scratch space for choosing pages.
pub(super) struct Picks {
    candidates: Vec<PageId>,
    ranges: Vec<HostRange>,
    /// The outcome of the latest choice, sorted. These pages are `Leaving`.
    pub chosen: Vec<PageId>,
    /// Candidates since the last one that was cold.
    fruitless: u32,
}

impl Default for Picks {
    fn default() -> Self {
        Self {
            candidates: Vec::with_capacity(ARM_PAGES),
            ranges: Vec::with_capacity(ARM_PAGES),
            chosen: Vec::with_capacity(BATCH_PAGES),
            fruitless: 0,
        }
    }
}

/// Which candidates a choice is after.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Seeking {
    /// Pages on the recency list that were not touched: to compress.
    Cold,
    /// Incompressible pages that were not touched: to spill.
    ColdIncompressible,
    /// Incompressible pages that were touched, or passed over: to try again.
    Changed,
}

impl Engine {
    /// Tops up the watched segment, once the block is near its limit.
    pub(super) fn age(&mut self) -> Progress {
        if !self.block.should_track() || (self.recency.watch_shortfall() as usize) < BATCH_PAGES {
            return Progress::Idle;
        }
        self.watch_more();
        Progress::Made
    }

    fn watch_more(&mut self) {
        let Picks {
            candidates, ranges, ..
        } = &mut self.picks;
        candidates.clear();
        candidates.extend(std::iter::from_fn(|| self.recency.next_to_watch()).take(ARM_PAGES));
        candidates.sort_unstable();
        arm(&mut self.guests, candidates, ranges);
    }

    /// Fills `picks.chosen` with up to `limit` pages, a batch at most.
    pub(super) fn choose(&mut self, seeking: Seeking, limit: usize) {
        self.picks.chosen.clear();
        let from = if seeking == Seeking::Cold {
            Place::Watched
        } else {
            Place::Incompressible
        };
        if seeking == Seeking::Cold && self.recency.count(from) == 0 {
            self.watch_more();
        }
        // Pages that cannot be unmapped always look touched, and must not stop eviction.
        let patience = if self.faults_waiting() {
            PATIENCE
        } else {
            PATIENCE.max(self.recency.listed())
        };
        let blind = seeking == Seeking::Cold && self.picks.fruitless > patience;
        let Picks {
            candidates,
            chosen,
            fruitless,
            ranges,
        } = &mut self.picks;
        for _ in 0..ROUNDS {
            candidates.clear();
            candidates.extend(
                std::iter::from_fn(|| self.recency.take_oldest(from)).take(limit - chosen.len()),
            );
            candidates.sort_unstable();
            let mut runs = Runs::default();
            while let Some(run) = runs.next(&self.guests, candidates) {
                let touches = if blind {
                    0
                } else {
                    touches(&self.guests[run.guest], &run)
                };
                for (bit, &id) in candidates[run.slots()].iter().enumerate() {
                    let untried = seeking == Seeking::Changed && self.recency.take_untried(id);
                    match (seeking, untried || touches >> bit & 1 == 1) {
                        (Seeking::Changed, false) => self.recency.put(id, from),
                        (Seeking::Cold, true) => self.recency.touched(id),
                        (Seeking::ColdIncompressible, true) => self.recency.put(id, Place::Fresh),
                        (Seeking::Cold, false) if !blind && !self.recency.confirm_cold(id) => {}
                        _ => chosen.push(id),
                    }
                }
            }
            if seeking == Seeking::Cold {
                *fruitless = if chosen.is_empty() {
                    *fruitless + candidates.len() as u32
                } else {
                    0
                };
            }
            if chosen.len() > limit / 2 {
                break;
            }
        }
        chosen.sort_unstable();
        if seeking == Seeking::Changed {
            arm(&mut self.guests, chosen, ranges);
        }
    }
}

/// One bit for each page of a run, set if it was touched since it was armed.
///
/// Under write tracking a touch is a fault, and has moved the page already.
fn touches(guest: &Guest, run: &Run) -> u64 {
    match guest.tracking {
        Tracking::ReadsAndWrites => guest
            .tracker
            .mapped(guest.host_range(run.pages.clone()))
            .unwrap_or(0),
        Tracking::Writes => 0,
    }
}

/// Whether unmapping a guest's pages is allowed, and sends none of them to swap.
pub(super) fn can_unmap(guest: &Guest) -> bool {
    !guest.unmap_denied && (guest.options.swap_shielded || !host_has_swap())
}

/// Makes the next touch of each page show. A page that stays unarmed is misjudged once, no more.
fn arm(guests: &mut [Guest], ids: &[PageId], ranges: &mut Vec<HostRange>) {
    let mut runs = Runs::default();
    let mut next = runs.next(guests, ids);
    while let Some(index) = next.as_ref().map(|run| run.guest) {
        ranges.clear();
        while let Some(run) = next.take_if(|run| run.guest == index) {
            ranges.push(guests[index].host_range(run.pages));
            next = runs.next(guests, ids);
        }
        let guest = &mut guests[index];
        let safe = can_unmap(guest);
        if safe {
            guest.unmap_denied = matches!(
                guest.tracker.unmap(ranges),
                Err(Errno::EPERM | Errno::EACCES | Errno::ENOSYS | Errno::EINVAL)
            );
        }
        guest.tracking = if safe && !guest.unmap_denied {
            Tracking::ReadsAndWrites
        } else {
            Tracking::Writes
        };
        if guest.tracking == Tracking::Writes {
            let _ = ranges
                .iter()
                .try_for_each(|&range| guest.uffd.protect(range));
        }
    }
}
