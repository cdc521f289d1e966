//! The way out: protect, test for pins, encode, store, punch.

use std::iter::from_fn;
use std::time::{Duration, Instant};

use arrayvec::ArrayVec;
use bellows_compressor::PAGE_SIZE;
use bellows_policy::tuning::{
    HURRIED_PAGES, LONGEST_RECHECK_PAUSE, RECHECK_EVERY, RECHECK_SAVING_SHARE,
};
use bellows_policy::{BATCH_PAGES, PAGE_BYTES, Place, Predictor};
use fail::fail_point;

use super::aging::{self, ColdSearch};
use super::block::Block;
use super::pins::{protect, set_pinned_aside};
use super::progress::Progress;
use super::worker::{Batch, Purpose};
use super::{bloat, recoding};
use crate::error::{During, Result};
use crate::pages::states::{Destination, PageStates, Picks, Seeking};
use crate::protocol::{Format, Tracking};

/// Which thread encodes a batch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Encode {
    OnWorker,
    Here,
}

/// What becomes of a page of a batch that is done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Stored,
    /// It is as the snapshot has it that its guest shares with others.
    Inherited,
    Incompressible,
    Pinned,
    /// It has changed or gone, or is in another part of the batch.
    Void,
}

/// Sends pages to the store, and learns which are worth the try.
pub(super) struct Evictor {
    search: ColdSearch,
    predictor: Predictor,
    /// A batch of which a part has been committed.
    storing: Option<Batch>,
    recheck_at: Instant,
    recheck_pause: Duration,
}

impl Evictor {
    pub fn new() -> Self {
        Self {
            search: ColdSearch::default(),
            predictor: Predictor::default(),
            storing: None,
            recheck_at: Instant::now(),
            recheck_pause: RECHECK_EVERY,
        }
    }

    /// Sends a batch of cold pages on its way.
    pub fn compress(&mut self, block: &mut Block) -> Result<Progress> {
        if let progress @ (Progress::Made | Progress::Busy) = bloat::give_back(block)? {
            return Ok(progress);
        }
        let Some(encode) = free_encoder(block).filter(|_| self.storing.is_none()) else {
            return Ok(Progress::Idle);
        };
        let (chosen, _) = self.choose_cold(block, BATCH_PAGES);
        self.evict(block, chosen, Purpose::Evict, encode)
    }

    /// Compresses up to `pages` cold pages for the host. Says how many were dealt with.
    pub fn compress_for_host(
        &mut self,
        block: &mut Block,
        pages: usize,
    ) -> Result<(usize, Progress)> {
        if let progress @ (Progress::Made | Progress::Busy) = bloat::give_back(block)? {
            return Ok((pages, progress));
        }
        let encode = match block.worker.has_own_cores() {
            true if block.worker.is_full() => return Ok((0, Progress::Idle)),
            true => Encode::OnWorker,
            false => Encode::Here,
        };
        let (chosen, found) = self.choose_cold(block, pages);
        let progress = self.evict(block, chosen, Purpose::Visit, encode)?;
        // A search that finds nothing cold counts for something too, so that every visit ends.
        Ok((found.max(1), progress))
    }

    pub fn is_recheck_due(&self, block: &Block) -> bool {
        block.states.recency().count(Place::Incompressible) > 0 && Instant::now() >= self.recheck_at
    }

    /// Tries incompressible pages again, if the guest has touched them.
    pub fn recheck(&mut self, block: &mut Block) -> Result<Progress> {
        self.recheck_at = Instant::now() + RECHECK_EVERY;
        if let Some(encode) = free_encoder(block) {
            block.states.renew_rechecks();
            let (chosen, _) = aging::choose(block, Seeking::Changed, BATCH_PAGES);
            aging::arm(&mut block.guests, &chosen);
            self.evict(block, chosen, Purpose::Recheck, encode)?;
        }
        Ok(Progress::Made)
    }

    /// The cold pages that are expected to compress, and how many cold ones it found in all.
    fn choose_cold(&mut self, block: &mut Block, pages: usize) -> (Picks, usize) {
        let mut chosen = self.search.choose(block, pages);
        let found = chosen.len();
        let format = |id| block.guests[block.guests.owner(id)].format;
        chosen.retain(|&mut id| {
            let tried = self.predictor.should_try(id) || format(id) != Format::Auto;
            if !tried {
                block.states.pass_over(id);
            }
            tried
        });
        block.work.passed_over_pages += (found - chosen.len()) as u64;
        (chosen, found)
    }

