//! The parts of the API's answers that commands show. Other fields and new states are no error, so
//! that a daemon may be newer than its client.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use bellows_api::Size;
use serde::Deserialize;

use super::client::{Client, Route};
use super::output;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Vm {
    pub name: String,
    pub state: String,
    pub reason: Option<String>,
    pub blocked: bool,
    pub wrapped: bool,
    pub block: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub uptime_seconds: f64,
    pub memory_bytes: u64,
    pub dram_bytes: u64,
    pub used_bytes: u64,
    pub resident_bytes: u64,
    pub compressed_bytes: u64,
    pub compressed_original_bytes: u64,
    pub metadata_bytes: u64,
    pub spilled_bytes: u64,
    pub snapshot_bytes: u64,
    pub balloon_bytes: u64,
    pub compressed_page_accesses: u64,
    pub compressed_memory_faults: u64,
    pub fault_latency: FaultLatency,
    pub compressed_wait_seconds: f64,
    pub spill_wait_seconds: f64,
    pub room_wait_seconds: f64,
    pub other_wait_seconds: f64,
    pub guest_stall_percent: Option<u8>,
    pub agent_connected: bool,
    pub vmm_pid: Option<u32>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct FaultLatency {
    pub buckets: Vec<u64>,
    pub total_ns: u64,
}

impl Vm {
    /// Whether it has started and not ended.
    pub(super) fn is_alive(&self) -> bool {
        ["running", "paused"].contains(&&*self.state)
    }

    /// All that its pagers have answered.
    pub(super) fn faults(&self) -> u64 {
        let buckets = self.fault_latency.buckets.iter();
        buckets.fold(0, |sum, &count| sum.saturating_add(count))
    }

    /// The compression ratio, if anything is compressed.
    pub(super) fn ratio(&self) -> String {
        match (self.compressed_original_bytes, self.compressed_bytes) {
            (0, _) | (_, 0) => "-".into(),
            (original, taken) => format!("{:.1}x", original as f64 / taken as f64),
        }
    }

    /// Its state, with the reason if there is one.
    pub(super) fn headline(&self) -> String {
        let Self { name, state, .. } = self;
        match &self.reason {
            Some(reason) => format!("{name}: {state}: {reason}"),
            None => format!("{name}: {state}"),
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Block {
    pub name: String,
    pub dram_bytes: u64,
    pub keep_unused_bytes: u64,
    pub min_uncompressed_bytes: u64,
    pub pages_per_visit: u32,
    pub promotion_target_percent: f64,
    pub promoted_pages: u64,
    pub pager_cpu_seconds: f64,
    pub used_bytes: u64,
    pub reclaimed_bytes: u64,
    pub rung: String,
    pub vms: Vec<String>,
    pub labels: BTreeMap<String, String>,
}

impl fmt::Display for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{}: dram {}, keep unused {}, min uncompressed {}, {} pages per visit",
            self.name,
            Size(self.dram_bytes),
            Size(self.keep_unused_bytes),
            Size(self.min_uncompressed_bytes),
            self.pages_per_visit
        )?;
        let percent = self.promotion_target_percent;
        if percent != 0.0 {
            write!(f, ", promotion target {percent}% a minute")?;
        }
        if !self.labels.is_empty() {
            write!(f, ", labels {}", output::labels(&self.labels))?;
        }
        Ok(())
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Host {
    pub dram_bytes: u64,
    pub sold_bytes: u64,
    pub available_bytes: u64,
    pub used_bytes: u64,
}

impl Host {
    /// The socket of a `bellows run` has a VM and no host.
    pub(super) fn fetch(client: &Client) -> Result<Option<Self>> {
        let reply = client.find(Route::Host)?;
        reply.map(|reply| reply.parse()).transpose()
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "host: {} of DRAM, {} used, {} sold, {} for sale",
            Size(self.dram_bytes),
            Size(self.used_bytes),
            Size(self.sold_bytes),
            Size(self.available_bytes)
        )
    }
}
