//! What the API takes and gives, besides a VM's status.

use std::path::PathBuf;

use bellows_policy::Rung;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::choice::{Format, VmmChoice};
use crate::label::{LabelChanges, Labels};
use crate::name::Name;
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
    /// Set aside for each VM's overhead, grace and kernel tables.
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
    /// What the automatic mode has taken back from purchases. It is never for sale.
    pub reclaimed_bytes: u64,
    /// What each VM adds to `reserved_bytes`, at least. One with over 1 GiB of memory adds more.
    pub reserved_per_vm_bytes: u64,
    /// How many VMs there are.
    pub vms: u64,
    /// How many have failed under this daemon.
    pub vm_failures: u64,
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
    /// The share of the purchase that may be promoted in a minute while the host takes back cold
    /// DRAM. With 0, it takes none.
    pub promotion_target_percent: f64,
    /// What the host has taken back that way.
    pub reclaimed_bytes: u64,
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
    /// Pages made uncompressed again.
    pub promoted_pages: u64,
    /// Pages that were not tried, since they were expected not to compress.
    pub passed_over_pages: u64,
    /// Batches that went through the offload queue.
    pub offloaded_batches: u64,
    /// Batches that found the queue full, and fell back to the thread that serves faults.
    pub offload_fallbacks: u64,
    /// The CPU time of its pagers.
    pub pager_cpu_seconds: f64,
    /// The names of its VMs.
    pub vms: Vec<String>,
    /// Its labels.
    pub labels: Labels,
}

/// A VM to create. With neither `dram` nor `block` it joins the implicit block.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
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
    pub vmm: Option<VmmChoice>,
    /// The kernel's absolute path. If absent, the VM boots its first disk or the default image.
    #[schema(value_type = Option<String>, pattern = "^/")]
    pub kernel: Option<PathBuf>,
    /// The initial RAM disk's absolute path.
    #[schema(value_type = Option<String>, pattern = "^/")]
    pub initrd: Option<PathBuf>,
    /// The kernel's whole command line.
    pub cmdline: Option<String>,
    /// What boots the first disk: `bios`, `uefi`, `any`, `none`, or a file's absolute path. If absent, it
    /// follows from the rest of the request.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub firmware: Option<PathBuf>,
    /// The absolute path of cloud-init's user data, of a folder with a `user-data` file, or of a seed image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, pattern = "^/")]
    pub cloud_init: Option<PathBuf>,
    /// Disks, each an absolute path and any options, such as `,format=qcow2` or `,readonly=on`.
    #[serde(default)]
    pub disks: Vec<String>,
    /// A network card, as `tap=NAME` or `user`, and any options, such as `,forward=2222:22`.
    pub net: Option<String>,
    /// Further network cards.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nets: Vec<String>,
    /// Whether a daemon that starts is to start it too, unless it was stopped on purpose.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub autostart: bool,
    /// How pages are compressed; `auto` if absent.
    pub format: Option<Format>,
    /// The most that its spill file may hold; its memory if absent.
    pub spill_quota: Option<Size>,
    /// Its labels.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

impl NewVm {
    /// A VM with every default.
    pub fn new(name: &Name, memory: Size) -> Self {
        Self {
            name: name.as_str().to_owned(),
            memory,
            dram: None,
            block: None,
            min_uncompressed: None,
            cpus: None,
            vmm: None,
            kernel: None,
            initrd: None,
            cmdline: None,
            firmware: None,
            cloud_init: None,
            disks: Vec::new(),
            net: None,
            nets: Vec::new(),
            autostart: false,
            format: None,
            spill_quota: None,
            labels: Labels::default(),
        }
    }
}

/// A change to a VM. Its DRAM is its block's to change.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct VmPatch {
    /// Labels to set, and with null to remove. The others stay.
    #[serde(default, skip_serializing_if = "LabelChanges::is_empty")]
    #[schema(value_type = schema::LabelChanges)]
    pub labels: LabelChanges,
    /// Whether a daemon that starts is to start it too.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub autostart: Option<bool>,
}

/// How to stop or reboot a VM.
#[derive(Clone, Copy, Debug, Deserialize, utoipa::IntoParams)]
#[serde(default, deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Shutdown {
    /// How long its guest gets to shut down, before its plug is pulled; 60 if absent.
    #[param(maximum = 3600)]
    pub timeout_seconds: u32,
    /// A VM with `autostart` still starts with the next daemon.
    pub temporary: bool,
}

impl Shutdown {
    /// The longest that a guest can be given.
    pub const MAX_TIMEOUT_SECONDS: u32 = 3600;
}

impl Default for Shutdown {
    fn default() -> Self {
        Self {
            timeout_seconds: 60,
            temporary: false,
        }
    }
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

/// How to survey a VM.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Question {
    /// The slowdown to accept.
    #[schema(minimum = 0)]
    pub slowdown_percent: f64,
    /// How long to watch. Memory that is not used meanwhile counts as cold.
    #[schema(minimum = 1, maximum = 3600)]
    pub seconds: u32,
    /// How many of its vCPUs are at work, and share the waiting.
    #[schema(minimum = 1)]
    pub busy_cpus: u32,
}

impl Default for Question {
    fn default() -> Self {
        Self {
            slowdown_percent: 5.0,
            seconds: 30,
            busy_cpus: 1,
        }
    }
}

/// How much DRAM a VM needs.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Advice {
    /// The smallest purchase that keeps to the slowdown.
    pub advised_bytes: u64,
    /// What the VM has now: its block's DRAM, or what it uses of a block that is not its alone.
    pub current_bytes: Option<u64>,
    /// From the least that needs no balloon up to one with no faults. Each holds until the next.
    pub curve: Vec<Point>,
}

/// A purchase, and what to expect of it.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Point {
    /// The purchase.
    pub dram_bytes: u64,
    /// Time spent waiting for faults, over time spent running.
    pub slowdown_percent: f64,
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
    /// Above 0, the host takes back cold DRAM while no more than this share of the purchase is
    /// promoted in a minute.
    #[schema(minimum = 0, maximum = 1000)]
    pub promotion_target_percent: Option<f64>,
    /// Its labels.
    #[serde(default, skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

/// New objectives and labels for a block. Those that are absent stay as they are.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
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
    /// Above 0, the host takes back cold DRAM while no more than this share of the purchase is
    /// promoted in a minute.
    #[schema(minimum = 0, maximum = 1000)]
    pub promotion_target_percent: Option<f64>,
    /// Labels to set, and with null to remove. The others stay.
    #[serde(default, skip_serializing_if = "LabelChanges::is_empty")]
    #[schema(value_type = schema::LabelChanges)]
    pub labels: LabelChanges,
}

/// Something that happened on the host.
#[derive(Clone, Debug, Serialize, ToSchema)]
#[serde(tag = "event", rename_all = "snake_case")]
#[expect(missing_docs, reason = "docs/api.md explains each event")]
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
        promotion_target_percent: f64,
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
    /// `reason` is what became of the last one.
    PagerRestarted {
        block: String,
        #[schema(required)]
        reason: Option<String>,
    },
    PagerUpgraded {
        block: String,
    },
}
