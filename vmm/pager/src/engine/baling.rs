//! Puts clusters that have not moved in minutes into bales, with CPU time and DRAM that are idle.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use bellows_compressor::{Baler, PageIndex};
use bellows_policy::PageId;
use bellows_policy::tuning::{BALE_AGE, BALE_REST, BALE_WORTH_PAGES};

use super::block::Block;
use super::cold_tier::has_cold_tier;
use super::guest::Guest;
use super::progress::Progress;
use super::worker::{Priority, spawn};
use crate::error::Result;

/// What a block sets aside for as long as it has a baler.
const BYTES: u64 = Baler::BYTES + Baler::MAX_GROWTH_BYTES;

enum Stage {
    NoBaler,
    Ready(Box<Baler>),
    /// The thread has it, for the guest with this first page unless that has left.
    Encoding(Option<PageId>, Instant),
}

pub(super) struct Baling {
    to_thread: SyncSender<Box<Baler>>,
    from_thread: Receiver<Box<Baler>>,
    stage: Stage,
    rested_at: Instant,
}

impl Baling {
    pub fn start(block: &Block) -> Result<Self> {
        let encode = |mut baler: Box<Baler>| {
            baler.encode();
            baler
        };
        let event = Arc::clone(block.worker.event());
        let (to_thread, from_thread) = spawn("bales", Priority::Lowest, event, encode)?;
        Ok(Self {
            to_thread,
            from_thread,
            stage: Stage::NoBaler,
            rested_at: block.now(),
        })
    }

    pub fn forget(&mut self, owner: PageId) {
        if let Stage::Encoding(guest, _) = &mut self.stage {
            guest.take_if(|guest| *guest == owner);
        }
    }

    /// When the next bale may be started, if the last was not the last. No event says so.
    pub fn due_in(&self, now: Instant) -> Duration {
        match self.stage {
            Stage::Ready(_) if now < self.rested_at => self.rested_at - now,
            _ => Duration::MAX,
        }
    }

    pub fn step(&mut self, block: &mut Block) -> Progress {
        let now = block.now();
        if let Stage::Encoding(owner, since) = self.stage {
            let Ok(baler) = self.from_thread.try_recv() else {
                return Progress::Idle;
            };
            set_aside(block, Baler::BYTES);
            if let Some(index) = owner.map(|owner| block.guests.owner(owner)) {
                let guest = &mut block.guests[index];
                if !guest.pages.commit_bale(&baler, &mut block.states.budget) {
                    guest.cooling.note_refusal(now);
                }
            }
            self.rested_at = now + now.saturating_duration_since(since) * BALE_REST;
            self.stage = Stage::Ready(baler);
            return Progress::Made;
        }
        let is_due = |guest: &Guest| {
            (has_cold_tier(guest, now) && !guest.cooling.old.is_resting(now))
                && guest.pages.store().usage().cold_pages >= BALE_WORTH_PAGES
        };
        let budget = &block.states.budget;
        let has_room = budget.unused() + block.baling_bytes.cast_signed()
            >= (BYTES + budget.reserve() + budget.grace_lent()).cast_signed();
        let Some(index) = block.guests.iter().position(is_due).filter(|_| has_room) else {
            self.stage = Stage::NoBaler;
            set_aside(block, 0);
            return Progress::Idle;
        };
        if now < self.rested_at || block.guests.are_waiting() {
            return Progress::Idle;
        }
        self.gather(block, index);
        Progress::Made
    }

    /// Searches on, and sends a bale off once it has enough.
    fn gather(&mut self, block: &mut Block, index: usize) {
        let (now, clock) = (block.now(), block.clock());
        let Guest { pages, cooling, .. } = &mut block.guests[index];
        let (age, sweep) = (cooling.due_after(BALE_AGE), &mut cooling.old);
        let is_old = |page: PageIndex| {
            block.states.recency().away_for(pages.id(page.0), clock) >= age
                && pages.store().can_bale(page)
        };
        sweep.skip(|page| pages.store().skip_to_stretch(page));
        let mut gathered = false;
        if sweep.search(pages.len(), is_old)
            && let Some(mut baler) = self.take_baler()
        {
            pages.gather_bale(&mut baler, sweep.candidates());
            gathered = !baler.is_empty();
            self.stage = match gathered {
                true => {
                    self.to_thread.send(baler).expect("its thread outlives it");
                    Stage::Encoding(Some(pages.id(0)), Instant::now())
                }
                false => Stage::Ready(baler),
            };
        }
        sweep.end_step(pages.len(), pages.described_pages(), gathered, now);
        match self.stage {
            Stage::NoBaler => {}
            Stage::Ready(_) => set_aside(block, Baler::BYTES),
            Stage::Encoding(..) => set_aside(block, BYTES),
        }
    }

    fn take_baler(&mut self) -> Option<Box<Baler>> {
        match std::mem::replace(&mut self.stage, Stage::NoBaler) {
            Stage::Ready(baler) => Some(baler),
            _ => Baler::new().ok().map(Box::new),
        }
    }
}

fn set_aside(block: &mut Block, bytes: u64) {
    let before = std::mem::replace(&mut block.baling_bytes, bytes);
    if before != bytes {
        block.states.budget.release(before);
        block.states.budget.reserve_for(bytes);
    }
}
