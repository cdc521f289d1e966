//! A block's figures, carried on from one pager to the next.

use std::collections::HashMap;

use bellows_pager::{BlockStatus, VmUsage, Work};

use super::shared::Shared;

/// What earlier pagers counted, since each counts from zero.
#[derive(Default)]
pub struct Earlier {
    faults: u64,
    accesses: u64,
    work: Work,
    vms: HashMap<String, VmUsage>,
}

impl Earlier {
    /// Remembers the latest figures, before another pager takes over.
    pub fn keep_all(&mut self, shared: &Shared) {
        self.faults = shared.summary.compressed_memory_faults;
        self.accesses = shared.summary.compressed_page_accesses;
        self.work = shared.summary.work;
        shared.vms.keys().for_each(|name| self.keep(name, shared));
    }

    /// Remembers one VM's, before it is attached again.
    pub fn keep(&mut self, name: &str, shared: &Shared) {
        if let Some(Ok(usage)) = shared.vms.get(name) {
            self.vms.insert(name.to_owned(), usage.clone());
        }
    }

    pub fn forget(&mut self, name: &str) {
        self.vms.remove(name);
    }

    /// Publishes what the present pager reports.
    pub fn record(&self, status: BlockStatus, shared: &mut Shared) {
        let summary = &mut shared.summary;
        summary.used_bytes = status.used_bytes;
        summary.wants_visit = status.wants_visit;
        summary.compressed_page_accesses = self.accesses + status.compressed_page_accesses;
        summary.work = self.work + status.work;
        summary.rung = status.rung;
        summary.grace_bytes = status.grace_bytes;
        summary.compressed_memory_faults = self.faults + status.compressed_memory_faults;
        for mut usage in status.vms {
            if let Some(earlier) = self.vms.get(&usage.name) {
                usage = carry_over(earlier, usage);
            }
            shared.vms.insert(usage.name.clone(), Ok(usage));
        }
    }
}

/// Continues a VM's counters and peaks from where earlier pagers left them.
pub fn carry_over(earlier: &VmUsage, mut usage: VmUsage) -> VmUsage {
    usage.peak_used_bytes = usage.peak_used_bytes.max(earlier.peak_used_bytes);
    usage.peak_spilled_bytes = usage.peak_spilled_bytes.max(earlier.peak_spilled_bytes);
    usage.compressed_page_accesses += earlier.compressed_page_accesses;
    usage.promoted_pages += earlier.promoted_pages;
    let (latency, before) = (&mut usage.fault_latency, earlier.fault_latency);
    latency.total_ns += before.total_ns;
    (latency.buckets.iter_mut().zip(before.buckets)).for_each(|(now, before)| *now += before);
    usage.fault_waits = usage.fault_waits + earlier.fault_waits;
    usage.failure = usage.failure.or_else(|| earlier.failure.clone());
    usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_pager_resets_no_counter_or_peak() {
        let usage = |used, peak, accesses| {
            let mut usage = VmUsage::default();
            (usage.used_bytes, usage.peak_used_bytes) = (used, peak);
            usage.compressed_page_accesses = accesses;
            usage.fault_waits.room_ns = accesses;
            usage
        };
        let now = carry_over(&usage(70, 90, 5), usage(60, 60, 2));
        assert_eq!(
            (
                now.used_bytes,
                now.peak_used_bytes,
                now.compressed_page_accesses
            ),
            (60, 90, 7)
        );
        assert_eq!(now.fault_waits.room_ns, 7);
    }
}
