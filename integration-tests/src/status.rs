//! A VM's status, as a client sees it.

use std::path::PathBuf;

use serde::Deserialize;

/// The fields of the status that tests use. Those with a default are newer than the release.
#[derive(Clone, Debug, Deserialize)]
#[expect(missing_docs, reason = "docs/api.md explains each field")]
pub struct Status {
    pub state: String,
    pub reason: Option<String>,
    pub blocked: bool,
    pub uptime_seconds: f64,
    pub reboots: u64,
    pub memory_bytes: u64,
    pub dram_bytes: u64,
    pub grace_bytes: u64,
    pub used_bytes: u64,
    pub peak_used_bytes: u64,
    pub resident_bytes: u64,
    #[serde(default)]
    pub huge_bytes: u64,
    #[serde(default)]
    pub pinned_bytes: u64,
    pub compressed_bytes: u64,
    pub compressed_original_bytes: u64,
    pub cold_original_bytes: u64,
    #[serde(default)]
    pub snapshot_bytes: u64,
    #[serde(default)]
    pub shared_bytes: u64,
    pub fragmentation_bytes: u64,
    pub metadata_bytes: u64,
    pub staging_bytes: u64,
    pub overhead_bytes: u64,
    #[serde(default)]
    pub host_cache_bytes: u64,
    #[serde(default)]
    pub kernel_table_bytes: u64,
    #[serde(default)]
    pub reserved_bytes: u64,
    pub spilled_bytes: u64,
    pub peak_spilled_bytes: u64,
    pub balloon_bytes: u64,
    pub peak_balloon_bytes: u64,
    pub balloon_target_bytes: u64,
    pub balloon_reason: Option<String>,
    pub guest_available_bytes: Option<u64>,
    pub agent_connected: bool,
    pub rung: String,
    pub tracking: String,
    pub compressed_page_accesses: u64,
    pub compressed_memory_faults: u64,
    pub promoted_pages: u64,
    pub fault_latency: FaultLatency,
    pub vmm_pid: Option<u32>,
    pub pager_pid: Option<u32>,
    pub pager_restarts: u64,
    pub pager_death: Option<String>,
    pub cgroup: Option<PathBuf>,
    pub cgroup_reason: Option<String>,
}

/// The faults that the pager has answered.
#[derive(Clone, Debug, Deserialize)]
pub struct FaultLatency {
    /// Their counts, by the time that they took.
    pub buckets: Vec<u64>,
}
