//! A purchase of DRAM and the pager that enforces it, replaced whenever it dies.
//!
//! One thread talks to the pager. Everyone else leaves it orders and reads what it last heard.

use std::collections::{HashMap, HashSet};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail, ensure};
use bellows_pager::{AddressSpace, Error, GuestMemory, Pager, VmOptions, VmUsage};
use bellows_policy::{Objectives, Rung};
use parking_lot::Mutex;

use crate::cgroup::{self, Cgroup};
use crate::host;
use crate::process::PidFd;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// The block gives up after this many pagers in a row have each died within `SHORT_LIFE`.
const MAX_SHORT_LIVES: u32 = 8;
const SHORT_LIFE: Duration = Duration::from_secs(1);

/// All that a pager needs to take a VM over.
pub struct Member {
    pub name: String,
    pub memory: Arc<GuestMemory>,
    pub address_space: AddressSpace,
    pub options: VmOptions,
}

/// The figures that a block's VMs have in common.
#[derive(Clone, Copy, Default)]
pub struct Summary {
    pub dram_bytes: u64,
    pub rung: Rung,
    pub grace_bytes: u64,
    pub compressed_memory_faults: u64,
    pub pager_pid: u32,
    pub pager_restarts: u64,
    /// The fixed cost of the pager and of this process.
    pub overhead_bytes: u64,
}

#[derive(Default)]
struct Shared {
    summary: Summary,
    /// Each attached VM's figures, or why the pager refused it.
    vms: HashMap<String, Result<VmUsage, String>>,
    /// Why there will be no more pagers.
    failure: Option<String>,
    pager: Option<PidFd>,
}

enum Order {
    Attach(Member),
    /// The sender is dropped once the pager has the new mapping.
    Remap(String, Sender<()>),
    Detach(String),
    /// The sender is dropped once the figures are fresh.
    Refresh(Sender<()>),
}

/// A running block. Dropping it ends its pager.
pub struct Block {
    shared: Arc<Mutex<Shared>>,
    orders: Option<Sender<Order>>,
    keeper: Option<JoinHandle<()>>,
    /// The cgroup, or why there is none.
    cgroup: Result<Arc<Cgroup>, String>,
}

impl Block {
    /// Starts a pager with no VMs.
    pub fn start(objectives: Objectives) -> Result<Self> {
        let shared = Arc::<Mutex<Shared>>::default();
        let cgroup = Cgroup::create()
            .map(Arc::new)
            .map_err(|error| format!("{error:#}"));
        let keeper = Keeper {
            pager: spawn_pager(objectives, cgroup.as_deref().ok(), &shared)?,
            cgroup: cgroup.clone().ok(),
            objectives,
            shared: Arc::clone(&shared),
            members: HashMap::new(),
            unmapped: HashSet::new(),
            remaps: Vec::new(),
            earlier_faults: 0,
            serving_since: Instant::now(),
            short_lives: 0,
        };
        shared.lock().summary.dram_bytes = objectives.dram_bytes;
        let (orders, inbox) = mpsc::channel();
        let keeper = thread::Builder::new()
            .name("block".into())
            .spawn(move || keeper.run(&inbox))?;
        Ok(Self {
            shared,
            orders: Some(orders),
            keeper: Some(keeper),
            cgroup,
        })
    }

    /// Has the pager take over a VM. [`Self::usage`] tells when it has.
    pub fn attach(&self, mut member: Member) {
        member.options.swap_shielded = self.cgroup.is_ok() || cgroup::own_cannot_swap();
        self.order(Order::Attach(member));
    }

    /// Has the pager follow a VMM that has mapped its RAM anew. The receiver hangs up when the
    /// pager has, or when [`Self::usage`] says why not.
    pub fn remap(&self, name: &str) -> Receiver<()> {
        let (pending, done) = mpsc::channel();
        self.order(Order::Remap(name.to_owned(), pending));
        done
    }

    /// The cgroup that the block's VMMs must run in, or why there is none.
    pub fn cgroup(&self) -> Result<&Cgroup, &str> {
        self.cgroup.as_deref().map_err(String::as_str)
    }

    /// Lets go of a VM whose VMM has ended.
    pub fn detach(&self, name: &str) {
        self.order(Order::Detach(name.to_owned()));
    }

    /// Waits a short while for figures newer than this call.
    pub fn refresh(&self) {
        let (pending, done) = mpsc::channel();
        self.order(Order::Refresh(pending));
        let _ = done.recv_timeout(REFRESH_TIMEOUT);
    }

