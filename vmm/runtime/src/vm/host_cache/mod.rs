//! The host's page cache of a VM's disks: a thread counts it, and keeps it small.
//!
//! Dropping a file's cache takes as long as the cache is large, but before Linux 6.5 counting it
//! takes as long as the file is. So the count is only reported, and the VMM's I/O times the drops.

mod census;
mod disk;
mod traffic;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use bellows_api::{MIB, VmStatus};

use self::census::Census;
use self::disk::Disk;
use self::traffic::Traffic;

/// The cache is dropped when it may have grown by this much. The rest of the 64 MiB that a VM is
/// held to is for what arrives before the next look.
const DROP_AFTER_BYTES: u64 = 20 * MIB;
/// It is also dropped this often, for pages that were being written back the last time.
const PERIOD: Duration = Duration::from_secs(1);
/// How much of the disks is counted in a period.
const COUNT_BYTES: u64 = 2048 * MIB;
/// How long a list of the disks is used, before the VMM's descriptors are gone through again.
const LIST_LASTS: Duration = Duration::from_millis(50);
/// The time between looks: while the cache grows, while it could, and with no cached disk.
const BUSY_WAIT: Duration = Duration::from_millis(5);
const QUIET_WAIT: Duration = Duration::from_millis(20);
const IDLE_WAIT: Duration = Duration::from_millis(100);
/// Less growth than this between two looks is only the chatter of the VMM's monitor.
const BUSY_BYTES: u64 = MIB;

/// A handle on the thread, which ends after it. Nothing here waits for a disk.
pub struct HostCache(Arc<Shared>);

#[derive(Default)]
struct Shared {
    bytes: AtomicU64,
    disks_are_final: AtomicBool,
}

impl HostCache {
    /// Starts to look after the disks of the VMM with this process id.
    pub fn watch(pid: u32, vm: &VmStatus) -> io::Result<Self> {
        let locks_disks = bellows_drivers::locks_disks(vm);
        let ours = Arc::<Shared>::default();
        let shared = Arc::clone(&ours);
        let thread = thread::Builder::new().name("host-cache".into());
        thread.spawn(move || keep_small(pid, locks_disks, &shared))?;
        Ok(Self(ours))
    }

    /// The latest count.
    pub fn bytes(&self) -> u64 {
        self.0.bytes.load(Ordering::Relaxed)
    }

    /// The VMM has opened all the disks that it will. If none is cached, the thread ends.
    pub fn note_disks_are_final(&self) {
        self.0.disks_are_final.store(true, Ordering::Relaxed);
    }
}

fn keep_small(pid: u32, locks_disks: bool, shared: &Arc<Shared>) {
    let (mut traffic, mut census) = (Traffic::of(pid), Census::default());
    let started = Instant::now();
    let (mut period_began, mut growth) = (started, 0);
    let (mut disks, mut listed) = (Vec::new(), started);
    while Arc::strong_count(shared) > 1 {
        let more = traffic.growth();
        growth += more;
        let period_ended = period_began.elapsed() >= PERIOD;
        if period_ended || growth >= DROP_AFTER_BYTES {
            if listed.elapsed() >= LIST_LASTS {
                let are_final = shared.disks_are_final.load(Ordering::Relaxed);
                (disks, listed) = (Disk::all_cached(pid, locks_disks), Instant::now());
                if are_final && disks.is_empty() {
                    return;
                }
            }
            if period_ended {
                (shared.bytes).store(census.advance(&disks, COUNT_BYTES), Ordering::Relaxed);
                period_began = Instant::now();
            }
            disks.iter().for_each(Disk::drop_cache);
            growth = 0;
        }
        thread::sleep(match disks.is_empty() {
            false if more >= BUSY_BYTES => BUSY_WAIT,
            // A VMM that is starting has yet to open its disks.
            true if started.elapsed() >= PERIOD => IDLE_WAIT,
            _ => QUIET_WAIT,
        });
    }
}
