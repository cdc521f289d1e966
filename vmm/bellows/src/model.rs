//! What the API takes and gives, besides a VM's status.

use std::path::PathBuf;

use bellows_policy::Rung;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::driver::VmmChoice;
use crate::schema;
use crate::size::Size;
use crate::status::State;

/// The name of the block that owns all unsold DRAM.
pub const IMPLICIT_BLOCK: &str = "implicit";

/// A host's DRAM: `dram_bytes` is sold, reserved, returning and unallocated together.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub struct HostStatus {
    /// The DRAM that the daemon manages.
    pub dram_bytes: u64,
    /// The blocks' purchases.
    pub sold_bytes: u64,
    /// Set aside for each VM's overhead and grace.
    pub reserved_bytes: u64,
    /// Still held by blocks whose purchase was lowered.
    pub returning_bytes: u64,
    /// The rest, which the implicit block owns.
    pub unallocated_bytes: u64,
    /// The part of that which is for sale: all but what the implicit block's VMs need to run.
    pub available_bytes: u64,
    /// What blocks use above their purchases, out of grace and returning DRAM.
    pub borrowed_bytes: u64,
    /// What all blocks use.
    pub used_bytes: u64,
    /// What each VM adds to `reserved_bytes`.
    pub reserved_per_vm_bytes: u64,
    /// How many VMs there are.
    pub vms: u64,
    /// How many blocks there are, besides the implicit one.
    pub blocks: u64,
    /// Visits that the ring has made.
    pub ring_visits: u64,
    /// CPU time that they took.
    pub ring_cpu_seconds: f64,
}

/// A control block.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct BlockStatus {
    /// Its name.
    #[schema(value_type = schema::Name)]
    pub name: String,
    /// Total Allocation: the purchase.
    pub dram_bytes: u64,
    /// Unused Allocation Objective: DRAM to keep free by compressing, as far as that goes.
    pub keep_unused_bytes: u64,
    /// Recently used memory that stays uncompressed.
    pub min_uncompressed_bytes: u64,
    /// Pages compressed in one visit of the ring.
    pub pages_per_visit: u32,
    /// What its VMs use together.
    pub used_bytes: u64,
    /// The purchase and any grace, less what is used. Negative while the block shrinks.
    pub unused_bytes: i64,
    /// What it uses above its purchase.
    pub borrowed_bytes: u64,
    /// The grace, while it is lent.
    pub grace_bytes: u64,
    /// Its place on the ladder.
    #[schema(value_type = schema::Rung)]
    pub rung: Rung,
    /// Faults on compressed pages since its pager started.
    pub compressed_page_accesses: u64,
    /// Times that compression was not enough since its pager started.
    pub compressed_memory_faults: u64,
    /// The names of its VMs.
    pub vms: Vec<String>,
}

/// A VM to create. With neither `dram` nor `block` it joins the implicit block.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVm {
    /// Its name.
    #[schema(value_type = schema::Name)]
    pub name: String,
    /// Memory that the guest sees.
    pub memory: Size,
    /// DRAM to buy, as a block of the VM's name that goes when its last VM does.
    pub dram: Option<Size>,
    /// A block to join instead.
    pub block: Option<String>,
    /// `min_uncompressed` of the block that `dram` makes.
    pub min_uncompressed: Option<Size>,
    /// The number of vCPUs; 1 if absent.
    #[schema(minimum = 1, maximum = 255)]
    pub cpus: Option<u32>,
    /// The VMM; `auto` if absent.
    #[schema(value_type = Option<schema::Vmm>)]
    pub vmm: Option<VmmChoice>,
    /// The kernel's absolute path; the default image if absent.
    #[schema(value_type = Option<String>, pattern = "^/")]
    pub kernel: Option<PathBuf>,
    /// The initial RAM disk's absolute path.
    #[schema(value_type = Option<String>, pattern = "^/")]
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: Option<String>,
    /// Disks, each an absolute path with an optional `,readonly=on`.
    #[serde(default)]
    pub disks: Vec<String>,
    /// A network card, as `tap=NAME`.
    pub net: Option<String>,
    /// How pages are compressed; `auto` if absent.
    #[schema(value_type = Option<schema::Format>)]
    pub format: Option<bellows_pager::Format>,
    /// The most that its spill file may hold; its memory if absent.
    pub spill_quota: Option<Size>,
}

/// A request to move every running VM to a new pager.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Upgrade {
    /// The absolute path of a `bellows` program; the daemon's own path if absent.
    #[schema(value_type = Option<String>, pattern = "^/")]
    pub pager: Option<PathBuf>,
}

/// An upgrade that is complete.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Upgraded {
    /// The program that pagers now run.
    #[schema(value_type = String)]
    pub pager: PathBuf,
    /// The blocks that were moved.
    pub blocks: Vec<String>,
}

/// A block to create.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewBlock {
    /// Its name.
    #[schema(value_type = schema::Name)]
    pub name: String,
    /// DRAM to buy.
    pub dram: Size,
    /// DRAM to keep free by compressing; 0 if absent.
    pub keep_unused: Option<Size>,
    /// Recently used memory that stays uncompressed; 0 if absent.
    pub min_uncompressed: Option<Size>,
    /// Pages compressed in one visit of the ring, 1 to 4096; 256 if absent.
    #[schema(minimum = 1, maximum = 4096)]
    pub pages_per_visit: Option<u32>,
}

/// New objectives for a block. Those that are absent stay as they are.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BlockPatch {
    /// DRAM to buy. The implicit block has none to set.
    pub dram: Option<Size>,
    /// DRAM to keep free by compressing.
    pub keep_unused: Option<Size>,
    /// Recently used memory that stays uncompressed.
    pub min_uncompressed: Option<Size>,
    /// Pages compressed in one visit of the ring, 1 to 4096.
    #[schema(minimum = 1, maximum = 4096)]
    pub pages_per_visit: Option<u32>,
}

/// Something that happened on the host.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    VmCreated {
        vm: String,
        block: String,
    },
    VmState {
        vm: String,
        state: State,
        #[schema(required)]
        reason: Option<String>,
    },
    VmDeleted {
        vm: String,
    },
    BlockCreated {
        block: String,
        dram_bytes: u64,
    },
    BlockChanged {
        block: String,
        dram_bytes: u64,
        keep_unused_bytes: u64,
        min_uncompressed_bytes: u64,
        pages_per_visit: u32,
    },
    BlockDeleted {
        block: String,
    },
    /// `count` is the block's total so far.
    CompressedMemoryFault {
        block: String,
        count: u64,
    },
    Rung {
        block: String,
        #[schema(value_type = schema::Rung)]
        rung: Rung,
    },
    PagerRestarted {
        block: String,
    },
    PagerUpgraded {
        block: String,
    },
}

/// Why a request changed nothing.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// A value is wrong whatever the host's state: 422.
    #[error("{detail}")]
    Invalid { field: &'static str, detail: String },
    /// The VM or block in the path does not exist: 404.
    #[error("{0}")]
    NotFound(String),
    /// The host's state does not allow it, as when the DRAM is not there: 409.
    #[error("{detail}")]
    Conflict {
        field: Option<&'static str>,
        detail: String,
    },
    /// The host failed: 500.
    #[error("{0}")]
    Failed(String),
}
