//! The thread that talks to a block's pager, and replaces it when it dies.

use std::collections::{HashMap, HashSet};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_pager::{BlockStatus, Error, Pager, VmUsage};
use bellows_policy::Objectives;
use parking_lot::Mutex;

use super::{Member, Order, Shared};
use crate::cgroup::Cgroup;
use crate::host;
use crate::process::PidFd;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const OVERHEAD_INTERVAL: Duration = Duration::from_millis(500);
/// The block gives up after this many pagers in a row have each died within `SHORT_LIFE`.
const MAX_SHORT_LIVES: u32 = 8;
const SHORT_LIFE: Duration = Duration::from_secs(1);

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

pub(super) struct Keeper {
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
    earlier_accesses: u64,
    measured_at: Option<Instant>,
    serving_since: Instant,
    short_lives: u32,
}

impl Keeper {
    pub fn start(
        objectives: Objectives,
        cgroup: Option<Arc<Cgroup>>,
        shared: &Arc<Mutex<Shared>>,
    ) -> Result<Self> {
        Ok(Self {
            pager: spawn_pager(objectives, cgroup.as_deref(), shared)?,
            cgroup,
            objectives,
            shared: Arc::clone(shared),
            members: HashMap::new(),
            unmapped: HashSet::new(),
            remaps: Vec::new(),
            earlier_faults: 0,
            earlier_accesses: 0,
            measured_at: None,
            serving_since: Instant::now(),
            short_lives: 0,
        })
    }

    pub fn run(mut self, inbox: &Receiver<Order>) {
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
        let wanted = self.shared.lock().objectives;
        if let Some(objectives) = wanted.filter(|wanted| *wanted != self.objectives) {
            self.objectives = objectives;
            self.pager.set_objectives(objectives)?;
        }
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
            Some(Order::Visit(pages, report)) => {
                let status = self.pager.visit(pages)?;
                let cpu = status.visit_cpu;
                self.record(status);
                // The ring may have stopped waiting.
                let _ = report.send(cpu);
                return Ok(());
            }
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
        if self
            .measured_at
            .is_none_or(|at| at.elapsed() >= OVERHEAD_INTERVAL)
        {
            self.measured_at = Some(Instant::now());
            self.measure_overhead(&status);
        }
        self.record(status);
        Ok(())
    }

    fn measure_overhead(&self, status: &BlockStatus) {
        // Staging buffers are the pager's own memory, but are already counted as used.
        let staging: u64 = status.vms.iter().map(|vm| vm.staging_bytes).sum();
        if let Some(bytes) = host::overhead_bytes(&[self.pager.pid(), std::process::id()]) {
            self.shared.lock().summary.overhead_bytes = bytes.saturating_sub(staging);
        }
    }

    fn record(&mut self, status: BlockStatus) {
        let mut shared = self.shared.lock();
        if shared.objectives == Some(self.objectives) {
            // A pager that took over in mid-shrink knows of no overdraft, only of what is used.
            let ceiling = self.objectives.dram_bytes + status.overdraft_bytes;
            shared.held_bytes = ceiling.max(status.used_bytes.saturating_sub(status.grace_bytes));
        }
        let summary = &mut shared.summary;
        summary.used_bytes = status.used_bytes;
        summary.wants_visit = status.wants_visit;
        summary.compressed_page_accesses = self.earlier_accesses + status.compressed_page_accesses;
        summary.rung = status.rung;
        summary.grace_bytes = status.grace_bytes;
        summary.compressed_memory_faults = self.earlier_faults + status.compressed_memory_faults;
        for usage in status.vms {
            if let Some((_, earlier)) = self.members.get(&usage.name) {
                shared
                    .vms
                    .insert(usage.name.clone(), Ok(carry_over(earlier, usage)));
            }
        }
    }

    fn replace_pager(&mut self, mut cause: anyhow::Error) -> Result<()> {
        let summary = self.shared.lock().summary;
        (self.earlier_faults, self.earlier_accesses) = (
            summary.compressed_memory_faults,
            summary.compressed_page_accesses,
        );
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
