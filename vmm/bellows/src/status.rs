//! A VM's status, the same in a report and in the API. `docs/api.md` explains each field.

use bellows_pager::{FaultLatency, Tracking, VmOptions, VmUsage};
use bellows_policy::Rung;
use serde::Serialize;
use utoipa::ToSchema;

use crate::block::Summary;
use crate::{host, schema};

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
    pub block: Option<String>,
    pub uptime_seconds: f64,
    pub reboots: u64,

    pub memory_bytes: u64,
    pub dram_bytes: u64,
    pub grace_bytes: u64,
    pub used_bytes: u64,
    pub peak_used_bytes: u64,
    pub resident_bytes: u64,
    pub pinned_bytes: u64,
    pub compressed_bytes: u64,
    pub compressed_original_bytes: u64,
    pub cold_original_bytes: u64,
    pub fragmentation_bytes: u64,
    pub metadata_bytes: u64,
    pub staging_bytes: u64,
    pub overhead_bytes: u64,
    pub vmm_overhead_bytes: u64,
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
    #[schema(value_type = schema::Tracking)]
    pub tracking: Tracking,
    pub compressed_page_accesses: u64,
    pub compressed_memory_faults: u64,
    pub promoted_pages: u64,
    #[schema(value_type = schema::FaultLatency)]
    pub fault_latency: FaultLatency,

    pub vmm_pid: Option<u32>,
    pub pager_pid: Option<u32>,
    pub pager_restarts: u64,
    pub pager_death: Option<String>,
    pub cgroup: Option<String>,
    pub cgroup_reason: Option<String>,
}

impl VmStatus {
    /// The status of a VM that has nothing running yet.
    pub fn new(name: &str, memory_bytes: u64, dram_bytes: u64) -> Self {
        Self {
            name: name.to_owned(),
            memory_bytes,
            dram_bytes,
            kernel_table_bytes: host::kernel_table_bytes(memory_bytes),
            ..Self::default()
        }
    }

    pub fn record_options(&mut self, options: &VmOptions) {
        let quota = options.spill_quota_bytes.unwrap_or(u64::MAX);
        self.spill_quota_bytes = quota.min(self.memory_bytes);
    }

    pub fn record_block(&mut self, block: Summary) {
        self.dram_bytes = block.dram_bytes;
        self.grace_bytes = block.grace_bytes;
        self.overhead_bytes = block.overhead_bytes;
        self.rung = block.rung;
        self.compressed_memory_faults = block.compressed_memory_faults;
        self.pager_pid = Some(block.pager_pid).filter(|&pid| pid != 0);
        self.pager_restarts = block.pager_restarts;
    }

    pub fn record_usage(&mut self, usage: &VmUsage) {
        self.used_bytes = usage.used_bytes;
        self.peak_used_bytes = usage.peak_used_bytes;
        self.resident_bytes = usage.resident_bytes;
        self.pinned_bytes = usage.pinned_bytes;
        self.compressed_bytes = usage.compressed_bytes;
        self.compressed_original_bytes = usage.compressed_original_bytes;
        self.cold_original_bytes = usage.cold_original_bytes;
        self.fragmentation_bytes = usage.fragmentation_bytes;
        self.metadata_bytes = usage.metadata_bytes;
        self.staging_bytes = usage.staging_bytes;
        self.spilled_bytes = usage.spilled_bytes;
        self.peak_spilled_bytes = usage.peak_spilled_bytes;
        self.tracking = usage.tracking;
        self.compressed_page_accesses = usage.compressed_page_accesses;
        self.promoted_pages = usage.promoted_pages;
        self.fault_latency = usage.fault_latency;
    }
}
