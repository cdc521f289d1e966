//! A VM's status: where its figures come from, and the copy that others read.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bellows_api::{Format, State, Tracking, VmStatus};
use bellows_pager::{self as pager, VmOptions, VmUsage};
use bellows_policy::PAGE_BYTES;
use parking_lot::Mutex;

use crate::block::shared::Summary;

pub const STATE_POLL: Duration = Duration::from_millis(3);
/// The reason of a VM whose guest has shut down unasked.
pub const POWERED_OFF: &str = "the guest powered off";
pub const BETWEEN_BOOTS: &str = "it is between two boots";
const STATE_TIMEOUT: Duration = Duration::from_secs(10);

/// A VM's latest status. Reading it never waits on a VMM or a pager.
#[derive(Clone)]
pub struct StatusReader(pub(super) Arc<Mutex<VmStatus>>, Arc<Mutex<Option<Instant>>>);

impl StatusReader {
    /// A status that nothing updates yet.
    pub fn new(status: VmStatus) -> Self {
        Self(Arc::new(Mutex::new(status)), Arc::default())
    }

    /// The same handle, for the boot that follows. What counts over a VM's whole run goes on.
    pub(super) fn carry_on(self, status: VmStatus) -> Self {
        let earlier = self.read();
        self.publish(&VmStatus {
            uptime_seconds: earlier.uptime_seconds,
            reboots: earlier.reboots,
            peak_used_bytes: earlier.peak_used_bytes,
            peak_spilled_bytes: earlier.peak_spilled_bytes,
            peak_balloon_bytes: earlier.peak_balloon_bytes,
            ..status
        });
        self
    }

    /// Whether its VMM has gone, and it waits to be launched again.
    pub fn is_between_boots(&self) -> bool {
        let status = self.0.lock();
        status.state == State::Starting && status.reason.as_deref() == Some(BETWEEN_BOOTS)
    }

    /// The state alone.
    pub fn state(&self) -> State {
        self.0.lock().state
    }

    /// Waits a while for the vCPUs to stop or to go on. False if the VMM has not done as it was told.
    pub fn wait_until_paused(&self, paused: bool) -> bool {
        let deadline = Instant::now() + STATE_TIMEOUT;
        loop {
            let VmStatus { state, blocked, .. } = *self.0.lock();
            // A guest that is blocked goes on by itself, once it can.
            let done = blocked || state.has_ended() || (state == State::Paused) == paused;
            if done || Instant::now() >= deadline {
                return done;
            }
            thread::sleep(STATE_POLL);
        }
    }

    /// A copy of the status.
    pub fn read(&self) -> VmStatus {
        let shared = self.0.lock();
        let mut status = shared.clone();
        // The supervisor of a VM at rest seldom publishes.
        let since = self.1.lock().filter(|_| !status.state.has_ended());
        status.uptime_seconds += since.map_or(0.0, |since| since.elapsed().as_secs_f64());
        status
    }

    /// Replaces the status, and returns the state that it had.
    pub(super) fn publish(&self, status: &VmStatus) -> State {
        let mut shared = self.0.lock();
        let before = shared.state;
        shared.clone_from(status);
        *self.1.lock() = Some(Instant::now());
        before
    }
}

/// The most that the host's kernel takes in tables for a guest's memory. For each page, KVM has 10
/// bytes and a little in its slot's arrays, and once it is touched the VMM's page tables and KVM's
/// have 8 each.
pub fn kernel_table_bytes(memory_bytes: u64) -> u64 {
    (memory_bytes / PAGE_BYTES * 27).next_multiple_of(PAGE_BYTES)
}

/// The status of a VM that has nothing running yet.
pub fn first_status(name: &str, memory_bytes: u64, dram_bytes: u64) -> VmStatus {
    VmStatus {
        name: name.to_owned(),
        memory_bytes,
        dram_bytes,
        kernel_table_bytes: kernel_table_bytes(memory_bytes),
        ..VmStatus::default()
    }
}

