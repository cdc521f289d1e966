//! The thread that talks to a block's pager, and replaces it when it dies.

use std::collections::{HashMap, HashSet};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bellows_pager::{BackEnd, BlockStatus, Error, Pager, VmUsage};
use bellows_policy::{CrashLoop, Death, Objectives};
use bellows_process::cgroup::Cgroup;
use parking_lot::Mutex;

use super::figures::{Earlier, carry_over};
use super::launcher::{PagerLauncher, Program};
use super::shared::{Member, Shared, heap_bytes, vm_of};
use crate::bell::{self, Bell};
use crate::footprint::Footprint;

/// The least time between two readings of a pager's status, unless an order comes.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// The most, for a pager that has no news.
const HEARTBEAT: Duration = Duration::from_secs(10);
const OVERHEAD_INTERVAL: Duration = Duration::from_millis(500);
/// How often a running VM that the pager has refused is offered again.
const OFFER_INTERVAL: Duration = Duration::from_secs(1);

pub enum Order {
    Attach(Member),
    /// The sender is dropped once the pager has the new mapping.
    Remap(String, Sender<()>),
    /// A VM with all its banks, or one bank.
    Detach(String),
    /// A bank whose counters stay with its VM. The sender is dropped once the pager has let go.
    Retire(String, Sender<()>),
    /// The sender is dropped once the pager knows where these map the bank.
    Share(String, Vec<Arc<BackEnd>>, Sender<()>),
    /// The sender hears whether that much of the purchase is free, and will stay so.
    SetAside(u64, Sender<bool>),
    /// The sender is dropped once the figures are fresh.
    Refresh(Sender<()>),
    /// The sender gets the CPU time that the visit took.
    Visit(u32, Sender<Duration>),
    Upgrade(Program, Sender<Result<()>>),
    /// Dropped if there is no pager.
    Ask(Box<dyn FnOnce(&mut Pager) + Send>),
}

/// Why a VM is attached.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// Its VMM has just mapped its RAM, and waits. A refusal ends it.
    Mapped,
    /// It is running, and only damage ends it. After any other refusal it waits.
    TakeOver,
}

pub struct PagerSupervisor {
    launcher: Arc<PagerLauncher>,
    cgroup: Option<Arc<Cgroup>>,
    shared: Arc<Mutex<Shared>>,
    /// Absent between two pagers.
    pager: Option<Pager>,
    /// The pager rings it when its status has changed.
    bell: Bell,
    objectives: Objectives,
    /// The DRAM that refused VMs hold. The pager was last told the objectives less that.
    withheld_bytes: u64,
    /// Withheld too, for the tables of banks that are about to be attached.
    set_aside_bytes: u64,
    /// And for the heap of those that are.
    heap_bytes: u64,
    offered_at: Instant,
    members: HashMap<String, Member>,
    /// Those that the pager has. Any other was refused, is in the middle of a reboot, or has gone.
    attached: HashSet<String>,
    /// Remaps to confirm when a pager is known to have all members.
    remaps: Vec<Sender<()>>,
    earlier: Earlier,
    measured_at: Option<Instant>,
    serving_since: Option<Instant>,
    deaths: CrashLoop,
    retry_at: Instant,
}

impl PagerSupervisor {
    /// A supervisor with no pager yet.
    pub fn new(
        launcher: Arc<PagerLauncher>,
        objectives: Objectives,
        cgroup: Option<Arc<Cgroup>>,
        shared: Arc<Mutex<Shared>>,
    ) -> Result<Self> {
        Ok(Self {
            launcher,
            cgroup,
            shared,
            pager: None,
            bell: Bell::new()?,
            objectives,
            withheld_bytes: 0,
            set_aside_bytes: 0,
            heap_bytes: 0,
            offered_at: Instant::now(),
            members: HashMap::new(),
            attached: HashSet::new(),
            remaps: Vec::new(),
            earlier: Earlier::default(),
            measured_at: None,
            serving_since: None,
            deaths: CrashLoop::default(),
            retry_at: Instant::now(),
        })
    }

