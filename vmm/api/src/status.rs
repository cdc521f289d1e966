//! A VM's status, the same in a report and in the API.
#![expect(missing_docs, reason = "docs/api.md explains each field")]

use bellows_policy::Rung;
use serde::Serialize;
use utoipa::ToSchema;

use crate::label::Labels;
use crate::schema;

/// Where a VM is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Running,
    /// Held until the reason goes away.
    Paused,
    /// Powered off, or stopped on request.
    Stopped,
    Failed,
}

impl State {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Stopped | Self::Failed)
    }
}

/// A VM's state, and where its memory is.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub struct VmStatus {
    pub name: String,
    pub state: State,
    pub reason: Option<String>,
    pub blocked: bool,
    pub vmm: Option<&'static str>,
    pub wrapped: bool,
    pub autostart: bool,
    pub suspended: bool,
    pub handed_to: Option<String>,
    pub block: Option<String>,
    pub labels: Labels,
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
    pub pinned_bytes: u64,
    pub compressed_bytes: u64,
    pub compressed_original_bytes: u64,
    pub cold_original_bytes: u64,
    pub zero_bytes: u64,
    pub snapshot_bytes: u64,
    pub shared_bytes: u64,
    pub fragmentation_bytes: u64,
    pub metadata_bytes: u64,
    pub staging_bytes: u64,
    pub overhead_bytes: u64,
    pub vmm_overhead_bytes: u64,
    pub host_cache_bytes: u64,
    pub kernel_table_bytes: u64,
    pub reserved_bytes: u64,
    pub spilled_bytes: u64,
    pub peak_spilled_bytes: u64,
    pub spill_quota_bytes: u64,

    pub balloon_bytes: u64,
    pub peak_balloon_bytes: u64,
    pub balloon_target_bytes: u64,
    pub balloon_reason: Option<String>,
    pub guest_available_bytes: Option<u64>,
    pub guest_stall_percent: Option<u8>,
    pub agent_connected: bool,

    #[schema(value_type = schema::Rung)]
    pub rung: Rung,
    pub tracking: Tracking,
    pub compressed_page_accesses: u64,
    pub compressed_memory_faults: u64,
    pub promoted_pages: u64,
    pub fault_latency: FaultLatency,
    pub compressed_wait_seconds: f64,
    pub spill_wait_seconds: f64,
    pub room_wait_seconds: f64,
    pub other_wait_seconds: f64,

    pub vmm_pid: Option<u32>,
    pub pager_pid: Option<u32>,
    pub pager_restarts: u64,
    pub pager_death: Option<String>,
    pub cgroup: Option<String>,
    pub cgroup_reason: Option<String>,
}

impl VmStatus {
    /// The status as it is now. A VM that has ended holds nothing, whatever its last figures were;
    /// its counters and peaks remain.
    pub fn at_present(self) -> Self {
        if !self.state.has_ended() {
            return self;
        }
        Self {
            grace_bytes: 0,
            used_bytes: 0,
            resident_bytes: 0,
            huge_bytes: 0,
            pinned_bytes: 0,
            compressed_bytes: 0,
            compressed_original_bytes: 0,
            cold_original_bytes: 0,
            zero_bytes: 0,
            snapshot_bytes: 0,
            shared_bytes: 0,
            fragmentation_bytes: 0,
            metadata_bytes: 0,
            staging_bytes: 0,
            overhead_bytes: 0,
            vmm_overhead_bytes: 0,
            host_cache_bytes: 0,
            kernel_table_bytes: 0,
            spilled_bytes: 0,
            balloon_bytes: 0,
            balloon_target_bytes: 0,
            balloon_reason: None,
            guest_available_bytes: None,
            rung: Rung::Within,
            ..self
        }
    }
}

/// Which accesses the pager can see, and so count as recent use.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tracking {
    #[default]
    ReadsAndWrites,
    Writes,
}

/// Bucket i counts the remaining faults under 2^i µs; the last has no bound.
#[derive(Clone, Copy, Debug, Default, Serialize, ToSchema)]
pub struct FaultLatency {
    pub buckets: [u64; 24],
    pub total_ns: u64,
}
