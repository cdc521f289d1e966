//! A block, as everyone but its pager's supervisor sees it.

use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use bellows_pager::{BackEnd, Copy, Pager, VmUsage};
use bellows_policy::{Objectives, Survey};
use bellows_process::cgroup::{self, Cgroup};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::launcher::{PagerLauncher, PagerLifetime, Program};
use super::shared::{Member, Shared, Summary, vm_of};
use super::supervisor::{Order, PagerSupervisor};
use super::totals;
use crate::bell::Bell;

const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a status tells of what a keeper has refused or failed at.
const CONCERN_SHOWN: Duration = Duration::from_secs(60);

/// A running block. Dropping it ends its pager.
pub struct Block {
    shared: Arc<Mutex<Shared>>,
    orders: Option<Sender<Order>>,
    doorbell: Arc<Bell>,
    launcher: Arc<PagerLauncher>,
    supervisor: Option<JoinHandle<()>>,
    /// The cgroup, or why there is none.
    cgroup: Result<Arc<Cgroup>, String>,
}

impl Block {
    /// Starts a pager with no VMs.
    pub fn start(launcher: Arc<PagerLauncher>, objectives: Objectives) -> Result<Self> {
        Self::supervise(
            launcher,
            objectives,
            Cgroup::create(),
            PagerSupervisor::start_pager,
        )
    }

    /// Starts a pager that no daemon will adopt. That of a wrapped VM stays in this process's own
    /// cgroup, and outlives this process.
    pub(crate) fn alone(objectives: Objectives, wrapped: bool) -> Result<Self> {
        let in_place = || Err(anyhow!("the VM stays in the cgroup that it was started in"));
        let (lifetime, cgroup) = match wrapped {
            true => (PagerLifetime::Vms, in_place()),
            false => (PagerLifetime::Parent, Cgroup::create()),
        };
        let launcher = PagerLauncher::new(lifetime, None)?;
        Self::supervise(launcher, objectives, cgroup, PagerSupervisor::start_pager)
    }

    /// Takes on VMs that are running in `cgroup`, with their pager or a new one.
    pub fn adopt(
        launcher: Arc<PagerLauncher>,
        objectives: Objectives,
        cgroup: Option<&Path>,
        mut members: Vec<Member>,
    ) -> Result<Self> {
        let cgroup = cgroup.context("there was none when its VMs started");
        let cgroup = cgroup.and_then(Cgroup::adopt);
        for member in &mut members {
            member.options.swap_shielded = cgroup::cannot_swap(member.address_space.pid());
        }
        Self::supervise(launcher, objectives, cgroup, |supervisor| {
            supervisor.adopt(members);
            Ok(())
        })
    }

    fn supervise(
        launcher: Arc<PagerLauncher>,
        objectives: Objectives,
        cgroup: Result<Cgroup>,
        begin: impl FnOnce(&mut PagerSupervisor) -> Result<()>,
    ) -> Result<Self> {
        let cgroup = cgroup.map(Arc::new).map_err(|error| format!("{error:#}"));
        let (orders, inbox) = mpsc::channel();
        let mut block = Self {
            shared: Arc::default(),
            orders: Some(orders),
            doorbell: Arc::new(Bell::new()?),
            launcher: Arc::clone(&launcher),
            supervisor: None,
            cgroup,
        };
        block.set_objectives(objectives);
        let shared = Arc::clone(&block.shared);
        let mut supervisor =
            PagerSupervisor::new(launcher, objectives, block.cgroup.clone().ok(), shared)?;
        begin(&mut supervisor)?;
        let thread = thread::Builder::new().name("block".into());
        let doorbell = Arc::clone(&block.doorbell);
        block.supervisor = Some(thread.spawn(move || supervisor.run(&inbox, &doorbell))?);
        Ok(block)
    }

    /// Moves the VMs to a pager that runs `program`. They only wait meanwhile.
    pub fn upgrade(&self, program: Program) -> Result<()> {
        let (report, outcome) = mpsc::channel();
        self.order(Order::Upgrade(program, report));
        outcome.recv().context("its pager died meanwhile")?
    }

    /// Has the pager evict a sample of a VM's pages, and time their refaults.
    pub fn start_survey(&self, name: &str) -> Result<()> {
        self.ask_about_banks(name, Pager::start_survey).map(drop)
    }