    /// Starts a pager of the present program, which takes over all members.
    pub fn start_pager(&mut self) -> Result<()> {
        let pager = self.spawn(&self.launcher.program())?;
        self.take_over(pager)
    }

    /// Takes on running VMs, and their pager if it is still fit. If not, the thread replaces it.
    pub fn adopt(&mut self, members: Vec<Member>) {
        let named = members.into_iter().map(|vm| (vm.name.clone(), vm));
        self.members.extend(named);
        if let Err(error) = self.adopt_pager() {
            let reason = format!("its pager could not be adopted: {error:#}");
            tracing::warn!(vms = ?self.members.keys(), reason, "replacing a pager");
            self.shared.lock().last_death = Some(reason);
            self.drop_pager();
        }
    }

    fn adopt_pager(&mut self) -> Result<()> {
        let mut holders = self.members.values().map(|vm| vm.memory.pager());
        let holder = holders.find_map(Result::transpose).context("no pager")??;
        let mut pager = self.launcher.adopt(holder)?;
        let status = pager.status()?;
        pager.take_over(status.rung)?;
        self.shared.lock().summary.rung = status.rung;
        for vm in status.vms {
            if self.members.contains_key(&vm.name) {
                self.attached.insert(vm.name);
            } else {
                pager.detach(&vm.name)?;
            }
        }
        self.complete(pager)
    }

    /// `doorbell` rings after each order, and when the last sender has gone.
    pub(crate) fn run(mut self, inbox: &Receiver<Order>, doorbell: &Bell) {
        loop {
            let (mut order, mut is_news) = (inbox.try_recv(), true);
            if matches!(order, Err(TryRecvError::Empty)) {
                is_news = self.await_news(doorbell);
                order = inbox.try_recv();
            }
            if matches!(order, Err(TryRecvError::Disconnected)) {
                return self.drop_pager();
            }
            if let Err(error) = self.obey(order.ok()) {
                self.record_death(&error);
            }
            let lived = self.serving_since.map(|since| since.elapsed());
            let verdict = self.deaths.verdict(lived.unwrap_or_default());
            let mut shared = self.shared.lock();
            let last = shared.last_death.as_deref().unwrap_or_default();
            shared.trouble =
                verdict.map(|count| format!("{count} pagers in a row have died; last, {last}"));
            if is_news {
                shared.ring_listeners();
                self.launcher.news.tell();
            }
        }
    }

    /// Waits for an order, the pager's death or its news. False if only a heartbeat is due.
    fn await_news(&self, doorbell: &Bell) -> bool {
        let Some(pager) = &self.pager else {
            let wait = self.retry_at.saturating_duration_since(Instant::now());
            bell::wait([doorbell.as_fd()], wait);
            doorbell.take();
            return true;
        };
        let urgent = [doorbell.as_fd(), pager.process().as_fd()];
        // These end with time, and not with any event.
        let is_unsettled = self.withheld_bytes > 0 || self.shared.lock().trouble.is_some();
        let (since, all) = (
            Instant::now(),
            urgent.into_iter().chain([self.bell.as_fd()]),
        );
        let is_news = is_unsettled || bell::wait(all, HEARTBEAT);
        // A busy pager always has news.
        bell::wait(urgent, POLL_INTERVAL.saturating_sub(since.elapsed()));
        doorbell.take();
        is_news
    }

