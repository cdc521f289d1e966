//! The pager's thresholds and paces. They are public for its sake, and any release may change them.

use std::ops::Range;
use std::time::Duration;

use crate::units::{BATCH_BYTES, BATCH_PAGES, MIB};

/// A block whose status has not changed for this long wakes only for its audits.
pub const STILL_AFTER: Duration = Duration::from_secs(2);
/// The longest sleep until then, and so the pace of retries after a spill error.
pub const TICK: Duration = Duration::from_millis(250);
/// While events come this close together the pager polls, since waking takes longer than a fault.
pub const POLL_TIME: Duration = Duration::from_micros(80);
/// The first and the longest wait for a VMM whose remove event makes every ioctl fail.
pub const BUSY_WAITS: Range<Duration> = Duration::from_micros(20)..Duration::from_millis(5);
/// How often a pager with no supervisor looks for VMs that have ended.
pub const REAP_EVERY: Duration = Duration::from_millis(200);
/// A pager that is silent for this long is taken for dead.
pub const REPLY_TIMEOUT: Duration = Duration::from_secs(60);
/// The same for its first answer, which takes no work.
pub const GREETING_TIMEOUT: Duration = Duration::from_secs(10);
/// A shrinking block that the ring has left alone for this long goes on by itself.
pub const RING_TIMEOUT: Duration = Duration::from_secs(10);

/// What the ladder needs to work in, beside the metadata.
pub const WORKING_DRAM_BYTES: u64 = 32 * MIB;
/// A guest's least DRAM has room for the metadata of this much touched memory. A larger guest gets
/// more only while that leaves its block [`WORKING_DRAM_BYTES`].
pub const ASSURED_MEMORY_BYTES: u64 = 64 << 30;
/// With less room than this, a fault with a full window has to wait.
pub const FAULT_ROOM_BYTES: u64 = BATCH_BYTES;
/// The room that a guess needs, so that it leaves enough for a fault.
pub const GUESS_ROOM_BYTES: u64 = BATCH_BYTES + FAULT_ROOM_BYTES;

/// How long the guest has to touch a probe. Also the least time between probes.
pub const PROBE_TIME: Duration = Duration::from_millis(25);
/// Pages installed between probes, so that guesses made only to be probed add little.
pub const PROBE_SPACING: u64 = 256;
/// A window is not lent if this many of its pages left so lately that they could have stayed.
pub const LEND_RECENT_PAGES: usize = BATCH_PAGES / 4;
/// Windows that are not lent after a write to one that was. A write to a lent page is a fault.
pub const LEND_BAN_WINDOWS: u32 = 256;

/// For this long after a fault on a page by itself, the next is expected, and would wait for any step
/// of background work. So steps are short meanwhile.
pub const HURRY_TIME: Duration = Duration::from_millis(1);
/// The pages that are armed or punched in such a step. Scattered ones take a system call each.
pub const HURRIED_PAGES: usize = 8;
/// The objects that it moves in compaction.
pub const HURRIED_MOVES: usize = 32;

/// Pages armed in one step: more than a batch, so that arming keeps ahead of eviction.
pub const ARM_PAGES: usize = 4 * BATCH_PAGES;
/// Huge pages armed in one step. Each is armed as a whole.
pub const ARM_FRAMES: usize = 4;
/// Batches of candidates looked at in one step, which faults wait for.
pub const CANDIDATE_ROUNDS: usize = 4;
/// With faults waiting, this many touched candidates in a row end the search for cold ones.
pub const TOUCHED_CANDIDATES: u32 = 16384;
/// Batches that the worker holds at most: one in hand and one ready.
pub const WORKER_BATCHES: usize = 2;
/// Objects moved in one step of compaction: twice what emptying a page can take.
pub const COMPACTION_MOVES: usize = 512;
/// The first pause after a look at incompressible pages that found none that compresses.
pub const RECHECK_EVERY: Duration = Duration::from_millis(50);
/// It doubles after each such look, up to this, since each try costs the guest a fault.
pub const LONGEST_RECHECK_PAUSE: Duration = Duration::from_millis(1600);
/// There is no such pause after a batch that saved more than one part in this many.
pub const RECHECK_SAVING_SHARE: u64 = 8;
/// The pause between two tests of pinned pages, which cost microseconds a page.
pub const PIN_REVIEW_EVERY: Duration = Duration::from_millis(100);
/// The same while faults wait for the DRAM of those pages.
pub const URGENT_PIN_REVIEW_EVERY: Duration = Duration::from_millis(5);

/// The fewest and the most couriers. Even one core has use for several, since they wait for the disk.
pub const COURIERS: Range<usize> = 3..16;
/// With no more cores than this, a courier would only take one from the guest, and cost a wake-up.
pub const CORES_WITHOUT_SPARE: usize = 2;
/// Couriers' buffers, but for one, are given back after lying unused for this long.
pub const KIT_REST: Duration = Duration::from_secs(1);

