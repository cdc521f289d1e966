//! What a pager tells its supervisor about a block and its VMs.

use bellows_policy::{FRAME_PAGES, PAGE_BYTES, Pressure, Supply};

use super::block::{Block, STAGING_BYTES};
use super::guest::{Fault, Guest};
use crate::pages::table::Location;
use crate::protocol::{BlockStatus, VERSION, VmUsage, Work};
use crate::sys::process_cpu_time;
use crate::units::bytes;

/// All but what concerns the ring and surveys.
pub(super) fn of(block: &Block, supply: &Supply, out_of_room: bool) -> BlockStatus {
    let (budget, cpu) = (&block.states.budget, process_cpu_time());
    let footprints: Vec<_> = (block.guests.iter().map(|guest| &guest.pages))
        .map(|it| it.counts().charged_bytes + it.store().usage().spilled_pages * PAGE_BYTES)
        .collect();
    let shares = budget.pressure(supply).split(&footprints);
    BlockStatus {
        protocol: VERSION,
        pin_test: Some(block.worker.can_test_pins()),
        used_bytes: budget.used(),
        peak_used_bytes: budget.peak(),
        work: Work { cpu, ..block.work },
        rung: budget.rung(),
        grace_bytes: budget.grace_lent(),
        overdraft_bytes: budget.overdraft(),
        compressed_page_accesses: budget.compressed_page_accesses(),
        compressed_memory_faults: budget.compressed_memory_faults(),
        vms: (shares.into_iter().enumerate())
            .map(|(index, share)| usage(block, index, share, out_of_room))
            .collect(),
        ..BlockStatus::default()
    }
}

fn usage(block: &Block, index: usize, pressure: Pressure, out_of_room: bool) -> VmUsage {
    let guest = &block.guests[index];
    let (store, counts) = (guest.pages.store().usage(), guest.pages.counts());
    let share = |bytes| bytes / block.guests.len() as u64;
    let staging_bytes = share(block.staging_bytes());
    let shared_bytes = (guest.pages.origin()).map_or(0, |it| {
        it.borrow().held_bytes() / block.heirs_of(it).count() as u64
    });
    let used_bytes = counts.charged_bytes + staging_bytes + shared_bytes;
    VmUsage {
        name: guest.name.clone(),
        used_bytes,
        // What is staged for a while now was not there at an earlier peak.
        peak_used_bytes: used_bytes.max(counts.peak_bytes + share(STAGING_BYTES)),
        resident_bytes: bytes(counts.resident),
        huge_bytes: bytes(guest.pages.stretches.huge_frames() * FRAME_PAGES),
        pinned_bytes: pinned_pages(block, guest) * PAGE_BYTES,
        compressed_bytes: store.arena_bytes,
        compressed_original_bytes: (store.compressed_pages + store.filled_pages) * PAGE_BYTES
            - bytes(counts.kept),
        cold_original_bytes: store.cold_pages * PAGE_BYTES,
        zero_bytes: guest.pages.store().zero_pages() * PAGE_BYTES,
        fragmentation_bytes: (store.arena_bytes + store.stale_bytes)
            .saturating_sub(store.payload_bytes),
        metadata_bytes: guest.pages.metadata_bytes(),
        staging_bytes,
        spilled_bytes: store.spilled_pages * PAGE_BYTES,
        snapshot_bytes: bytes(guest.pages.inherited_pages()),
        shared_bytes,
        peak_spilled_bytes: counts.peak_spilled_pages * PAGE_BYTES,
        compressed_page_accesses: guest.faults.on_compressed_pages,
        promoted_pages: counts.promoted_pages,
        fault_latency: guest.faults.latency,
        fault_waits: guest.faults.waits.totals(),
        tracking: guest.mapping.tracking(),
        pressure,
        blocked: blocked(block, index, out_of_room),
        failure: guest.failure(),
    }
}

fn pinned_pages(block: &Block, guest: &Guest) -> u64 {
    let (recency, ids) = (block.states.recency(), guest.pages.ids());
    match block.guests.len() {
        1 => recency.pinned_count().into(),
        _ => recency.pinned().filter(|id| ids.contains(&id.0)).count() as u64,
    }
}

fn blocked(block: &Block, index: usize, out_of_room: bool) -> Option<String> {
    let guest = &block.guests[index];
    let waiting = !guest.faults.waiting.is_empty();
    let is_new = |fault: &Fault| !guest.pages.has_stretch(fault.page);
    if guest.faults.waiting.iter().any(is_new) && !block.may_add_stretch(index) {
        return Some(format!(
            "its block has no DRAM for the metadata of more than the {} GiB that it has touched",
            bytes(guest.pages.described_pages()) >> 30
        ));
    }
    let is_inherited = |fault: &Fault| guest.pages.location(fault.page) == Location::Inherited;
    if let Some(origin) = guest.pages.origin()
        && guest.faults.waiting.iter().any(is_inherited)
        && let Some(reason) = origin.borrow().trouble()
    {
        return Some(reason.to_owned());
    }
    if let Some(reason) = guest.pages.spill.trouble() {
        // A paused guest may withdraw its faults, and must stay paused while the next would be held.
        return (waiting || block.is_short_of_room()).then(|| reason.to_owned());
    }
    (waiting && out_of_room).then(|| match block.states.recency().pinned_count() {
        0 => "its block has no DRAM left, and nothing that can be spilled".to_owned(),
        pages => format!(
            "its block has no DRAM left, because devices have pinned {} MiB of it",
            bytes(pages).div_ceil(1 << 20)
        ),
    })
}