    /// Carries out an order and updates the figures. An error means that the pager is of no use.
    fn obey(&mut self, order: Option<Order>) -> Result<()> {
        let wanted = self.shared.lock().objectives;
        if let Some(objectives) = wanted.filter(|wanted| *wanted != self.objectives) {
            self.objectives = objectives;
            self.send_objectives()?;
        }
        // Those who wait for an order's end are released when this returns.
        let (mut _waiter, mut leaving) = (None, Vec::new());
        match order {
            Some(Order::Attach(member)) => {
                let name = member.name.clone();
                self.members.insert(name.clone(), member);
                self.attach(&name, Occasion::Mapped)?;
            }
            Some(Order::Remap(name, pending)) => {
                self.remaps.push(pending);
                self.earlier.keep(&name, &self.shared.lock());
                self.detach(&name)?;
                self.attach(&name, Occasion::Mapped)?;
            }
            Some(Order::Detach(name)) => {
                let shared = &mut *self.shared.lock();
                shared.peaks.remove(&name);
                shared.concerns.remove(&name);
                shared.back_ends.remove(&name);
                shared.reboots.remove(&name);
                let known = self.members.keys().chain(shared.vms.keys());
                let banks = known.filter(|bank| **bank == name || vm_of(bank) == name);
                leaving.extend(banks.cloned());
                leaving.iter().for_each(|bank| _ = shared.vms.remove(bank));
            }
            Some(Order::Retire(name, pending)) => {
                _waiter = Some(pending);
                if let Some(Ok(usage)) = self.shared.lock().vms.get_mut(&name) {
                    *usage = carry_over(usage, VmUsage::default());
                }
                leaving.push(name);
            }
            Some(Order::Share(name, back_ends, pending)) => {
                _waiter = Some(pending);
                self.share(&name, back_ends)?;
            }
            Some(Order::SetAside(bytes, report)) => {
                if std::mem::replace(&mut self.set_aside_bytes, bytes) != bytes {
                    self.send_objectives()?;
                }
                let status = self.pager.as_mut().map(Pager::status).transpose()?;
                let _ = report.send(status.is_some_and(|status| status.overdraft_bytes == 0));
            }
            Some(Order::Refresh(pending)) => _waiter = Some(pending),
            Some(Order::Visit(pages, report)) => {
                if let Some(pager) = &mut self.pager {
                    let status = pager.visit(pages)?;
                    let cpu = status.visit_cpu;
                    self.record(status);
                    // The ring may have stopped waiting.
                    let _ = report.send(cpu);
                    return Ok(());
                }
            }
            Some(Order::Upgrade(program, report)) => {
                let _ = report.send(self.upgrade(&program));
            }
            // If the pager dies over it, the poll below finds that.
            Some(Order::Ask(question)) => _ = self.pager.as_mut().map(question),
            None => {}
        }
        self.remove(&leaving)?;
        if self.pager.is_none() && Instant::now() >= self.retry_at && !self.shared.lock().closing {
            self.retry_at = Instant::now() + POLL_INTERVAL;
            self.shared.lock().summary.pager_restarts += 1;
            self.start_pager()?;
        }
        if self.withheld_bytes > 0 && self.offered_at.elapsed() >= OFFER_INTERVAL {
            self.offer_again()?;
        }
        self.poll()
    }

    /// They are gone for the next pager too, if this one dies over it.
    fn remove(&mut self, banks: &[String]) -> Result<()> {
        for name in banks {
            self.shared.lock().refusals.remove(name);
            self.members.remove(name);
            self.earlier.forget(name);
        }
        banks.iter().try_for_each(|name| self.detach(name))?;
        match banks.iter().any(|name| vm_of(name) != name) {
            true => self.send_objectives(),
            false => Ok(()),
        }
    }

    /// A pager that cannot be told is replaced, and the next hears of them with the bank.
    fn share(&mut self, name: &str, back_ends: Vec<Arc<BackEnd>>) -> Result<()> {
        if let Some(member) = self.members.get_mut(name) {
            member.back_ends = back_ends;
            if let Some(pager) = self.pager.as_mut().filter(|_| self.attached.contains(name)) {
                pager.share(name, &member.memory, &member.back_ends)?;
            }
        }
        Ok(())
    }

    /// If the new pager cannot start, the old one stays. If it cannot take over, it is replaced.
    fn upgrade(&mut self, program: &Program) -> Result<()> {
        let pager = self.spawn(program)?;
        if let Some(vm) = self.members.values().find(|vm| vm.options.direct_io) {
            (pager.pin_test()).with_context(|| format!("{:?} may use direct I/O", vm.name))?;
        }
        let refused_before = self.shared.lock().refusals.clone();
        let taken = self.take_over(pager).and_then(|()| {
            let shared = self.shared.lock();
            match (shared.refusals.iter()).find(|(name, _)| !refused_before.contains_key(*name)) {
                Some((name, why)) => bail!("{name:?}: {why}"),
                None => Ok(()),
            }
        });
        taken.inspect_err(|error| self.record_death(error))
    }

