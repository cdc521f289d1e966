//! What the parts of a daemon share. Each kind of request has a module of its own.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Instant;

use anyhow::Result;
use bellows_api::{Event, HostStatus, Refusal, State, VmSpec, failed};
use bellows_policy::GRACE_BYTES;
use bellows_runtime::{Cores, PagerLauncher, PagerLifetime, kernel_table_bytes};
use jiff::Timestamp;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::sync::broadcast;

use crate::books::Books;
use crate::snapshots::{Arrivals, Credentials};
use crate::state::StateDir;
use crate::usage::History;

/// Events that a slow listener may fall behind by.
const EVENT_BACKLOG: usize = 1024;
/// More than the start of a VM has open at any time.
const FILES_TO_START: u64 = 64;
/// A VM's overhead covers the kernel's tables for this much of its memory.
const MEMORY_IN_OVERHEAD: u64 = 1 << 30;

/// What the operator has decided.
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
    /// What it takes other daemons to have too, unless a request says otherwise.
    pub credentials: Credentials,
    /// Gives a VM that has no kernel the default image.
    pub default_image: fn(&mut VmSpec) -> Result<()>,
}

pub struct Daemon {
    pub settings: Settings,
    /// Taken before the books.
    pub state: Mutex<StateDir>,
    pub books: Mutex<Books>,
    pub history: History,
    /// When the books were last read for the history, by both clocks. Taken before the books.
    pub metered_to: Mutex<(Instant, Timestamp)>,
    pub launcher: Arc<PagerLauncher>,
    pub upgrading: Mutex<()>,
    /// Held while a VM that has ended is put to rest. Taken before the state.
    pub settling: Mutex<()>,
    /// The VMs that advice is being gathered for.
    pub surveyed: Mutex<HashSet<String>>,
    /// The VMs that other daemons are sending.
    pub arrivals: Arrivals,
    pub events: broadcast::Sender<Event>,
    /// The threads that keep watch, which end once the books are closing.
    pub watchers: Mutex<Vec<JoinHandle<()>>>,
}

impl Daemon {
    /// A host that has sold nothing yet.
    pub fn new(settings: Settings, state: StateDir) -> Result<Arc<Self>> {
        let lifetime = match settings.stop_vms_on_exit {
            true => PagerLifetime::Parent,
            false => PagerLifetime::Adoptable(File::open(state.pager_sockets())?),
        };
        Ok(Arc::new(Self {
            history: History::open(state.usage_folder(), Timestamp::now())?,
            metered_to: Mutex::new((Instant::now(), Timestamp::now())),
            launcher: PagerLauncher::new(lifetime, settings.offload_cpus)?,
            books: Mutex::new(Books::new(settings.dram_bytes)),
            settings,
            surveyed: Mutex::default(),
            arrivals: Arrivals::default(),
            upgrading: Mutex::default(),
            settling: Mutex::default(),
            state: Mutex::new(state),
            events: broadcast::Sender::new(EVENT_BACKLOG),
            watchers: Mutex::default(),
        }))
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
            reserved_per_vm_bytes: self.reserved_per_vm(),
            vms: books.vms.len() as u64,
            blocks: books.blocks.len() as u64 - 1,
            ..books.tally
        }
    }

    /// Events from now on.
    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    pub fn reserved_per_vm(&self) -> u64 {
        self.settings.vm_overhead_bytes + GRACE_BYTES
    }

    /// What is set aside for a VM beside its purchase.
    pub fn reserve_for(&self, memory_bytes: u64) -> u64 {
        let tables = kernel_table_bytes(memory_bytes.saturating_sub(MEMORY_IN_OVERHEAD));
        self.reserved_per_vm() + tables
    }

    /// Tells listeners of a VM's state, if that has changed since they last heard.
    pub fn announce_state(&self, books: &mut Books, name: &str) {
        let Some(entry) = books.vms.get_mut(name).filter(|it| it.is_settled()) else {
            return;
        };
        if entry.state() != entry.announced {
            let status = entry.status();
            entry.announced = status.state;
            books.tally.vm_failures += u64::from(status.state == State::Failed);
            self.announce(Event::VmState {
                vm: name.to_owned(),
                state: status.state,
                reason: status.reason,
            });
        }
    }

    pub fn announce(&self, event: Event) {
        // This fails only when nobody is listening.
        let _ = self.events.send(event);
    }
}

/// Without descriptors any step can fail, and seem to be the request's fault.
pub fn unless_out_of_files(refusal: Refusal) -> Refusal {
    let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((u64::MAX, 0));
    let open = match fs::read_dir("/proc/self/fd") {
        Ok(entries) => entries.count() as u64,
        Err(error) if error.raw_os_error() == Some(Errno::EMFILE as i32) => limit,
        Err(_) => return refusal,
    };
    match refusal {
        Refusal::Invalid(..) | Refusal::Failed(_)
            if open > limit.saturating_sub(FILES_TO_START) =>
        {
            failed(format_args!(
                "the daemon is at its limit of {limit} open files; raise LimitNOFILE or \
                 `ulimit -n` ({refusal})"
            ))
        }
        refusal => refusal,
    }
}
