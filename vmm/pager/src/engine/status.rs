//! What the engine tells its supervisor.

use bellows_policy::{PAGE_BYTES, Pressure};

use super::{Engine, Guest, STAGING_BYTES};
use crate::protocol::VERSION;
use crate::sys::process_cpu_time;
use crate::{BlockStatus, VmUsage, Work};

impl Engine {
    pub fn status(&self) -> BlockStatus {
        let supply = self.supply();
        let pressure = self.block.pressure(&supply);
        let footprints: Vec<_> = self
            .guests
            .iter()
            .map(|guest| guest.charged + guest.store.usage().spilled_pages * PAGE_BYTES)
            .collect();
        let shares = pressure.split(&footprints);
        BlockStatus {
            protocol: VERSION,
            pin_test: Some(self.pin_test.clone().map(drop)),
            used_bytes: self.block.used(),
            peak_used_bytes: self.peak_used,
            wants_visit: self.block.wants_visit(&supply) || self.wants_allowance(&supply),
            visit_cpu: self.visit.cpu,
            work: Work {
                cpu: process_cpu_time(),
                ..self.work
            },
            survey: None,
            rung: self.block.rung(),
            grace_bytes: self.block.grace_lent(),
            overdraft_bytes: self.block.overdraft(),
            compressed_page_accesses: self.block.compressed_page_accesses(),
            compressed_memory_faults: self.block.compressed_memory_faults(),
            vms: self
                .guests
                .iter()
                .zip(shares)
                .map(|(guest, share)| self.usage(guest, share))
                .collect(),
        }
    }

    fn usage(&self, guest: &Guest, pressure: Pressure) -> VmUsage {
        let store = guest.store.usage();
        let staging_bytes = STAGING_BYTES / self.guests.len() as u64;
        VmUsage {
            name: guest.name.clone(),
            used_bytes: guest.charged + staging_bytes,
            peak_used_bytes: guest.peak_used + staging_bytes,
            resident_bytes: u64::from(guest.resident) * PAGE_BYTES,
            pinned_bytes: self.pinned_pages(guest) * PAGE_BYTES,
            compressed_bytes: store.arena_bytes,
            compressed_original_bytes: (store.compressed_pages + store.filled_pages) * PAGE_BYTES,
            cold_original_bytes: store.cold_pages * PAGE_BYTES,
            fragmentation_bytes: (store.arena_bytes + store.stale_bytes)
                .saturating_sub(store.payload_bytes),
            metadata_bytes: guest.metadata_bytes(),
            staging_bytes,
            spilled_bytes: store.spilled_pages * PAGE_BYTES,
            peak_spilled_bytes: guest.peak_spilled_pages * PAGE_BYTES,
            compressed_page_accesses: guest.compressed_page_accesses,
            promoted_pages: guest.promoted_pages,
            fault_latency: guest.fault_latency,
            tracking: guest.tracking,
            pressure,
            blocked: self.blocked(guest),
            failure: guest.failure.clone(),
        }
    }

    fn pinned_pages(&self, guest: &Guest) -> u64 {
        if self.guests.len() == 1 {
            return self.recency.pinned_count().into();
        }
        let pinned = self.recency.pinned();
        pinned.filter(|id| guest.ids().contains(&id.0)).count() as u64
    }

    fn blocked(&self, guest: &Guest) -> Option<String> {
        // A paused guest may withdraw its faults, and must stay paused while the next would be held.
        let starved = self.is_short_of_room() && guest.spill_trouble.is_some();
        if guest.faults.is_empty() && !starved {
            return None;
        }
        match &guest.spill_trouble {
            Some(trouble) => Some(trouble.reason.clone()),
            None => self.cornered.then(|| match self.recency.pinned_count() {
                0 => "its block has no DRAM left, and nothing that can be spilled".to_owned(),
                pages => format!(
                    "its block has no DRAM left, because devices have pinned {} MiB of it",
                    (u64::from(pages) * PAGE_BYTES).div_ceil(1 << 20)
                ),
            }),
        }
    }
}