    fn spawn(&self, program: &Program) -> Result<Pager> {
        // A block in mid-shrink keeps its overdraft, by starting from what it held.
        let mut objectives = self.objectives;
        objectives.dram_bytes = objectives.dram_bytes.max(self.shared.lock().held_bytes);
        program.spawn(objectives, self.cgroup.as_deref())
    }

    fn take_over(&mut self, mut pager: Pager) -> Result<()> {
        self.drop_pager();
        for member in self.members.values() {
            if let Some((_, stray)) = member.memory.pager()? {
                stray.kill();
            }
        }
        let rung = self.shared.lock().summary.rung;
        let ready =
            (self.launcher.let_linger(&mut pager)).and_then(|()| Ok(pager.take_over(rung)?));
        ready.inspect_err(|_| self.launcher.forget(pager.pid()))?;
        self.complete(pager)
    }

    /// Gives a pager that is taking over the members that it lacks, and lets it go on.
    fn complete(&mut self, pager: Pager) -> Result<()> {
        self.shared.lock().pager = pager.process().try_clone().ok();
        self.shared.lock().no_pin_test = pager.pin_test().err().map(|why| why.to_string());
        self.pager = Some(pager);
        let lacking = (self.members.keys()).filter(|name| !self.attached.contains(*name));
        let lacking: Vec<_> = lacking.map(|it| (it.clone(), self.dram_of(it))).collect();
        let mut unattached_bytes: u64 = lacking.iter().map(|(_, bytes)| bytes).sum();
        for (name, bytes) in lacking {
            if let Some(member) = self.members.get_mut(&name) {
                member.options.unattached_bytes = unattached_bytes - bytes;
            }
            self.attach(&name, Occasion::TakeOver)?;
            unattached_bytes -= bytes * u64::from(self.attached.contains(&name));
        }
        self.send_objectives()?;
        if let Some(pager) = &mut self.pager {
            pager.resume()?;
            self.launcher.offload(pager)?;
            pager.notify(self.bell.as_fd())?;
            self.shared.lock().summary.pager_pid = pager.pid();
        }
        self.serving_since = Some(Instant::now());
        self.poll()
    }

    /// A VM's DRAM, which cannot grow while it has no pager.
    fn dram_of(&self, name: &str) -> u64 {
        let held = self.members.get(name).map(|vm| vm.memory.attached_bytes());
        held.and_then(Result::ok).unwrap_or(0)
    }

    fn send_objectives(&mut self) -> Result<()> {
        let refused: Vec<_> = self.shared.lock().refusals.keys().cloned().collect();
        self.withheld_bytes = refused.iter().map(|name| self.dram_of(name)).sum();
        let further = self
            .members
            .values()
            .filter(|it| vm_of(&it.name) != it.name);
        let sizes = further.map(|bank| Ok(heap_bytes(bank.memory.ram().metadata()?.len())));
        self.heap_bytes = sizes.sum::<Result<_>>()?;
        let kept_bytes = self.withheld_bytes + self.set_aside_bytes + self.heap_bytes;
        let objectives = Objectives {
            dram_bytes: self.objectives.dram_bytes.saturating_sub(kept_bytes),
            ..self.objectives
        };
        (self.pager.as_mut()).map_or(Ok(()), |pager| Ok(pager.set_objectives(objectives)?))
    }

    fn offer_again(&mut self) -> Result<()> {
        self.offered_at = Instant::now();
        let refused: Vec<_> = self.shared.lock().refusals.keys().cloned().collect();
        for name in refused {
            self.attach(&name, Occasion::TakeOver)?;
        }
        self.send_objectives()
    }

