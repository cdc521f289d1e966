//! Moves pages that have stayed compressed to the store's cold tier.

use std::time::{Duration, Instant};

use bellows_compressor::{CLUSTER_PAGES, Cluster, PageIndex};
use bellows_policy::Supply;
use bellows_policy::tuning::{CLUSTER_AGE, CLUSTER_TIMEOUT, STALE_SHARE};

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
    /// They have been away for long, and the CPU time can be spared.
    Ripe,
}

pub(super) fn has_cold_tier(guest: &Guest, now: Instant) -> bool {
    guest.format == Format::Auto && guest.is_live() && !guest.cooling.is_refused(now)
}

/// Whether it has a cluster's worth of pages in the fast tier.
fn has_fast_pages(guest: &Guest) -> bool {
    let usage = guest.pages.store().usage();
    usage.compressed_pages - usage.cold_pages >= CLUSTER_PAGES as u64
}

/// The same, with those in small clusters.
fn has_loose_pages(guest: &Guest) -> bool {
    guest.pages.store().loose_pages() >= CLUSTER_PAGES as u64
}

fn needs_repacking(guest: &Guest) -> bool {
    let usage = guest.pages.store().usage();
    usage.stale_bytes * STALE_SHARE > usage.arena_bytes
}

pub(super) fn can_densify(block: &Block) -> bool {
    let now = block.now();
    (block.cluster_encoder.job()).is_none_or(|job| now - job.since < CLUSTER_TIMEOUT)
        && (block.guests.iter()).any(|guest| has_cold_tier(guest, now) && has_loose_pages(guest))
}

/// Whether the cold tier could bring the block closer to `keep_unused`, if the ring let it.
pub(super) fn wants_allowance(block: &Block, supply: &Supply) -> bool {
    !block.cluster_encoder.has_allowance()
        && (supply.can_densify && block.guests.iter().any(has_fast_pages))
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
        () => Motive::Ripe,
    };
    match start_cluster(block, motive) {
        Progress::Idle if motive != Motive::Ripe => start_cluster(block, Motive::Ripe),
        progress => progress,
    }
}

/// When the next cluster of ripe pages may be started, if there may be any. No event says so.
pub(super) fn due_in(block: &Block) -> Duration {
    let rest = block.cold_credit.rest_left(block.clock());
    let is_due = |guest| is_due(guest, Motive::Ripe, block.now());
    match !rest.is_zero() && block.guests.iter().any(is_due) {
        true => rest,
        false => Duration::MAX,
    }
}

fn is_due(guest: &Guest, motive: Motive, now: Instant) -> bool {
    match motive {
        _ if !has_cold_tier(guest, now) => false,
        Motive::OutOfRoom => has_loose_pages(guest),
        Motive::Ripe => !guest.cooling.ripe.is_resting(now) && has_loose_pages(guest),
        _ if guest.cooling.cold.is_resting(now) => false,
        Motive::Stale => needs_repacking(guest),
        Motive::Host => has_fast_pages(guest) || needs_repacking(guest),
        Motive::Short => has_loose_pages(guest) || needs_repacking(guest),
    }
}

fn commit(block: &mut Block, job: Job) -> Progress {
    let (now, clock, index) = (block.now(), block.clock(), block.guests.owner(job.owner));
    let fits = block.states.budget.cold_room() >= Cluster::MAX_GROWTH_BYTES;
    let Some(cluster) = block.cluster_encoder.cluster().filter(|_| fits) else {
        return Progress::Idle;
    };
    let Guest { pages, cooling, .. } = &mut block.guests[index];
    let before = pages.store().usage().cold_pages;
    if !pages.commit(cluster, &mut block.states.budget) {
        cooling.note_refusal(now);
    }
    (cooling.age).cooled(pages.store().usage().cold_pages - before, clock);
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
    let is_resting = motive == Motive::Ripe && !block.cold_credit.rest_left(clock).is_zero();
    let is_due = |&index: &usize| !is_resting && is_due(&block.guests[index], motive, now);
    let Some(index) = block.guests.in_turn().find(is_due) else {
        return Progress::Idle;
    };
    let guest = &mut block.guests[index];
    let repack = needs_repacking(guest);
    // A page that may well come back is quicker to decode from a small cluster. A guest that is short
    // of DRAM gains more by the room that a full one leaves.
    let small = !repack
        && match motive {
            Motive::Host => true,
            Motive::Short => !block.cold_credit.is_earned() && has_fast_pages(guest),
            _ => false,
        };
    let Guest {
        pages: table,
        cooling,
        ..
    } = guest;
    let (age, sweep) = match motive {
        Motive::OutOfRoom => (Duration::ZERO, &mut cooling.cold),
        Motive::Ripe => (cooling.due_after(CLUSTER_AGE), &mut cooling.ripe),
        _ => (cooling.age.get(), &mut cooling.cold),
    };
    let away_for = |page: PageIndex| block.states.recency().away_for(table.id(page.0), clock);
    let is_cold = |page: PageIndex| {
        (away_for(page) >= age && !table.is_kept(page.0))
            && (table.store().is_fast(page) || !small && table.store().is_loose(page))
    };
    sweep.skip(|page| table.store().skip_to_stretch(page));
    let mut gathered = Ok(false);
    if sweep.search(table.len(), is_cold) || repack {
        cluster.set_small(small);
        gathered = (table.gather(
            cluster,
            sweep.candidates(),
            repack,
            &mut block.states.budget,
        ))
        .map(|()| !cluster.is_empty());
    }
    let is_gathered = matches!(gathered, Ok(true));
    sweep.end_step(table.len(), table.described_pages(), is_gathered, now);
    match gathered {
        Ok(true) => encoder.submit(Job {
            owner: table.id(0),
            since: Instant::now(),
            for_host: motive == Motive::Host,
        }),
        Ok(false) => {}
        Err(error) => guest.fail(error),
    }
    Progress::Made
}
