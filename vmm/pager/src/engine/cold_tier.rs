//! Moves pages that have stayed compressed to the store's cold tier.

use std::time::{Duration, Instant};

use bellows_compressor::{CLUSTER_PAGES, Cluster, PageIndex};
use bellows_policy::Supply;
use bellows_policy::tuning::{CLUSTER_TIMEOUT, STALE_SHARE};

use super::block::Block;
use super::cluster_encoder::Job;
use super::guest::Guest;
use super::progress::Progress;
use crate::protocol::Format;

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
    OutOfRoom,
}

fn has_cold_tier(guest: &Guest, now: Instant) -> bool {
    guest.format == Format::Auto && guest.is_live() && !guest.sweep.is_refused(now)
}

/// Whether it has a cluster's worth of pages in the fast tier.
fn has_fast_pages(guest: &Guest) -> bool {
    let usage = guest.pages.store().usage();
    usage.compressed_pages - usage.cold_pages >= CLUSTER_PAGES as u64
}

fn needs_repacking(guest: &Guest) -> bool {
    let usage = guest.pages.store().usage();
    usage.stale_bytes * STALE_SHARE > usage.arena_bytes
}

pub(super) fn can_densify(block: &Block) -> bool {
    let now = block.now();
    (block.cluster_encoder.job()).is_none_or(|job| now - job.since < CLUSTER_TIMEOUT)
        && (block.guests.iter()).any(|guest| has_cold_tier(guest, now) && has_fast_pages(guest))
}

/// Whether the cold tier could bring the block closer to `keep_unused`, if the ring let it.
pub(super) fn wants_allowance(block: &Block, supply: &Supply) -> bool {
    !block.cluster_encoder.has_allowance()
        && supply.can_densify
        && block.states.budget.is_short_of_unused(supply)
}

/// Commits the cluster if it is ready, and otherwise starts one if there is a reason to.
pub(super) fn step(block: &mut Block, supply: &Supply) -> Progress {
    if let Some(job) = block.cluster_encoder.job() {
        return commit(block, job);
    }
    let budget = &block.states.budget;
    if !budget.is_short_of_unused(supply) {
        block.cluster_encoder.allow(0);
    }
    let paid = block.cold_credit.covers_a_cluster(block.clock());
    let motive = match () {
        () if block.guests.are_waiting() => return Progress::Idle,
        () if paid && budget.wants_cold_tier(supply) => Motive::Short,
        () if block.cluster_encoder.has_allowance() => Motive::Host,
        () if paid && budget.should_track() => Motive::Stale,
        () => return Progress::Idle,
    };
    start_cluster(block, motive)
}

fn commit(block: &mut Block, job: Job) -> Progress {
    let (now, clock, index) = (block.now(), block.clock(), block.guests.owner(job.owner));
    let fits = block.states.budget.cold_room() >= Cluster::MAX_GROWTH_BYTES;
    let Some(cluster) = block.cluster_encoder.cluster().filter(|_| fits) else {
        return Progress::Idle;
    };
    let Guest { pages, sweep, .. } = &mut block.guests[index];
    let before = pages.store().usage().cold_pages;
    if !pages.commit(cluster, &mut block.states.budget) {
        sweep.note_refusal(now);
    }
    (sweep.age).cooled(pages.store().usage().cold_pages - before, clock);
    block
        .cold_credit
        .spend(clock, now.saturating_duration_since(job.since));
    block.cluster_encoder.end_job_of(job.owner);
    Progress::Made
}

/// Searches on in the next guest whose turn it is, and sends a cluster off once it has enough.
pub(super) fn start_cluster(block: &mut Block, motive: Motive) -> Progress {
    let (now, clock, encoder) = (block.now(), block.clock(), &mut block.cluster_encoder);
    let (None, Some(cluster)) = (encoder.job(), encoder.cluster()) else {
        return Progress::Idle;
    };
    let is_due = |guest: &Guest| match motive {
        _ if !has_cold_tier(guest, now) => false,
        Motive::OutOfRoom => has_fast_pages(guest),
        _ if guest.sweep.is_resting(now) => false,
        Motive::Stale => needs_repacking(guest),
        Motive::Host | Motive::Short => has_fast_pages(guest) || needs_repacking(guest),
    };
    let Some(index) = block.guests.in_turn().find(|&it| is_due(&block.guests[it])) else {
        return Progress::Idle;
    };
    let guest = &mut block.guests[index];
    let (repack, table) = (needs_repacking(guest), &mut guest.pages);
    let age = match motive {
        Motive::OutOfRoom => Duration::ZERO,
        _ => guest.sweep.age.get(),
    };
    let away_for = |page: PageIndex| block.states.recency().away_for(table.id(page.0), clock);
    let is_cold = |page: PageIndex| {
        table.store().is_fast(page) && !table.is_kept(page.0) && away_for(page) >= age
    };
    let mut gathered = false;
    guest.sweep.skip(|page| table.store().skip_to_stretch(page));
    if guest.sweep.search(table.len(), is_cold) || repack {
        let candidates = std::iter::from_fn(|| guest.sweep.next_candidate());
        match table.gather(cluster, candidates, repack, &mut block.states.budget) {
            Ok(()) => gathered = !cluster.is_empty(),
            Err(error) => guest.fail(error),
        }
    }
    if gathered {
        encoder.submit(Job {
            owner: guest.pages.id(0),
            since: Instant::now(),
            for_host: motive == Motive::Host,
        });
    }
    let (pages, described) = (guest.pages.len(), guest.pages.described_pages());
    guest.sweep.end_step(pages, described, gathered, now);
    Progress::Made
}