    /// Sends sorted, leaving pages on their way.
    pub fn evict(
        &mut self,
        block: &mut Block,
        chosen: Picks,
        purpose: Purpose,
        encode: Encode,
    ) -> Result<Progress> {
        if let Some(batch) = self.storing.take() {
            self.take_in(block, batch, false)?;
        }
        let dense = block.states.budget.wants_density(&block.sizes());
        let auto = if dense { Format::Zstd } else { Format::Auto };
        let back_to = match purpose {
            Purpose::Recheck => Place::Incompressible,
            _ => Place::Watched,
        };
        let (protected, progress) = protect(block, &chosen, back_to);
        if protected.is_empty() {
            return Ok(progress);
        }
        fail_point!("evict.protected");
        let mut batch = block.worker.empty_batch(purpose);
        let runs = block.guests.runs(&protected);
        (batch.sources).extend(runs.iter().map(|run| block.source(run, auto)));
        for run in &runs {
            let table = &mut block.guests[run.guest].pages;
            for (page, slot) in run.pages.clone().zip(run.slots.clone()) {
                batch.kept[slot] = table.take_kept(page, &mut batch.encoded[slot]);
            }
        }
        batch.ids = protected;
        if encode == Encode::OnWorker {
            block.work.offloaded_batches += 1;
            block.states.begin_copying(&batch.ids, Destination::Store);
            block.worker.submit(batch);
        } else {
            block.work.offload_fallbacks +=
                u64::from(matches!(batch.purpose, Purpose::Evict | Purpose::Recheck));
            block.worker.encode_here(&mut batch, &mut block.buffer);
            self.commit(block, &mut batch, 0, BATCH_PAGES)?;
            block.worker.recycle(batch);
        }
        Ok(Progress::Made)
    }

    /// Commits a batch that is done, or in a hurry a part of it.
    pub fn collect(&mut self, block: &mut Block) -> Result<Progress> {
        let Some(batch) = self.storing.take().or_else(|| block.worker.finished()) else {
            return Ok(Progress::Idle);
        };
        self.take_in(block, batch, block.is_hurried())?;
        Ok(Progress::Made)
    }

    /// Waits for every batch, and commits it.
    pub fn collect_all(&mut self, block: &mut Block) -> Result<()> {
        while let Some(batch) = self.storing.take().or_else(|| block.worker.wait()) {
            self.take_in(block, batch, false)?;
        }
        Ok(())
    }

    fn take_in(&mut self, block: &mut Block, mut batch: Batch, is_hurried: bool) -> Result<()> {
        if batch.purpose == Purpose::Recode {
            recoding::commit(block, &batch);
        } else {
            let in_parts = is_hurried && batch.purpose == Purpose::Evict;
            let pages = if in_parts { HURRIED_PAGES } else { BATCH_PAGES };
            let void = block.states.void_copies_to(Destination::Store);
            self.commit(block, &mut batch, void, pages)?;
            if batch.committed < batch.ids.len() {
                self.storing = Some(batch);
                return Ok(());
            }
            block.states.end_copying(Destination::Store);
        }
        block.worker.recycle(batch);
        Ok(())
    }

