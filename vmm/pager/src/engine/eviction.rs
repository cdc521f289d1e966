//! The way out: protect, test for pins, encode, store, punch.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_compressor::PageIndex;
use bellows_policy::{BATCH_PAGES, PAGE_BYTES, Place, Supply};
use fail::fail_point;

use super::aging::Seeking;
use super::worker::{Batch, Purpose, Source};
use super::{Engine, Progress, Runs, owner};
use crate::error::During;
use crate::{Format, Result, Tracking};

/// The pause between looks at incompressible pages, while looking finds nothing that compresses.
const RECHECK_EVERY: Duration = Duration::from_millis(50);

/// Which thread encodes a batch.
#[derive(Clone, Copy)]
enum Encode {
    OnWorker,
    Here,
}

/// What becomes of a page of a batch that is done.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Stored,
    Incompressible,
    Pinned,
    /// It has changed or gone, and has been dealt with.
    Cancelled,
}

impl Engine {
    /// Sends a batch of cold pages on its way to the store.
    pub(super) fn compress(&mut self, supply: &Supply) -> Result<Progress> {
        let Some(encoder) = self.free_encoder() else {
            return Ok(Progress::Idle);
        };
        self.choose_cold(BATCH_PAGES);
        self.evict(Purpose::Evict, encoder, supply)
    }

    /// Compresses up to `pages` cold pages for the host. Says how many were dealt with.
    pub(super) fn compress_for_host(
        &mut self,
        pages: usize,
        supply: &Supply,
    ) -> Result<(usize, Progress)> {
        let encoder = match self.offloading {
            true if self.pipeline.is_full() => return Ok((0, Progress::Idle)),
            true => Encode::OnWorker,
            false => Encode::Here,
        };
        // A search that finds nothing cold counts for something too, so that every visit ends.
        let found = self.choose_cold(pages).max(1);
        Ok((found, self.evict(Purpose::Visit, encoder, supply)?))
    }

    /// Compresses the chosen pages of a survey before it returns.
    pub(super) fn evict_sample(&mut self) -> Result<Progress> {
        self.evict(Purpose::Sample, Encode::Here, &self.supply())
    }

    /// Tries incompressible pages again, if the guest has touched them.
    pub(super) fn recheck(&mut self, supply: &Supply) -> Result<Progress> {
        self.recheck_at = Instant::now() + RECHECK_EVERY;
        if let Some(encoder) = self.free_encoder() {
            self.choose(Seeking::Changed, BATCH_PAGES);
            self.evict(Purpose::Recheck, encoder, supply)?;
        }
        Ok(Progress::Made)
    }

    /// With the worker full, this thread encodes only if the guest is waiting anyway.
    fn free_encoder(&self) -> Option<Encode> {
        if self.pipeline.is_full() {
            (self.faults_waiting() && self.is_short_of_room()).then_some(Encode::Here)
        } else {
            Some(Encode::OnWorker)
        }
    }

    /// Chooses cold pages, and says how many it found. Those that are expected not to compress
    /// wait among the incompressible ones, until a recheck has time for them.
    fn choose_cold(&mut self, pages: usize) -> usize {
        self.choose(Seeking::Cold, pages);
        let found = self.picks.chosen.len();
        let format = |id| self.guests[owner(&self.guests, id)].options.format;
        self.picks.chosen.retain(|&id| {
            let tried = self.predictor.should_try(id) || format(id) != Format::Auto;
            if !tried {
                self.recency.pass_over(id);
            }
            tried
        });
        self.work.passed_over_pages += (found - self.picks.chosen.len()) as u64;
        found
    }

    /// Sends the chosen pages on their way.
    fn evict(&mut self, purpose: Purpose, encoder: Encode, supply: &Supply) -> Result<Progress> {
        let back_to = if purpose == Purpose::Recheck {
            Place::Incompressible
        } else {
            Place::Watched
        };
        let progress = self.protect_chosen(back_to);
        if self.picks.chosen.is_empty() {
            return Ok(progress);
        }
        fail_point!("evict.protected");
        let mut batch = self.pipeline.empty_batch();
        batch.purpose = purpose;
        batch.ids.extend_from_slice(&self.picks.chosen);
        let mut runs = Runs::default();
        while let Some(run) = runs.next(&self.guests, &batch.ids) {
            let guest = &self.guests[run.guest];
            let format = match guest.options.format {
                Format::Auto if self.block.wants_density(supply) => Format::Zstd,
                format => format,
            };
            batch.sources.push(Source {
                ram: Arc::clone(&guest.ram),
                pages: run.pages,
                codecs: format.codecs(),
            });
        }
        match encoder {
            Encode::OnWorker => {
                self.work.offloaded_batches += 1;
                self.pipeline.submit(batch);
            }
            Encode::Here => {
                self.work.offload_fallbacks +=
                    u64::from(matches!(batch.purpose, Purpose::Evict | Purpose::Recheck));
                self.pipeline.encode_here(&mut batch, &mut self.buffer);
                self.commit(batch, 0)?;
            }
        }
        Ok(Progress::Made)
    }