    /// The block's latest figures.
    pub fn summary(&self) -> Summary {
        self.shared.lock().summary
    }

    /// A VM's latest figures, or `None` until it is attached. An error means that it has no pager
    /// and will get none.
    pub fn usage(&self, name: &str) -> Result<Option<VmUsage>> {
        let shared = self.shared.lock();
        if let Some(failure) = &shared.failure {
            bail!("{failure}");
        }
        shared
            .vms
            .get(name)
            .cloned()
            .transpose()
            .map_err(|refusal| anyhow!(refusal))
    }

    fn order(&self, order: Order) {
        // A keeper that has given up has said why in `failure`.
        let _ = self.orders.as_ref().map(|orders| orders.send(order));
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.orders = None;
        // The keeper may be waiting on a pager that is stuck.
        if let Some(pager) = &self.shared.lock().pager {
            pager.kill();
        }
        let _ = self.keeper.take().map(JoinHandle::join);
    }
}

fn spawn_pager(
    objectives: Objectives,
    cgroup: Option<&Cgroup>,
    shared: &Mutex<Shared>,
) -> Result<Pager> {
    let mut command = Command::new("/proc/self/exe");
    if let Some(cgroup) = cgroup {
        cgroup.admit(&mut command);
    }
    let pager = Pager::spawn(command, objectives)?;
    let pidfd = PidFd::open(pager.pid())?;
    let mut shared = shared.lock();
    shared.summary.pager_pid = pager.pid();
    shared.pager = Some(pidfd);
    Ok(pager)
}

/// Whether a VMM has said that its RAM is mapped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Mapping {
    Promised,
    Unknown,
}

struct Keeper {
    pager: Pager,
    cgroup: Option<Arc<Cgroup>>,
    /// VMs whose VMM has no mapping for a pager to take, since it is in the middle of a reboot.
    unmapped: HashSet<String>,
    /// Remaps to confirm when a pager is known to have all members.
    remaps: Vec<Sender<()>>,
    objectives: Objectives,
    shared: Arc<Mutex<Shared>>,
    /// Each VM, with its figures under earlier pagers: a new pager counts from zero.
    members: HashMap<String, (Member, VmUsage)>,
    earlier_faults: u64,
    serving_since: Instant,
    short_lives: u32,
}

impl Keeper {
    fn run(mut self, inbox: &Receiver<Order>) {
        let mut lost = None;
        loop {
            // Orders come before a replacement, so that a block that is closing starts none.
            let order = match inbox.recv_timeout(if lost.is_some() {
                Duration::ZERO
            } else {
                POLL_INTERVAL
            }) {
                Ok(order) => Some(order),
                Err(RecvTimeoutError::Timeout) => None,
                Err(RecvTimeoutError::Disconnected) => return,
            };
            if order.is_none()
                && let Some(cause) = lost.take()
                && let Err(error) = self.replace_pager(cause)
            {
                self.shared.lock().failure = Some(format!("{error:#}"));
                return;
            }
            if let Err(error) = self.obey(order) {
                lost.get_or_insert(error.into());
            }
        }
    }

    /// Carries out an order and updates the figures. An error means that the pager is gone.
    fn obey(&mut self, order: Option<Order>) -> Result<(), Error> {
        match order {
            Some(Order::Attach(member)) => {
                let name = member.name.clone();
                self.members
                    .insert(name.clone(), (member, VmUsage::default()));
                self.attach(&name, Mapping::Promised)?;
            }
            Some(Order::Remap(name, pending)) => {
                self.remaps.push(pending);
                if self.members.contains_key(&name) {
                    self.keep_counters(&name);
                    if !self.unmapped.remove(&name) {
                        self.pager.detach(&name)?;
                    }
                    self.attach(&name, Mapping::Promised)?;
                }
            }
            Some(Order::Detach(name)) => {
                self.shared.lock().vms.remove(&name);
                if self.members.remove(&name).is_some() && !self.unmapped.remove(&name) {
                    self.pager.detach(&name)?;
                }
            }
            Some(Order::Refresh(_pending)) => return self.poll(),
            None => {}
        }
        self.poll()
    }

    /// Remembers a VM's counters, before a pager starts them from zero.
    fn keep_counters(&mut self, name: &str) {
        if let (Some((_, earlier)), Some(Ok(usage))) =
            (self.members.get_mut(name), self.shared.lock().vms.get(name))
        {
            earlier.clone_from(usage);
        }
    }

