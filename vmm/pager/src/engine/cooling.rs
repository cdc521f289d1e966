//! Moves pages that have stayed compressed to the store's cold tier.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use bellows_compressor::{CLUSTER_PAGES, Cluster, PageIndex};
use bellows_policy::{ColdAge, PageId, Supply};

use super::cooler::Job;
use super::{Engine, Guest, Progress};
use crate::Format;

/// Table entries searched in one step.
const SEARCH_PAGES: u32 = 4096;
/// Enough to fill a cluster even if half of them turn out to be duplicates.
const CANDIDATES: usize = 2 * CLUSTER_PAGES;
/// The pause after a search of the whole table that found too little: this, and so much a page.
const REST: Duration = Duration::from_millis(500);
const REST_PER_PAGE: Duration = Duration::from_micros(2);
/// Clusters are rewritten while more than one part in this many of the store is stale.
const STALE_SHARE: u64 = 64;
/// A guest is not kept waiting for a cooler that takes longer than this over a cluster.
const PATIENCE: Duration = Duration::from_millis(200);

/// Why pages are made denser.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Motive {
    /// Too much of the clusters holds pages that have left.
    Stale,
    /// The host wants DRAM unused.
    Host,
    /// It spares hotter pages from compression.
    Short,
    /// Nothing else is left to compress, so a page's age does not matter.
    Cornered,
}

/// One guest's search for pages that have gone cold.
pub(super) struct Sweep {
    cursor: u32,
    candidates: VecDeque<PageIndex>,
    /// A cluster has been gathered since the cursor was last at the start.
    fruitful: bool,
    resume_at: Instant,
    /// Until then the cold tier is taken to be full.
    refused_until: Instant,
    pub age: ColdAge,
}

impl Default for Sweep {
    fn default() -> Self {
        Self {
            cursor: 0,
            candidates: VecDeque::with_capacity(CANDIDATES),
            fruitful: false,
            resume_at: Instant::now(),
            refused_until: Instant::now(),
            age: ColdAge::default(),
        }
    }
}

impl Guest {
    fn has_cold_tier(&self, now: Instant) -> bool {
        self.options.format == Format::Auto && self.is_live() && now >= self.sweep.refused_until
    }

    /// Whether it has a cluster's worth of pages in the fast tier.
    fn has_fast_pages(&self) -> bool {
        let usage = self.store.usage();
        usage.compressed_pages - usage.cold_pages >= CLUSTER_PAGES as u64
    }

    fn needs_repacking(&self) -> bool {
        let usage = self.store.usage();
        usage.stale_bytes * STALE_SHARE > usage.arena_bytes
    }
}

impl Engine {
    pub(super) fn can_densify(&self) -> bool {
        let now = self.worked_at;
        self.cooler.job.is_none_or(|job| now - job.since < PATIENCE)
            && self
                .guests
                .iter()
                .any(|guest| guest.has_cold_tier(now) && guest.has_fast_pages())
    }

    /// Whether the cold tier could bring the block closer to `keep_unused`, if the ring let it.
    pub(super) fn wants_allowance(&self, supply: &Supply) -> bool {
        self.cooler.allowance == 0 && supply.can_densify && self.block.is_short_of_unused(supply)
    }

    /// Commits the cluster if it is ready, and otherwise starts one if there is a reason to.
    pub(super) fn cool(&mut self, supply: &Supply) -> Progress {
        if let Some(job) = self.cooler.job {
            return self.commit_cluster(job);
        }
        if !self.block.is_short_of_unused(supply) {
            self.cooler.allowance = 0;
        }
        if self.faults_waiting() {
            Progress::Idle
        } else if self.block.wants_cold_tier(supply) {
            self.start_cluster(Motive::Short)
        } else if self.cooler.allowance > 0 {
            self.start_cluster(Motive::Host)
        } else if self.block.should_track() {
            self.start_cluster(Motive::Stale)
        } else {
            Progress::Idle
        }
    }

    fn commit_cluster(&mut self, job: Job) -> Progress {
        let (room, clock) = (self.block.cold_room(), self.clock());
        let Some(cluster) = self
            .cooler
            .cluster()
            .filter(|_| room >= Cluster::MAX_GROWTH_BYTES)
        else {
            return Progress::Idle;
        };
        let index = self.guests.partition_point(|guest| guest.base < job.owner);
        let guest = &mut self.guests[index];
        let before = guest.store.usage().cold_pages;
        if !guest.store.commit(cluster, room) {
            guest.sweep.refused_until = self.worked_at + REST;
        }
        let cooled = guest.store.usage().cold_pages - before;
        guest.sweep.age.cooled(cooled, clock);
        self.cooler.job = None;
        self.settle(index);
        Progress::Made
    }

    /// Searches on in the next guest whose turn it is.
    pub(super) fn start_cluster(&mut self, motive: Motive) -> Progress {
        if self.cooler.job.is_some() || self.cooler.cluster().is_none() {
            return Progress::Idle;
        }
        let (count, now) = (self.guests.len(), self.worked_at);
        let mut turns = (0..count).map(|offset| self.turn.wrapping_add(offset) % count);
        let due = turns.find(|&index| {
            let guest = &self.guests[index];
            let rested = now >= guest.sweep.resume_at;
            guest.has_cold_tier(now)
                && match motive {
                    Motive::Cornered => guest.has_fast_pages(),
                    Motive::Stale => rested && guest.needs_repacking(),
                    _ => rested && (guest.has_fast_pages() || guest.needs_repacking()),
                }
        });
        due.map_or(Progress::Idle, |index| self.sweep(index, motive))
    }

    /// Looks for candidates, and sends a cluster off once there are enough.
    fn sweep(&mut self, index: usize, motive: Motive) -> Progress {
        let (clock, guest) = (self.clock(), &mut self.guests[index]);
        let (pages, repack) = (guest.pages(), guest.needs_repacking());
        let sweep = &mut guest.sweep;
        let age = match motive {
            Motive::Cornered => Duration::ZERO,
            _ => sweep.age.get(),
        };
        let end = pages.min(sweep.cursor + SEARCH_PAGES);
        while sweep.cursor < end && sweep.candidates.len() < CANDIDATES {
            let (page, id) = (PageIndex(sweep.cursor), PageId(guest.base + sweep.cursor));
            if guest.store.is_fast(page) && self.recency.away_for(id, clock) >= age {
                sweep.candidates.push_back(page);
            }
            sweep.cursor += 1;
        }
        let lapped = sweep.cursor == pages;
        let enough = sweep.candidates.len() >= if lapped { CLUSTER_PAGES } else { CANDIDATES };
        let mut gathered = Ok(());
        if (enough || repack)
            && let Some(cluster) = self.cooler.cluster()
        {
            let candidates = &mut std::iter::from_fn(|| sweep.candidates.pop_front());
            gathered = guest.store.gather(cluster, candidates, repack);
            if gathered.is_ok() && !cluster.is_empty() {
                sweep.fruitful = true;
                self.cooler.submit(Job {
                    owner: guest.base,
                    since: Instant::now(),
                    for_host: motive == Motive::Host,
                });
            }
        }
        if lapped {
            sweep.cursor = 0;
            if !std::mem::take(&mut sweep.fruitful) {
                sweep.candidates.clear();
                sweep.resume_at = self.worked_at + REST + REST_PER_PAGE * pages;
            }
        }
        if let Err(error) = gathered {
            guest.fail(error);
        }
        self.settle(index);
        Progress::Made
    }
}