    /// Stores and punches the next `pages` of a batch, but for those whose bit in `void` is set.
    fn commit(
        &mut self,
        block: &mut Block,
        batch: &mut Batch,
        void: u64,
        pages: usize,
    ) -> Result<()> {
        let pinned = batch.outcome().during("test and read guest RAM")?;
        let part = batch.committed..batch.ids.len().min(batch.committed + pages);
        batch.committed = part.end;
        fail_point!("evict.encoded");
        let settled = (part.clone()).fold(0, |bits, slot| bits | 1 << slot) & !(void | pinned);
        let unchanged = find_unchanged(block, &batch.ids, settled)?;
        let (now, states) = (block.clock(), &mut block.states);
        let used = states.budget.used();
        let fate = |slot: usize| match () {
            () if !part.contains(&slot) || void >> slot & 1 == 1 => Fate::Void,
            () if pinned >> slot & 1 == 1 => Fate::Pinned,
            () if unchanged >> slot & 1 == 1 => Fate::Inherited,
            () if batch.encoded[slot].is_incompressible() => Fate::Incompressible,
            () => Fate::Stored,
        };
        let fates: ArrayVec<_, BATCH_PAGES> = (0..batch.ids.len()).map(fate).collect();
        for run in block.guests.runs(&batch.ids) {
            let (guest, mut slot) = (&mut block.guests[run.guest], run.slots.start);
            for alike in fates[run.slots.clone()].chunk_by(Fate::eq) {
                let pages = run.part(slot..slot + alike.len());
                let (table, copies) = (&mut guest.pages, &batch.encoded[slot..]);
                match alike[0] {
                    Fate::Stored => match states.store(table, pages.clone(), copies) {
                        Ok(()) => states.evict(table, pages, now)?,
                        Err(error) => guest.fail(error),
                    },
                    Fate::Inherited => states.give_back(table, pages, now)?,
                    Fate::Incompressible => {
                        // A copy of the guest's memory relies on the protection.
                        if guest.mapping.tracking() == Tracking::ReadsAndWrites
                            && guest.capture.is_none()
                        {
                            // If this fails, the next write faults and is let through then.
                            let _ = guest.mapping.unprotect(pages.clone());
                        }
                        let reject = match batch.purpose {
                            Purpose::Recheck => PageStates::reject_again,
                            _ => PageStates::reject,
                        };
                        pages.for_each(|page| reject(states, table.id(page)));
                    }
                    Fate::Pinned => pages.for_each(|page| states.pin(table, page)),
                    Fate::Void => {}
                }
                slot += alike.len();
            }
        }
        let tried = part.len() as u64;
        let saved = used.saturating_sub(states.budget.used());
        if batch.purpose != Purpose::Recheck {
            states.budget.record_saving(tried, saved);
            let compressed = |slot: usize| !batch.encoded[slot].is_incompressible();
            if part.end == batch.ids.len() {
                self.predictor.learn(&batch.ids, compressed);
            }
        } else if saved > tried * PAGE_BYTES / RECHECK_SAVING_SHARE {
            (self.recheck_at, self.recheck_pause) = (Instant::now(), RECHECK_EVERY);
        } else {
            self.recheck_at = Instant::now() + self.recheck_pause;
            self.recheck_pause = (2 * self.recheck_pause).min(LONGEST_RECHECK_PAUSE);
        }
        Ok(())
    }
}

/// Which of the `settled` pages of a batch, which cannot change, are as a snapshot has them that several
/// guests share. A guest that has its snapshot to itself is better off without it.
fn find_unchanged(block: &Block, ids: &Picks, settled: u64) -> Result<u64> {
    let (mut unchanged, mut contents) = (0, [[0; PAGE_SIZE]]);
    let runs = Some(ids)
        .filter(|_| !block.origins.is_empty())
        .map(|ids| block.guests.runs(ids));
    for run in runs.into_iter().flatten() {
        let table = &block.guests[run.guest].pages;
        let Some(origin) = table.origin().filter(|_| block.is_clone(run.guest)) else {
            continue;
        };
        for (page, slot) in (run.pages.zip(run.slots)).filter(|(_, slot)| settled >> slot & 1 == 1)
        {
            table
                .ram()
                .read(page, &mut contents)
                .during("read guest RAM")?;
            unchanged |= u64::from(origin.borrow_mut().holds(page, &contents[0])) << slot;
        }
    }
    Ok(unchanged)
}

/// With the worker full, this thread encodes only if the guest is waiting anyway.
fn free_encoder(block: &Block) -> Option<Encode> {
    if block.worker.is_full() {
        (block.guests.are_waiting() && block.is_short_of_room()).then_some(Encode::Here)
    } else {
        Some(Encode::OnWorker)
    }
}

/// Takes back all the pages that scans have left behind. One pass can lend several windows, and
/// loans that piled up would push other pages out.
pub(super) fn recall_due_loans(block: &mut Block) -> Result<Progress> {
    let mut progress = Progress::Idle;
    while progress != Progress::Busy && block.states.recency().has_loans_due() {
        progress = recall_loans(block)?;
    }
    Ok(progress)
}

/// Takes back the oldest batch of lent pages.
pub(super) fn recall_loans(block: &mut Block) -> Result<Progress> {
    let oldest = aging::sorted(from_fn(|| block.states.pick_oldest(Place::Lent)));
    // They are protected already. This shows that the mapping is the same and no discard is pending.
    let (mut protected, progress) = protect(block, &oldest, Place::Lent);
    set_pinned_aside(block, &mut protected)?;
    for run in block.guests.runs(&protected) {
        let (now, table) = (block.clock(), &mut block.guests[run.guest].pages);
        block.states.evict(table, run.pages, now)?;
    }
    Ok(progress)
}