    /// Write-protects the chosen pages. Those that cannot be protected are no longer chosen.
    pub(super) fn protect_chosen(&mut self, back_to: Place) -> Progress {
        let (mut kept, mut progress) = (0, Progress::Made);
        let mut runs = Runs::default();
        while let Some(run) = runs.next(&self.guests, &self.picks.chosen) {
            let guest = &mut self.guests[run.guest];
            // The pages of a guest that is over stay off every list until it is detached.
            if !guest.is_live() {
                continue;
            }
            match guest.uffd.protect(guest.host_range(run.pages.clone())) {
                Ok(()) => {
                    self.picks.chosen.copy_within(run.slots(), kept);
                    kept += run.pages.len();
                }
                Err(refusal) => {
                    progress = guest.refused(refusal);
                    run.pages
                        .for_each(|page| self.recency.put_oldest(guest.id(page), back_to));
                }
            }
        }
        self.picks.chosen.truncate(kept);
        progress
    }

    /// Commits the batches that the worker has finished.
    pub(super) fn collect_batches(&mut self) -> Result<()> {
        while let Some((batch, cancelled)) = self.pipeline.finished() {
            self.commit(batch, cancelled)?;
        }
        Ok(())
    }

    /// Waits for every batch in flight, and commits it.
    pub(super) fn drain_batches(&mut self) -> Result<()> {
        while let Some((batch, cancelled)) = self.pipeline.wait() {
            self.commit(batch, cancelled)?;
        }
        Ok(())
    }

    /// Stores and punches a batch's pages, but for those whose bit in `cancelled` is set.
    fn commit(&mut self, mut batch: Batch, cancelled: u64) -> Result<()> {
        if let Purpose::Prefetch(window) = batch.purpose.clone() {
            self.install_decoded(batch, &window);
            return Ok(());
        }
        batch.take_outcome().during("test and read guest RAM")?;
        fail_point!("evict.encoded");
        let used = self.block.used();
        let mut runs = Runs::default();
        while let Some(run) = runs.next(&self.guests, &batch.ids) {
            let fate = |slot: usize| match () {
                () if cancelled >> slot & 1 == 1 => Fate::Cancelled,
                () if batch.pinned >> slot & 1 == 1 => Fate::Pinned,
                () if batch.encoded[slot].is_incompressible() => Fate::Incompressible,
                () => Fate::Stored,
            };
            let mut slot = run.at;
            while slot < run.slots().end {
                let len = (slot..run.slots().end)
                    .take_while(|&other| fate(other) == fate(slot))
                    .count();
                let first = run.pages.start + (slot - run.at) as u32;
                let pages = first..first + len as u32;
                match fate(slot) {
                    Fate::Stored => {
                        let guest = &mut self.guests[run.guest];
                        let mut encoded = pages.clone().zip(&batch.encoded[slot..]);
                        match encoded.try_for_each(|(page, encoded)| {
                            guest.store.put(PageIndex(page), encoded)
                        }) {
                            Ok(()) => self.punch(run.guest, pages)?,
                            Err(error) => guest.fail(error),
                        }
                    }
                    Fate::Incompressible => self.reject(run.guest, pages),
                    Fate::Pinned => {
                        (batch.ids[slot..][..len].iter()).for_each(|&id| self.recency.pin(id))
                    }
                    Fate::Cancelled => {}
                }
                slot += len;
            }
        }
        let saved = used.saturating_sub(self.block.used());
        if batch.purpose != Purpose::Recheck {
            self.block.record_saving(batch.ids.len() as u64, saved);
            let compressed = |slot: usize| !batch.encoded[slot].is_incompressible();
            self.predictor.learn(&batch.ids, compressed);
        } else if saved > batch.ids.len() as u64 * PAGE_BYTES / 8 {
            self.recheck_at = Instant::now();
        }
        self.visit.unbilled += batch.cpu;
        self.pipeline.recycle(batch);
        Ok(())
    }

    /// Frees protected pages whose copies are in the store or the spill file.
    pub(super) fn punch(&mut self, index: usize, pages: Range<u32>) -> Result<()> {
        self.settle(index);
        let (now, guest) = (self.clock(), &mut self.guests[index]);
        fail_point!("evict.stored");
        guest.ram.punch(pages.clone()).during("free guest pages")?;
        fail_point!("evict.punched");
        guest.resident -= pages.len() as u32;
        pages.for_each(|page| self.recency.evicted(guest.id(page), now));
        self.settle(index);
        Ok(())
    }

    /// Leaves pages that fail the 1.15x rule as they are, and takes them off the recency list.
    fn reject(&mut self, index: usize, pages: Range<u32>) {
        let guest = &self.guests[index];
        if guest.tracking == Tracking::ReadsAndWrites {
            // If this fails, the next write faults and is let through then.
            let _ = guest.uffd.unprotect(guest.host_range(pages.clone()));
        }
        pages.for_each(|page| self.recency.put(guest.id(page), Place::Incompressible));
    }
}