    fn record_death(&mut self, error: &anyhow::Error) {
        let death = match error.downcast_ref() {
            Some(Error::Lost { death, .. }) => *death,
            _ => Death::Crashed,
        };
        let lived = self.serving_since.map(|since| since.elapsed());
        self.deaths.record(death, lived.unwrap_or_default());
        let reason = format!("{error:#}");
        let mut shared = self.shared.lock();
        // A loop of deaths is logged once for each way of dying.
        let is_news = shared.trouble.is_none() || shared.last_death.as_ref() != Some(&reason);
        if is_news && !shared.closing {
            let pid = self.pager.as_ref().map(Pager::pid);
            tracing::warn!(pid, vms = ?self.members.keys(), reason, "a pager died");
        }
        shared.last_death = Some(reason);
        drop(shared);
        self.drop_pager();
    }

    fn drop_pager(&mut self) {
        self.attached.clear();
        self.serving_since = None;
        if let Some(pager) = self.pager.take() {
            self.launcher.forget(pager.pid());
            self.earlier.keep_all(&self.shared.lock());
        }
    }

    fn attach(&mut self, name: &str, occasion: Occasion) -> Result<()> {
        let (Some(pager), Some(member)) = (&mut self.pager, self.members.get(name)) else {
            return Ok(());
        };
        let (memory, space) = (&member.memory, &member.address_space);
        let outcome = pager.attach_shared(name, memory, space, &member.back_ends, member.options);
        let refusal = match outcome {
            Ok(()) => {
                self.attached.insert(name.to_owned());
                None
            }
            Err(error @ Error::Lost { .. }) => return Err(error.into()),
            Err(error) if occasion == Occasion::Mapped || matches!(error, Error::Damaged(_)) => {
                self.members.remove(name);
                let refusal = Err(error.to_string());
                self.shared.lock().vms.insert(name.to_owned(), refusal);
                None
            }
            Err(_) if member.address_space.has_let_go_of(&member.memory) => None,
            Err(error) => Some(format!("the pager cannot take it over: {error}")),
        };
        let refusals = &mut self.shared.lock().refusals;
        match refusal {
            Some(refusal) => refusals.insert(name.to_owned(), refusal),
            None => refusals.remove(name),
        };
        Ok(())
    }

    fn detach(&mut self, name: &str) -> Result<()> {
        match &mut self.pager {
            Some(pager) if self.attached.remove(name) => Ok(pager.detach(name)?),
            _ => Ok(()),
        }
    }

    fn poll(&mut self) -> Result<()> {
        let Some(pager) = &mut self.pager else {
            return Ok(());
        };
        self.bell.take();
        let (pid, status) = (pager.pid(), pager.status()?);
        if (self.measured_at).is_none_or(|at| at.elapsed() >= OVERHEAD_INTERVAL) {
            self.measured_at = Some(Instant::now());
            // Staging buffers are the pager's own memory, but are already counted as used.
            let staging: u64 = status.vms.iter().map(|vm| vm.staging_bytes).sum();
            if let Some((pager, own)) = Footprint::of(pid).zip(Footprint::of(std::process::id())) {
                // The host has one copy of the program that both run.
                let common = own.private + own.code.max(pager.code);
                let all_vms = self.launcher.running_vms.load(Ordering::Relaxed).max(1);
                let vms = (status.vms.iter()).filter(|bank| vm_of(&bank.name) == bank.name);
                self.shared.lock().summary.overhead_bytes = common / all_vms
                    + pager.private.saturating_sub(staging) / vms.count().max(1) as u64;
            }
        }
        self.record(status);
        self.remaps.clear();
        Ok(())
    }

    fn record(&mut self, status: BlockStatus) {
        let mut shared = self.shared.lock();
        if shared.objectives == Some(self.objectives) {
            // A pager that took over in mid-shrink may know of no overdraft, only of what is used.
            let overdraft = status
                .overdraft_bytes
                .saturating_sub(self.set_aside_bytes + self.heap_bytes);
            let ceiling = self.objectives.dram_bytes + overdraft;
            let used = status.used_bytes + self.withheld_bytes;
            shared.held_bytes = ceiling.max(used.saturating_sub(status.grace_bytes));
        }
        self.earlier.record(status, &mut shared);
    }
}
