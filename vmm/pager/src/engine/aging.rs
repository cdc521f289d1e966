//! Finds cold pages: arms the cold end of the recency list, and later looks at what was touched.

use std::iter::from_fn;

use arrayvec::ArrayVec;
use bellows_policy::tuning::{
    ARM_FRAMES, ARM_PAGES, CANDIDATE_ROUNDS, HURRIED_PAGES, TOUCHED_CANDIDATES,
};
use bellows_policy::{BATCH_PAGES, PageId, Place};

use super::block::Block;
use super::guest::Guest;
use super::guests::{Guests, by_guest};
use super::progress::Progress;
use crate::pages::states::{Picks, Seeking};
use crate::protocol::Tracking;
use crate::reach::frame_around;

/// Tops up the watched segment, once the block is near its limit.
pub(super) fn age(block: &mut Block) -> Progress {
    let shortfall = block.states.recency().watch_shortfall() as usize;
    if !block.states.budget.should_track() || shortfall < BATCH_PAGES {
        return Progress::Idle;
    }
    watch_more(block);
    Progress::Made
}

fn watch_more(block: &mut Block) {
    let (mut ids, mut frames) = (ArrayVec::<_, ARM_PAGES>::new(), 0);
    let pages = if block.is_hurried() {
        HURRIED_PAGES
    } else {
        ARM_PAGES
    };
    while ids.len() < pages
        && frames < ARM_FRAMES
        && let Some(id) = block.states.watch_next()
    {
        let index = block.guests.owner(id);
        let Guest { pages, mapping, .. } = &mut block.guests[index];
        let page = id.0 - pages.id(0).0;
        if pages.stretches.frame(page).is_huge {
            frames += 1;
            if mapping.can_unmap() && !block.split_credit.spend() {
                block.states.watch_frame(pages, frame_around(page));
                mapping.arm(std::iter::once(frame_around(page)));
                continue;
            }
            // Arming a part of it splits it, or at least its mapping.
            pages.stretches.set_huge(page, false);
        }
        ids.push(id);
    }
    ids.sort_unstable();
    arm(&mut block.guests, &ids);
}

/// The first `N` of `ids`, in order.
pub(super) fn sorted<const N: usize>(ids: impl Iterator<Item = PageId>) -> ArrayVec<PageId, N> {
    let mut ids: ArrayVec<_, N> = ids.take(N).collect();
    ids.sort_unstable();
    ids
}

pub(super) fn arm<const N: usize>(guests: &mut Guests, ids: &ArrayVec<PageId, N>) {
    for (index, runs) in by_guest(&guests.runs(ids)) {
        (guests[index].mapping).arm(runs.iter().map(|run| run.pages.clone()));
    }
}

/// Pages that cannot be unmapped always look touched. This keeps them from stopping eviction.
#[derive(Default)]
pub(super) struct ColdSearch {
    /// Candidates since the last one that was cold.
    fruitless: usize,
}

impl ColdSearch {
    /// Like [`choose`], from the recency list.
    pub fn choose(&mut self, block: &mut Block, limit: usize) -> Picks {
        if block.states.recency().count(Place::Watched) == 0 {
            watch_more(block);
        }
        let patience = match block.guests.are_waiting() {
            true => TOUCHED_CANDIDATES,
            false => TOUCHED_CANDIDATES.max(block.states.recency().listed()),
        };
        let seeking = match self.fruitless > patience as usize {
            true => Seeking::Oldest,
            false => Seeking::Cold,
        };
        let (chosen, seen) = choose(block, seeking, limit);
        self.fruitless += seen;
        if !chosen.is_empty() {
            self.fruitless = 0;
        }
        chosen
    }
}

/// Up to `limit` pages, a batch at most, which are sorted and leaving. Also says how many candidates
/// it looked at.
pub(super) fn choose(block: &mut Block, seeking: Seeking, limit: usize) -> (Picks, usize) {
    let (states, mut chosen, mut seen) = (&mut block.states, Picks::new(), 0);
    for _ in 0..CANDIDATE_ROUNDS {
        let candidates: Picks =
            sorted(from_fn(|| states.pick_candidate(seeking)).take(limit - chosen.len()));
        seen += candidates.len();
        for run in block.guests.runs(&candidates) {
            let Guest { mapping, pages, .. } = &mut block.guests[run.guest];
            // Under write tracking a touch is a fault, and has moved the page already.
            let unseen = seeking == Seeking::Oldest || mapping.tracking() == Tracking::Writes;
            let touches = if unseen {
                0
            } else {
                mapping.mapped(run.pages.clone())
            };
            for (bit, page) in run.pages.enumerate() {
                if states.judge(pages.id(page), seeking, touches >> bit & 1 == 1) {
                    chosen.push(pages.id(page));
                } else {
                    // It stays, so its DRAM is better spent on other pages.
                    pages.drop_kept(page);
                }
            }
        }
        if chosen.len() > limit / 2 {
            break;
        }
    }
    chosen.sort_unstable();
    (chosen, seen)
}
