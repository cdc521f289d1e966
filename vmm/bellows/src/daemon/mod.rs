//! A host with many VMs: what `bellows serve` runs, apart from HTTP.
//!
//! One lock guards the books. It is held for arithmetic only, so admission is exact and no request
//! waits on another's VMM, pager or disk. Reading methods never block beyond that lock; those that
//! create, change or delete may, and belong on a blocking thread.
//!
//! A change holds the state directory's lock from before it touches the books until its record is
//! in force, so the records never hold more than the books could grant.

mod admission;
mod adoption;
mod advice;
mod blocks;
mod reclaiming;
mod request;
mod serial;
mod terms;
mod upgrade;
mod vms;
mod watch;
mod wrapped;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fmt::Display;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::Result;
use bellows_policy::{GRACE_BYTES, Ledger};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use self::blocks::BlockEntry;
pub use self::serial::Serial;
use self::vms::VmEntry;
use crate::block::{Afterlife, Block, Nursery};
use crate::cores::Cores;
use crate::host;
use crate::model::{Event, HostStatus, IMPLICIT_BLOCK, Refusal};
use crate::state::{Records, StateDir};

/// Events that a slow listener may fall behind by.
const EVENT_BACKLOG: usize = 1024;
/// A VM's overhead covers the kernel's tables for this much of its memory.
const MEMORY_IN_OVERHEAD: u64 = 1 << 30;

/// What the operator has decided.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The DRAM to sell.
    pub dram_bytes: u64,
    /// Set aside for each VM's processes, on top of its grace.
    pub vm_overhead_bytes: u64,
    /// The share of one core that the ring may use, from 1 to 100.
    pub ring_cpu_percent: u32,
    /// The cores for background work, if any are set aside.
    pub offload_cpus: Option<Cores>,
    /// Where spill files go.
    pub spill_dir: PathBuf,
    /// Whether VMs end with the daemon, instead of waiting for the next.
    pub stop_vms_on_exit: bool,
    /// Where this program was when it started.
    pub program: PathBuf,
}

pub struct Daemon {
    settings: Settings,
    /// Taken before the books.
    state: Mutex<StateDir>,
    books: Mutex<Books>,
    nursery: Arc<Nursery>,
    upgrading: Mutex<()>,
    /// The VMs that advice is being gathered for.
    surveyed: Mutex<HashSet<String>>,
    events: broadcast::Sender<Event>,
    /// The threads of [`watch`], which end once the books are closing.
    watchers: Mutex<Vec<JoinHandle<()>>>,
}

struct Books {
    ledger: Ledger,
    blocks: HashMap<String, BlockEntry>,
    /// The blocks that have a pager. Periodic work covers these alone.
    active: HashMap<String, Arc<Block>>,
    vms: BTreeMap<String, VmEntry>,
    /// Sums over the active blocks, as of the last look.
    used_bytes: u64,
    borrowed_bytes: u64,
    reclaimed_bytes: u64,
    vm_failures: u64,
    ring_visits: u64,
    ring_cpu_seconds: f64,
    closing: bool,
}

impl Daemon {
    /// A host with the blocks and the VMs of `records`.
    pub fn start(settings: Settings, state: StateDir, records: &Records) -> Result<Arc<Self>> {
        let books = Books {
            ledger: Ledger::new(settings.dram_bytes),
            blocks: HashMap::from([(IMPLICIT_BLOCK.to_owned(), BlockEntry::default())]),
            active: HashMap::new(),
            vms: BTreeMap::new(),
            used_bytes: 0,
            borrowed_bytes: 0,
            reclaimed_bytes: 0,
            vm_failures: 0,
            ring_visits: 0,
            ring_cpu_seconds: 0.0,
            closing: false,
        };
        let afterlife = match settings.stop_vms_on_exit {
            true => Afterlife::None,
            false => Afterlife::Adoptable(File::open(state.pager_sockets())?),
        };
        let daemon = Arc::new(Self {
            nursery: Nursery::new(afterlife, settings.offload_cpus)?,
            settings,
            surveyed: Mutex::default(),
            upgrading: Mutex::default(),
            state: Mutex::new(state),
            books: Mutex::new(books),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            watchers: Mutex::default(),
        });
        daemon.carry_on(records)?;
        *daemon.watchers.lock() = watch::start(&daemon)?;
        Ok(daemon)
    }

    pub fn host(&self) -> HostStatus {
        let books = self.books.lock();
        let claimed = books.ledger.claimed();
        HostStatus {
            dram_bytes: books.ledger.dram(),
            sold_bytes: claimed.sold,
            reserved_bytes: claimed.reserved,
            returning_bytes: claimed.returning,
            unallocated_bytes: books.ledger.unallocated(),
            available_bytes: books.ledger.available(),
            borrowed_bytes: books.borrowed_bytes,
            used_bytes: books.used_bytes,
            reclaimed_bytes: books.reclaimed_bytes,
            reserved_per_vm_bytes: self.reserved_per_vm(),
            vms: books.vms.len() as u64,
            vm_failures: books.vm_failures,
            blocks: books.blocks.len() as u64 - 1,
            ring_visits: books.ring_visits,
            ring_cpu_seconds: books.ring_cpu_seconds,
        }
    }

    /// Events from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    fn reserved_per_vm(&self) -> u64 {
        self.settings.vm_overhead_bytes + GRACE_BYTES
    }

    /// What is set aside for a VM beside its purchase.
    fn reserve_for(&self, memory_bytes: u64) -> u64 {
        let tables = host::kernel_table_bytes(memory_bytes.saturating_sub(MEMORY_IN_OVERHEAD));
        self.reserved_per_vm() + tables
    }

    fn announce(&self, event: Event) {
        // This fails only when nobody is listening.
        let _ = self.events.send(event);
    }
}

fn failed(error: anyhow::Error) -> Refusal {
    Refusal::Failed(format!("{error:#}"))
}

fn invalid(field: &'static str, detail: impl Display) -> Refusal {
    Refusal::Invalid {
        field,
        detail: format!("{detail:#}"),
    }
}

/// Without descriptors any step can fail, and seem to be the request's fault.
fn unless_out_of_files(refusal: Refusal) -> Refusal {
    match (refusal, host::exhausted_file_limit()) {
        (Refusal::Invalid { detail, .. } | Refusal::Failed(detail), Some(limit)) => {
            Refusal::Failed(format!(
                "the daemon is at its limit of {limit} open files; raise LimitNOFILE or \
                 `ulimit -n` ({detail})"
            ))
        }
        (refusal, _) => refusal,
    }
}

fn conflict(field: impl Into<Option<&'static str>>, detail: impl Display) -> Refusal {
    Refusal::Conflict {
        field: field.into(),
        detail: format!("{detail:#}"),
    }
}
