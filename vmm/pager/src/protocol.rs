//! The messages between a supervisor and its pager.

use std::time::Duration;

use bellows_compressor::Codec;
use bellows_policy::{Objectives, Pressure, Rung, Survey};
use serde::{Deserialize, Serialize};

use crate::region::Region;
use crate::units::narrow;

/// The pager's `argv[0]` and process name.
pub const PROCESS_NAME: &str = "bellows-pager";

/// Changes when a pager and a supervisor of different builds could misread each other, or their
/// stored formats differ. Every version answers [`Request::Status`] with its number.
pub(crate) const VERSION: u32 = 4;

/// How a VM's cold pages are encoded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Format {
    /// Tiered: a fast codec first, and clusters for pages that stay cold.
    #[default]
    Auto,
    /// Always lz4.
    Lz4,
    /// Always zstd.
    Zstd,
    /// The sectors of IBM's MXT.
    Mxt,
    /// The chunks of Compresso.
    Compresso,
}

impl Format {
    /// The codecs to try on a page that is evicted, in order.
    pub fn codecs(self) -> &'static [Codec] {
        match self {
            // lz4 has no entropy coder, and fails on much that zstd can halve.
            Self::Auto => &[Codec::Lz4, Codec::Zstd],
            Self::Lz4 => &[Codec::Lz4],
            Self::Zstd => &[Codec::Zstd],
            Self::Mxt => &[Codec::Mxt],
            Self::Compresso => &[Codec::Compresso],
        }
    }
}

/// Which guest accesses count towards a page's recency.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tracking {
    /// All of them.
    #[default]
    ReadsAndWrites,
    /// Writes and refaults only: the host has swap, or the pager lacks `CAP_SYS_NICE`.
    Writes,
}

/// Settings of one attached VM.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct VmOptions {
    /// How its cold pages are encoded.
    pub format: Format,
    /// The VMM and the pager are in a cgroup that cannot swap, so read tracking is safe on a host
    /// that has swap.
    pub swap_shielded: bool,
    /// The most that its spill file may hold. With none, that is all of its memory.
    pub spill_quota_bytes: Option<u64>,
    /// Its VMM may use direct I/O, so a pager that cannot make the pin test must not take it.
    pub direct_io: bool,
    /// During a take-over, the DRAM of the block's VMs that the pager still lacks after this one.
    pub unattached_bytes: u64,
    /// What was in RAM when its snapshot was taken is put there again, before the guest asks.
    pub installs_working_set: bool,
}

/// A histogram of the time from reading a fault to answering it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FaultLatency {
    /// Faults per bucket. Bucket `i` holds those under `2^i` µs; the last has no upper bound.
    pub buckets: [u64; 24],
    /// The sum over all faults.
    pub total_ns: u64,
}

impl FaultLatency {
    pub(crate) fn record(&mut self, latency: Duration) {
        let nanos: u64 = narrow(latency.as_nanos());
        let bucket = (u64::BITS - (nanos / 1000).leading_zeros()) as usize;
        self.buckets[bucket.min(self.buckets.len() - 1)] += 1;
        self.total_ns += nanos;
    }
}

/// The time in which at least one of a VM's threads waited for the pager, by cause. An instant counts
/// once, however many threads wait, and a fault that is still held counts up to now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FaultWaits {
    /// For pages in the store.
    pub compressed_ns: u64,
    /// For pages in the spill file.
    pub spilled_ns: u64,
    /// For other pages to leave RAM first.
    pub room_ns: u64,
    /// For pages that were never touched, or were write-protected.
    pub other_ns: u64,
}

impl std::ops::Add for FaultWaits {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            compressed_ns: self.compressed_ns + other.compressed_ns,
            spilled_ns: self.spilled_ns + other.spilled_ns,
            room_ns: self.room_ns + other.room_ns,
            other_ns: self.other_ns + other.other_ns,
        }
    }
}