/// How long a frame has been whole when it is first thought of for a huge page, and the longest pause
/// before it is thought of again.
pub const JOIN_AFTER: Range<Duration> = Duration::from_millis(500)..Duration::from_secs(64);
/// Near the limit, joining rests this many times as long as it has worked.
pub const JOIN_REST: u32 = 7;
/// The pause after the host had no huge page to give.
pub const HUGE_PAGE_RETRY: Duration = Duration::from_secs(1);
/// A first touch fills its frame if no more of that is in RAM than one window of first touches.
pub const FILL_RESIDENT_PAGES: u32 = 16;
/// Frames that are filled ahead take at most one part in this many of the DRAM, in one go.
pub const FILL_AHEAD_SHARE: u64 = 16;
/// Frames that are sampled for zeros in one step, and the pages that are read of each.
pub const BLOAT_FRAMES: usize = 32;
/// A frame is barely used if two of these are zeros.
pub const BLOAT_SAMPLES: u32 = 8;

/// Table entries searched in one step for pages to spill or bring back.
pub const SPILL_SEARCH_PAGES: u32 = 32768;
/// While spilled pages keep coming back, one batch in this many is taken from the store. Without
/// turns, a cold store would keep its DRAM while hot incompressible pages thrash.
pub const SPILL_STORE_TURN: u32 = 4;

/// Table entries searched in one step for pages that have gone cold.
pub const SWEEP_PAGES: u32 = 4096;
/// Candidates are gathered for this many clusters, to fill one even if half are duplicates.
pub const SWEEP_CLUSTERS: usize = 2;
/// The pause after the cold tier was full, or a search of the whole table found too little.
pub const SWEEP_REST: Duration = Duration::from_millis(500);
/// What each page adds to the pause after such a search, so that large guests cost no more CPU.
pub const SWEEP_REST_PER_PAGE: Duration = Duration::from_micros(2);
/// A page that has been away for this long goes into a full cluster, whether or not DRAM is short.
pub const CLUSTER_AGE: Duration = Duration::from_secs(60);
/// The same for a bale.
pub const BALE_AGE: Duration = Duration::from_secs(300);
/// A search for such pages that has found too few rests this many times as long as others do.
pub const RIPE_SWEEP_REST: u32 = 40;
/// A store with fewer pages in clusters would save less in bales than decoding them takes.
pub const BALE_WORTH_PAGES: u64 = 16384;
/// The baler rests this many times as long as it has worked.
pub const BALE_REST: u32 = 3;
/// Clusters are rewritten while more than one part in this many of the store is stale.
pub const STALE_SHARE: u64 = 64;
/// A guest is not kept waiting for a cluster that takes longer than this to encode.
pub const CLUSTER_TIMEOUT: Duration = Duration::from_secs(2);

/// How long a stream of remove events may keep background work waiting.
pub const DISCARD_SLICE: Duration = Duration::from_millis(8);
/// The silence after which background work goes on sooner.
pub const DISCARD_GAP: Duration = Duration::from_micros(150);
/// For this long after a remove event, the VMM is taken to be between a punch and the next event.
pub const DISCARD_GUESS_BAN: Duration = Duration::from_millis(1);
/// How often the count of resident pages is compared with the kernel's.
pub const AUDIT_EVERY: Duration = Duration::from_secs(1);
/// A RAM file may be this many pages smaller than that count while a remove event is on its way.
pub const AUDIT_SHORTFALL_PAGES: u32 = 2048;

/// The pager's heap for each store, beside a byte for each page: a decoder, two decoded clusters and
/// the arena's classes. The grace has room for one VM's first store only.
pub const STORE_HEAP_BYTES: u64 = 512 << 10;

/// What a vCPU waits for a fault beyond the pager's own time: the exit, and two wake-ups.
pub const ROUND_TRIP: Duration = Duration::from_micros(40);
/// About how many pages a survey evicts.
pub const SURVEY_PAGES: u32 = 2048;
/// A denser sample of a small guest would slow it, and look like a run to read-ahead.
pub const SURVEY_MIN_STRIDE: u32 = 16;
/// The density of the cold tier over that of zstd page by page: the least that was measured.
pub const COLD_TIER_PERCENT: usize = 120;

/// DRAM that is always set aside for a snapshot's compressed pages, so that the largest frame can be read.
pub const SNAPSHOT_FLOOR_BYTES: u64 = 2 << 20;
/// How much of a snapshot is read ahead at a time. A fault's own read may wait behind it.
pub const SNAPSHOT_STRIDE_BYTES: u64 = 512 << 10;
/// A clone gets one inherited page ahead for every this many in the run that it has behind it.
pub const CLONE_RUN_SHARE: usize = 4;
/// A shipment of a copy is sent once it has this much.
pub const SHIPMENT_BYTES: usize = 128 << 10;
/// A guest is not held back for a copy whose reader has taken nothing for this long.
pub const COPY_STALL: Duration = Duration::from_secs(1);