/// What a VM's pager needs to know. Its `status` is given the quota.
pub fn pager_options(status: &mut VmStatus, format: Format, quota: Option<u64>) -> VmOptions {
    status.spill_quota_bytes = quota.unwrap_or(u64::MAX).min(status.memory_bytes);
    let mut options = VmOptions::default();
    options.spill_quota_bytes = quota;
    options.format = match format {
        Format::Auto => pager::Format::Auto,
        Format::Lz4 => pager::Format::Lz4,
        Format::Zstd => pager::Format::Zstd,
        Format::Mxt => pager::Format::Mxt,
        Format::Compresso => pager::Format::Compresso,
    };
    options
}

pub fn record_block(status: &mut VmStatus, block: Summary) {
    status.dram_bytes = block.dram_bytes;
    status.grace_bytes = block.grace_bytes;
    status.overhead_bytes = block.overhead_bytes;
    status.rung = block.rung;
    status.compressed_memory_faults = block.compressed_memory_faults;
    status.pager_pid = Some(block.pager_pid).filter(|&pid| pid != 0);
    status.pager_restarts = block.pager_restarts;
}

pub fn record_usage(status: &mut VmStatus, usage: &VmUsage) {
    status.used_bytes = usage.used_bytes;
    status.peak_used_bytes = usage.peak_used_bytes.max(status.peak_used_bytes);
    status.resident_bytes = usage.resident_bytes;
    status.huge_bytes = usage.huge_bytes;
    status.pinned_bytes = usage.pinned_bytes;
    status.compressed_bytes = usage.compressed_bytes;
    // A migration or a snapshot turns every untouched page into one of zeros, which is no saving.
    status.compressed_original_bytes =
        (usage.compressed_original_bytes).saturating_sub(usage.zero_bytes);
    status.zero_bytes = usage.zero_bytes;
    status.cold_original_bytes = usage.cold_original_bytes;
    status.fragmentation_bytes = usage.fragmentation_bytes;
    status.metadata_bytes = usage.metadata_bytes;
    status.staging_bytes = usage.staging_bytes;
    status.spilled_bytes = usage.spilled_bytes;
    status.peak_spilled_bytes = usage.peak_spilled_bytes.max(status.peak_spilled_bytes);
    status.snapshot_bytes = usage.snapshot_bytes;
    status.shared_bytes = usage.shared_bytes;
    status.tracking = match usage.tracking {
        pager::Tracking::ReadsAndWrites => Tracking::ReadsAndWrites,
        _ => Tracking::Writes,
    };
    status.compressed_page_accesses = usage.compressed_page_accesses;
    status.promoted_pages = usage.promoted_pages;
    status.fault_latency.buckets = usage.fault_latency.buckets;
    status.fault_latency.total_ns = usage.fault_latency.total_ns;
    let (waits, seconds) = (usage.fault_waits, |nanos| nanos as f64 / 1e9);
    status.compressed_wait_seconds = seconds(waits.compressed_ns);
    status.spill_wait_seconds = seconds(waits.spilled_ns);
    status.room_wait_seconds = seconds(waits.room_ns);
    status.other_wait_seconds = seconds(waits.other_ns);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pages_of_zeros_are_not_among_the_compressed() {
        let (mut status, mut usage) = (VmStatus::default(), VmUsage::default());
        (usage.compressed_original_bytes, usage.zero_bytes) = (660, 621);
        record_usage(&mut status, &usage);
        assert_eq!(
            (status.compressed_original_bytes, status.zero_bytes),
            (39, 621)
        );
    }

    #[test]
    fn the_kernels_tables_cover_what_large_guests_were_seen_to_take() {
        for (gib, slot_mib) in [(64, 161), (512, 1286)] {
            let seen = (slot_mib + 4 * gib) << 20;
            assert!((seen..seen * 11 / 10).contains(&kernel_table_bytes(gib << 30)));
        }
    }
}