/// One VM, as its pager sees it. Counters start from zero with each pager.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct VmUsage {
    /// The name that it was attached under.
    pub name: String,
    /// Resident, compressed, metadata and staging bytes together.
    pub used_bytes: u64,
    /// The most that `used_bytes` has been at any instant.
    pub peak_used_bytes: u64,
    /// Uncompressed guest pages.
    pub resident_bytes: u64,
    /// The part of those that is on huge pages.
    pub huge_bytes: u64,
    /// The part of the uncompressed pages that stays because a device held it when it was last tested.
    pub pinned_bytes: u64,
    /// DRAM that the arena takes, fragmentation included.
    pub compressed_bytes: u64,
    /// The uncompressed size of the pages in the store.
    pub compressed_original_bytes: u64,
    /// The part of that which is in the cold tier.
    pub cold_original_bytes: u64,
    /// The part of the store's pages that is all zeros, as memory is that the VMM has read or restored
    /// and the guest has never used.
    pub zero_bytes: u64,
    /// The part of the arena that holds no page's payload.
    pub fragmentation_bytes: u64,
    /// The translation table, the recency nodes and the seals of spilled pages.
    pub metadata_bytes: u64,
    /// This VM's share of the block's staging buffers.
    pub staging_bytes: u64,
    /// Pages in the spill file.
    pub spilled_bytes: u64,
    /// Pages that are only in the snapshot that it was restored from.
    pub snapshot_bytes: u64,
    /// Its share of the DRAM that holds that snapshot's compressed pages. It is part of `used_bytes`.
    pub shared_bytes: u64,
    /// The most that `spilled_bytes` has been.
    pub peak_spilled_bytes: u64,
    /// Faults on compressed pages.
    pub compressed_page_accesses: u64,
    /// Pages made uncompressed again, read-ahead included.
    pub promoted_pages: u64,
    /// How long its faults took.
    pub fault_latency: FaultLatency,
    /// What its faults waited for.
    pub fault_waits: FaultWaits,
    /// Which accesses its recency sees.
    pub tracking: Tracking,
    /// What the block needs from its balloon.
    pub pressure: Pressure,
    /// Why its faults are held with no end in sight. Pause it until this clears.
    pub blocked: Option<String>,
    /// Why it can never run again: a page was damaged or lost. Stop it.
    pub failure: Option<String>,
}

/// What a pager has done for its block.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Work {
    /// Pages made uncompressed again.
    pub promoted_pages: u64,
    /// Batches that went through the offload queue.
    pub offloaded_batches: u64,
    /// Batches that found the queue full, and were left to the thread that serves faults.
    pub offload_fallbacks: u64,
    /// Pages that were not tried, since they were expected not to compress.
    pub passed_over_pages: u64,
    /// The CPU time of all its threads.
    pub cpu: Duration,
}

impl std::ops::Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            promoted_pages: self.promoted_pages + other.promoted_pages,
            offloaded_batches: self.offloaded_batches + other.offloaded_batches,
            offload_fallbacks: self.offload_fallbacks + other.offload_fallbacks,
            passed_over_pages: self.passed_over_pages + other.passed_over_pages,
            cpu: self.cpu + other.cpu,
        }
    }
}

/// One control block, as its pager sees it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct BlockStatus {
    pub(crate) protocol: u32,
    /// Whether the pager makes the pin test, or why not. One that predates it says nothing.
    pub(crate) pin_test: Option<Result<(), String>>,
    /// DRAM that its VMs use together.
    pub used_bytes: u64,
    /// The most that `used_bytes` has been at any instant.
    pub peak_used_bytes: u64,
    /// Its place on the ladder.
    pub rung: Rung,
    /// The grace, while it is lent.
    pub grace_bytes: u64,
    /// DRAM above a lowered purchase that has not been given back yet.
    pub overdraft_bytes: u64,
    /// Faults on compressed pages.
    pub compressed_page_accesses: u64,
    /// Compressed-memory faults raised.
    pub compressed_memory_faults: u64,
    /// Whether it belongs on the ring.
    pub wants_visit: bool,
    /// The CPU time that the latest visit took.
    pub visit_cpu: Duration,
    /// What this pager has done so far.
    pub work: Work,
    /// Only in the answer to [`Request::EndSurvey`].
    pub(crate) survey: Option<Survey>,
    /// Its VMs.
    pub vms: Vec<VmUsage>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    SetObjectives(Objectives),
    /// Comes with the descriptors of the memory, then the userfaultfd, pidfd and pagemap, then any
    /// discard gate, any heritage, and then those of [`Self::Share`].
    Attach {
        name: String,
        regions: Vec<Region>,
        options: VmOptions,
        back_ends: Vec<Vec<Region>>,
        /// The host and the VMM allow huge pages.
        huge_pages: bool,
        has_heritage: bool,
    },
    /// Comes with the socket that the VM's memory is to be copied to.
    Copy {
        name: String,
        may_pin: bool,
    },
    /// Replaces a VM's back ends. Comes with the userfaultfd and the pagemap of each.
    Share {
        name: String,
        back_ends: Vec<Vec<Region>>,
    },
    Detach {
        name: String,
    },
    /// Answered when the visit is over.
    Visit {
        pages: u32,
    },
    Status,
    /// Comes with a listening socket.
    Linger,
    /// Comes with an eventfd. After each answer, the pager signals it once when its status has changed.
    Notify,
    TakeOver(Rung),
    Resume,
    /// The other threads have cores of their own.
    Offload,
    StartSurvey {
        name: String,
    },
    EndSurvey {
        name: String,
    },
}

/// Every request that succeeds is answered with the status after it.
pub(crate) type Reply = Result<BlockStatus, Refusal>;

#[derive(Serialize, Deserialize)]
pub(crate) struct Refusal {
    pub reason: String,
    /// No other pager would do better.
    pub damaged: bool,
}