    /// What the survey has found.
    pub fn end_survey(&self, name: &str) -> Result<Survey> {
        Ok(totals::merge(
            &self.ask_about_banks(name, Pager::end_survey)?,
        ))
    }

    /// Has the pager start a copy of a VM's memory.
    pub(crate) fn start_copy(&self, name: &str, may_pin: bool) -> Result<Copy> {
        let name = name.to_owned();
        self.ask(move |pager| Ok(pager.start_copy(&name, may_pin)?))
    }

    fn ask_about_banks<T: Send + 'static>(
        &self,
        vm: &str,
        question: fn(&mut Pager, &str) -> Result<T, bellows_pager::Error>,
    ) -> Result<Vec<T>> {
        let vm = vm.to_owned();
        self.ask(move |pager| {
            let banks = pager.status()?.vms.into_iter().map(|bank| bank.name);
            let further = banks.filter(|bank| vm_of(bank) == vm && *bank != vm);
            let banks = std::iter::once(vm.clone()).chain(further);
            banks.map(|bank| Ok(question(pager, &bank)?)).collect()
        })
    }

    fn ask<T: Send + 'static>(
        &self,
        question: impl FnOnce(&mut Pager) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (report, answer) = mpsc::channel();
        self.order(Order::Ask(Box::new(move |pager| {
            let _ = report.send(question(pager));
        })));
        answer.recv().context("its pager is being replaced")?
    }

    /// Changes the objectives. The pager follows within moments.
    pub fn set_objectives(&self, objectives: Objectives) {
        let mut shared = self.shared.lock();
        if shared.objectives.replace(objectives) != Some(objectives) {
            shared.summary.dram_bytes = objectives.dram_bytes;
            shared.held_bytes = shared.held_bytes.max(objectives.dram_bytes);
            self.order(Order::Refresh(mpsc::channel().0));
        }
    }

    /// The most that the block can be using, grace apart: its purchase, and what it has not yet
    /// given back of a larger one.
    pub fn held_bytes(&self) -> u64 {
        self.shared.lock().held_bytes
    }

    /// Has the pager compress up to `pages` pages for the host, and returns the CPU time that it
    /// took, unless the pager is stuck or gone.
    pub fn visit(&self, pages: u32) -> Option<Duration> {
        let (report, cpu) = mpsc::channel();
        self.order(Order::Visit(pages, report));
        cpu.recv_timeout(REFRESH_TIMEOUT).ok()
    }

    /// Has the pager take over a VM. [`Self::usage`] tells when it has.
    pub(crate) fn attach(&self, mut member: Member) {
        member.options.swap_shielded = cgroup::cannot_swap(member.address_space.pid());
        self.order(Order::Attach(member));
    }

    /// Has the pager follow a VMM that has mapped its RAM anew. The receiver hangs up when the
    /// pager has, or when [`Self::usage`] says why not.
    pub(crate) fn remap(&self, name: &str) -> Receiver<()> {
        let (pending, done) = mpsc::channel();
        self.order(Order::Remap(name.to_owned(), pending));
        done
    }

    /// The cgroup that the block's VMMs must run in, or why there is none.
    pub fn cgroup(&self) -> Result<&Cgroup, &str> {
        self.cgroup.as_deref().map_err(String::as_str)
    }

    /// Lets go of a VM whose VMM has ended.
    pub(crate) fn detach(&self, name: &str) {
        self.order(Order::Detach(name.to_owned()));
    }

    /// Returns once no pager has a bank that its VMM has unmapped.
    pub(crate) fn retire(&self, bank: String) {
        self.await_order(|pending| Order::Retire(bank, pending));
    }

    /// Returns once any pager that has a bank knows where `back_ends` map it.
    pub(crate) fn share(&self, bank: String, back_ends: Vec<Arc<BackEnd>>) {
        self.await_order(|pending| Order::Share(bank, back_ends, pending));
    }

    /// Keeps `bytes` of the purchase from the pager, in place of what was kept before, and says whether
    /// it has made do without them yet.
    pub(crate) fn set_aside(&self, bytes: u64) -> bool {
        self.await_order(|report| Order::SetAside(bytes, report)) == Some(true)
    }

    fn await_order<T>(&self, order: impl FnOnce(Sender<T>) -> Order) -> Option<T> {
        let (report, answer) = mpsc::channel();
        self.order(order(report));
        answer.recv().ok()
    }

    /// Logs what is amiss with a VM that runs all the same, and has its status say so for a while.
    pub(crate) fn note_concern(&self, vm: &str, concern: String) {
        if self.concern(vm).as_ref() != Some(&concern) {
            tracing::warn!(vm, "{concern}");
        }
        let mut shared = self.shared.lock();
        (shared.concerns).insert(vm.to_owned(), (concern, Instant::now()));
        shared.ring_listeners();
    }

    /// The latest of those, if it is recent.
    pub(crate) fn concern(&self, vm: &str) -> Option<String> {
        let (concern, at) = self.shared.lock().concerns.get(vm).cloned()?;
        (at.elapsed() < CONCERN_SHOWN).then_some(concern)
    }

    /// Says how many of a VM's back ends have been put behind a gate so far.
    pub(crate) fn note_back_ends(&self, vm: &str, count: usize) {
        self.shared.lock().back_ends.insert(vm.to_owned(), count);
    }

    /// The latest such count.
    pub(crate) fn back_ends(&self, vm: &str) -> usize {
        self.shared.lock().back_ends.get(vm).copied().unwrap_or(0)
    }

    /// Says that a VM's keeper has seen its guest reboot.
    pub(crate) fn note_reboot(&self, vm: &str) {
        *self.shared.lock().reboots.entry(vm.to_owned()).or_default() += 1;
    }

    /// How often it has since this was last asked.
    pub(crate) fn take_reboots(&self, vm: &str) -> u64 {
        self.shared.lock().reboots.remove(vm).unwrap_or(0)
    }

    /// Waits a short while for figures newer than this call.
    pub fn refresh(&self) {
        let (pending, done) = mpsc::channel();
        self.order(Order::Refresh(pending));
        let _ = done.recv_timeout(REFRESH_TIMEOUT);
    }

    /// Has `bell` rung whenever the figures may have changed.
    pub(crate) fn listen(&self, bell: &Arc<Bell>) {
        self.shared.lock().listeners.push(Arc::downgrade(bell));
    }

    /// Says that one of its VMs has changed its state.
    pub(crate) fn tell_news(&self) {
        self.launcher.news.tell();
    }

    /// The block's latest figures.
    pub fn summary(&self) -> Summary {
        self.shared.lock().summary
    }

    /// What became of the last pager that died, if one has.
    pub fn last_death(&self) -> Option<String> {
        self.shared.lock().last_death.clone()
    }

    /// Succeeds if its pager leaves pinned pages in RAM.
    pub(crate) fn pin_test(&self) -> Result<()> {
        let obstacle = self.shared.lock().no_pin_test.clone();
        obstacle.map_or(Ok(()), |why| Err(anyhow!(why)))
    }

    /// A VM's latest figures, or `None` until it is attached. An error means that it has no pager
    /// and will get none.
    pub(crate) fn usage(&self, name: &str) -> Result<Option<VmUsage>> {
        let shared = &mut *self.shared.lock();
        let mut usage = None;
        for (_, bank) in (shared.vms.iter()).filter(|(bank, _)| vm_of(bank) == name) {
            let bank = bank.as_ref().map_err(|refusal| anyhow!("{refusal}"))?;
            usage = Some(usage.map_or_else(|| bank.clone(), |total| totals::add(total, bank)));
        }
        if let Some(usage) = &mut usage {
            let peaks = shared.peaks.entry(name.to_owned()).or_default();
            *peaks = (
                peaks.0.max(usage.peak_used_bytes),
                peaks.1.max(usage.peak_spilled_bytes),
            );
            (usage.peak_used_bytes, usage.peak_spilled_bytes) = *peaks;
        }
        let mut refusals = shared.refusals.iter();
        let refusal = refusals.find_map(|(bank, why)| (vm_of(bank) == name).then_some(why));
        if let Some(trouble) = shared.trouble.as_ref().or(refusal) {
            usage.get_or_insert_default().blocked = Some(trouble.clone());
        }
        Ok(usage)
    }

    fn order(&self, order: Order) {
        // The supervisor runs for as long as there is a sender.
        let _ = self.orders.as_ref().map(|orders| orders.send(order));
        self.doorbell.ring();
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.orders = None;
        self.doorbell.ring();
        // The supervisor may be waiting on a pager that is stuck.
        let mut shared = self.shared.lock();
        shared.closing = true;
        if let Some(pager) = &shared.pager {
            pager.signal(Signal::SIGKILL);
        }
        drop(shared);
        let _ = self.supervisor.take().map(JoinHandle::join);
    }
}