    fn attach(&mut self, name: &str, mapping: Mapping) -> Result<(), Error> {
        let (
            Member {
                memory,
                address_space,
                options,
                ..
            },
            _,
        ) = &self.members[name];
        match self.pager.attach(name, memory, address_space, *options) {
            Ok(()) => {}
            Err(lost @ Error::Lost(_)) => return Err(lost),
            Err(Error::Mapping(_)) if mapping == Mapping::Unknown => {
                self.unmapped.insert(name.to_owned());
            }
            Err(refusal) => {
                self.members.remove(name);
                self.shared
                    .lock()
                    .vms
                    .insert(name.to_owned(), Err(refusal.to_string()));
            }
        }
        Ok(())
    }

    fn poll(&mut self) -> Result<(), Error> {
        let status = self.pager.status()?;
        self.remaps.clear();
        let overhead = [self.pager.pid(), std::process::id()].map(host::overhead_bytes);
        // Staging buffers are the pager's own memory, but are already counted as used.
        let staging: u64 = status.vms.iter().map(|vm| vm.staging_bytes).sum();
        let mut shared = self.shared.lock();
        let summary = &mut shared.summary;
        summary.rung = status.rung;
        summary.grace_bytes = status.grace_bytes;
        summary.compressed_memory_faults = self.earlier_faults + status.compressed_memory_faults;
        if let [Some(pager), Some(own)] = overhead {
            summary.overhead_bytes = pager.saturating_sub(staging) + own;
        }
        for usage in status.vms {
            if let Some((_, earlier)) = self.members.get(&usage.name) {
                shared
                    .vms
                    .insert(usage.name.clone(), Ok(carry_over(earlier, usage)));
            }
        }
        Ok(())
    }

    fn replace_pager(&mut self, mut cause: anyhow::Error) -> Result<()> {
        self.earlier_faults = self.shared.lock().summary.compressed_memory_faults;
        for name in self.members.keys().cloned().collect::<Vec<_>>() {
            self.keep_counters(&name);
        }
        if self.serving_since.elapsed() >= SHORT_LIFE {
            self.short_lives = 0;
        }
        loop {
            self.short_lives += 1;
            ensure!(
                self.short_lives < MAX_SHORT_LIVES,
                "the pager died {MAX_SHORT_LIVES} times in a row: {cause:#}"
            );
            match self.take_over() {
                Ok(()) => return Ok(()),
                Err(error) => cause = error,
            }
            thread::sleep(POLL_INTERVAL);
        }
    }

    fn take_over(&mut self) -> Result<()> {
        self.pager = spawn_pager(self.objectives, self.cgroup.as_deref(), &self.shared)?;
        self.shared.lock().summary.pager_restarts += 1;
        for name in self.members.keys().cloned().collect::<Vec<_>>() {
            self.unmapped.remove(&name);
            self.attach(&name, Mapping::Unknown)?;
        }
        self.serving_since = Instant::now();
        Ok(())
    }
}

/// Continues a VM's counters and peaks from where earlier pagers left them.
fn carry_over(earlier: &VmUsage, mut usage: VmUsage) -> VmUsage {
    usage.peak_used_bytes = usage.peak_used_bytes.max(earlier.peak_used_bytes);
    usage.peak_spilled_bytes = usage.peak_spilled_bytes.max(earlier.peak_spilled_bytes);
    usage.compressed_page_accesses += earlier.compressed_page_accesses;
    usage.promoted_pages += earlier.promoted_pages;
    let latency = &mut usage.fault_latency;
    latency.total_ns += earlier.fault_latency.total_ns;
    for (bucket, before) in latency
        .buckets
        .iter_mut()
        .zip(earlier.fault_latency.buckets)
    {
        *bucket += before;
    }
    usage.failure = usage.failure.or_else(|| earlier.failure.clone());
    usage
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_pager_resets_no_counter_or_peak() {
        let usage = |used, peak, accesses| {
            let mut usage = VmUsage::default();
            (usage.used_bytes, usage.peak_used_bytes) = (used, peak);
            usage.compressed_page_accesses = accesses;
            usage
        };
        let now = carry_over(&usage(70, 90, 5), usage(60, 60, 2));
        assert_eq!(
            (
                now.used_bytes,
                now.peak_used_bytes,
                now.compressed_page_accesses
            ),
            (60, 90, 7)
        );
    }
}
