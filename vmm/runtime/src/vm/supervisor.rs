//! The loop that ties a VMM to its pager: start, balloon, pause, and the verdict at the end.
//!
//! A tick reads the block's cached status and polls a monitor that never blocks, so neither a
//! stalled VMM nor a stalled pager can hold up the status or a stop.

use std::fs::File;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bellows_api::{State, VmStatus};
use bellows_drivers::{EXIT_TIMEOUT, Fatal, GuestEnd, Monitor, Observation, Process, Wanted};
use bellows_pager::{GuestMemory, VmUsage};
use bellows_policy::{BalloonController, BalloonReport, Hindrance};

use super::agent::Agent;
use super::console::Console;
use super::host_cache::HostCache;
use super::pace::{Pace, TICK, Then, Wishes};
use super::run_state::{self, RunState, RunStateFile};
use super::status::{
    BETWEEN_BOOTS, POWERED_OFF, StatusReader, kernel_table_bytes, record_block, record_usage,
};
use super::vhost_user::Review;
use crate::block::handle::Block;
use crate::block::shared::Member;
use crate::footprint::Footprint;

const STARTING_TICK: Duration = Duration::from_millis(10);
/// While a guest waits to be saved, or to go on from its snapshot.
const HURRIED_TICK: Duration = Duration::from_millis(1);
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How often the overhead of a VMM at rest is measured.
const MEASURE_AT_REST: Duration = Duration::from_secs(10);
/// A request that has waited this long is mentioned in the status.
const SLOW_REPLY: Duration = Duration::from_secs(5);
/// How long the status tells of an error of the monitor.
const MONITOR_ERROR_SHOWN: Duration = Duration::from_secs(2);
/// A reboot this close to a panic message on the console was caused by that panic.
const PANIC_WINDOW: Duration = Duration::from_secs(5);
/// A guest that reboots this often within `START_TIMEOUT`, in silence, cannot boot.
const BOOT_LOOP_REBOOTS: u64 = 5;
/// A guest that says that it has halted, and then does nothing for this long, has.
const HALT_SILENCE: Duration = Duration::from_secs(1);
/// A guest that is still booting misses a press of its power button.
const PRESS_EVERY: Duration = Duration::from_secs(5);

pub const PAUSED_ON_REQUEST: &str = "paused on request";
const SHUT_DOWN_ON_REQUEST: &str = "the guest shut down on request";
const BEING_SAVED: &str = "it is being saved";
const SLOW_TO_RESUME: &str =
    "its VMM has yet to resume it; another VM may be using one of its disks";
const PAUSED_BY_OWNER: &str = "its own monitor has paused it, or has yet to start it";

/// The supervisor's handles on a VM.
pub struct Parts {
    pub process: Process,
    pub monitor: Box<dyn Monitor>,
    pub run_state: RunStateFile,
    pub console: Arc<Console>,
    pub agent: Agent,
    pub host_cache: HostCache,
    /// Why it is held from the start.
    pub hold: Option<String>,
    /// The snapshot that it was restored from.
    pub ancestor: Option<File>,
}

impl Parts {
    pub fn ancestor_of(memory: &GuestMemory) -> std::io::Result<Option<File>> {
        let snapshot = memory
            .heritage()
            .map(|[snapshot, _]| snapshot.try_clone_to_owned());
        Ok(snapshot.transpose()?.map(File::from))
    }
}

pub struct Supervisor {
    process: Process,
    monitor: Box<dyn Monitor>,
    /// What the monitor said last, and its latest error.
    seen: Observation,
    monitor_error: Option<(String, Instant)>,
    /// How many of the VMM's mappings the process has taken note of.
    mappings_noted: u64,
    /// An earlier supervisor had the VM, and may have read all that its guest has printed.
    adopted: bool,
    /// Its VMM has yet to load the state that it is restored from.
    is_restoring: bool,
    block: Arc<Block>,
    /// Handed to the block once the VMM has mapped its RAM.
    member: Option<Member>,
    /// Hangs up when the pager has followed the VMM's latest mapping.
    remap: Option<Receiver<()>>,
    console: Arc<Console>,
    agent: Agent,
    host_cache: HostCache,
    vhost_user: Review,
    balloon: BalloonController,
    wanted: Wanted,
    run_state: RunStateFile,
    rebooted_at: Option<Instant>,
    /// When it took over, and how many reboots its monitor knows nothing of.
    since: Instant,
    earlier_reboots: u64,
    pressed_at: Option<Instant>,
    /// When the guest was last seen to stand still.
    stood_at: Option<Instant>,
    /// When it was last wanted running after it had not been.
    let_go_at: Instant,
    status: VmStatus,
    published: StatusReader,
    wishes: Arc<Wishes>,
    pace: Pace,
    /// Its block wants none of its memory.
    is_unpressed: bool,
    measured_at: Option<Instant>,
}

impl Supervisor {
    pub fn new(
        mut parts: Parts,
        block: Arc<Block>,
        member: Option<Member>,
        published: StatusReader,
        wishes: Arc<Wishes>,
    ) -> Self {
        let (status, known) = (published.read(), parts.run_state.read());
        let (target, uptime) = (known.balloon_target_bytes, run_state::now() - known.started);
        let floor = known.balloon_floor_bytes.or((target == 0).then_some(0));
        parts.monitor.inherit_floor(floor);
        Self {
            process: parts.process,
            monitor: parts.monitor,
            seen: Observation::default(),
            monitor_error: None,
            mappings_noted: 0,
            adopted: member.is_none(),
            is_restoring: (member.as_ref()).is_some_and(|it| it.memory.heritage().is_some()),
            since: Instant::now(),
            earlier_reboots: member.as_ref().map_or(0, |_| status.reboots),
            pressed_at: None,
            block,
            member,
            remap: None,
            console: parts.console,
            agent: parts.agent,
            host_cache: parts.host_cache,
            vhost_user: Review::default(),
            balloon: BalloonController::resuming(status.memory_bytes, target, uptime),
            wanted: Wanted {
                running: status.state == State::Running,
                balloon_bytes: target,
                remaps_served: 0,
                only_listens: false,
            },
            run_state: parts.run_state,
            rebooted_at: None,
            stood_at: None,
            let_go_at: Instant::now(),
            status,
            published,
            wishes,
            pace: Pace::new(),
            is_unpressed: false,
            measured_at: None,
        }
    }

    /// Runs until the guest ends, something fails or it is stopped. The final state is published
    /// only after the VMM is gone.
    pub fn run(mut self) {
        let outcome = self.supervise();
        self.wishes.freezer.close();
        if outcome.is_ok() {
            self.block.refresh();
            if let Ok(Some(usage)) = self.block.usage(&self.status.name) {
                record_block(&mut self.status, self.block.summary());
                record_usage(&mut self.status, &usage);
            }
            self.monitor.quit();
            self.process.has_exited(EXIT_TIMEOUT);
        }
        // The VMM goes first, so that it never runs without its pager.
        self.process.kill();
        self.block.detach(&self.status.name);
        let (state, reason) = match outcome {
            Ok(_) if self.wishes.shutdown() == Some(Then::Boot) => {
                self.status.reboots += 1;
                (State::Starting, BETWEEN_BOOTS.to_owned())
            }
            Ok(reason) => (State::Stopped, reason.to_owned()),
            Err(error) => (State::Failed, format!("{error:#}")),
        };
        (self.status.state, self.status.reason) = (state, Some(reason));
        self.status.blocked = false;
        (self.status.agent_connected, self.status.guest_stall_percent) = (false, None);
        self.publish();
        self.block.tell_news();
    }

    fn supervise(&mut self) -> Result<&'static str> {
        loop {
            let vmm = self.status.vmm.unwrap_or_default();
            let end = match self.tick() {
                // How it ended is for whoever started it to judge.
                Err(_) if self.status.wrapped && self.process.has_exited(EXIT_TIMEOUT) => {
                    return Ok("its VMM has exited");
                }
                Err(_) if self.has_reset() => Some(GuestEnd::Reset),
                end => end.map_err(|error| self.process.explain(vmm, error))?,
            };
            if end == Some(GuestEnd::Reset) {
                self.check_panic(end)?;
                self.check_boot_loop(self.status.reboots + 1)?;
                self.wishes.note_reset();
                return Ok(SHUT_DOWN_ON_REQUEST);
            } else if end == Some(GuestEnd::PoweredOff) {
                return Ok(match self.wishes.shutdown() {
                    Some(_) => SHUT_DOWN_ON_REQUEST,
                    None => POWERED_OFF,
                });
            }
            self.check_panic(end)?;
            self.press_power_button();
            self.publish();
            match (self.monitor.socket(), self.status.state) {
                _ if self.is_restoring || self.wishes.freezer.is_awaited() => {
                    self.pace.keep_up(&self.wishes, HURRIED_TICK);
                }
                (_, State::Paused) if self.is_resuming() => {
                    self.pace.keep_up(&self.wishes, HURRIED_TICK);
                }
                (Some(monitor), _) if self.is_at_rest() => {
                    let sources = [monitor, self.agent.as_fd(), self.process.as_fd()];
                    self.pace.rest(&self.wishes, sources);
                }
                (_, State::Starting) => self.pace.keep_up(&self.wishes, STARTING_TICK),
                _ => self.pace.keep_up(&self.wishes, TICK),
            }
            self.wanted.only_listens = self.pace.only_listens;
            if self.wishes.is_stopped() {
                return Ok(match self.wishes.shutdown() {
                    Some(_) => "its plug was pulled, since the guest had not shut down in time",
                    None => "stopped on request",
                });
            }
        }
    }

    /// Whether the VMM has exited because its guest has reset. An adopted one has no exit status.
    fn has_reset(&mut self) -> bool {
        if !self.monitor.exits_at_reset() || !self.process.has_exited(EXIT_TIMEOUT) {
            return false;
        }
        let deadline = Instant::now() + EXIT_TIMEOUT;
        while !self.console.is_drained() && Instant::now() < deadline {
            std::thread::sleep(STARTING_TICK);
        }
        self.process.has_succeeded() || (self.adopted && self.console.tells_of_reset())
    }

    fn check_boot_loop(&self, reboots: u64) -> Result<()> {
        ensure!(
            reboots < BOOT_LOOP_REBOOTS
                || self.status.wrapped
                || self.adopted
                || self.console.has_spoken()
                || self.uptime() > START_TIMEOUT,
            "the guest reset {BOOT_LOOP_REBOOTS} times without printing anything; check that its \
             kernel and initrd fit in its memory, and that it has console=ttyS0"
        );
        Ok(())
    }

    fn press_power_button(&mut self) {
        let is_due = (self.pressed_at).is_none_or(|at| at.elapsed() >= PRESS_EVERY);
        if self.wishes.shutdown().is_some() && self.seen.running && is_due {
            self.pressed_at = Some(Instant::now());
            self.monitor.press_power_button();
        }
    }

    /// Whether the guest has just been let go, so that someone may be waiting to hear that it runs.
    fn is_resuming(&self) -> bool {
        self.wanted.running && self.let_go_at.elapsed() < TICK
    }

    /// Whether only an event can give the next tick something to do.
    fn is_at_rest(&self) -> bool {
        let (seen, status) = (&self.seen, &self.status);
        let is_settling = |since: Duration| since < PANIC_WINDOW;
        (self.is_unpressed
            && self.wishes.shutdown().is_none()
            && !self.wishes.freezer.is_freezing())
            && (status.state != State::Starting && !status.blocked)
            && (seen.running == self.wanted.running && seen.unanswered_for < TICK)
            && (status.balloon_bytes == 0 && status.balloon_target_bytes == 0)
            && (seen.reboots <= status.reboots && self.monitor_error.is_none())
            && !is_settling(self.since.elapsed())
            && !self.rebooted_at.is_some_and(|at| is_settling(at.elapsed()))
    }

    fn uptime(&self) -> Duration {
        run_state::now() - self.run_state.read().started
    }

    fn publish(&mut self) {
        self.status.uptime_seconds = self.uptime().as_secs_f64();
        if self.published.publish(&self.status) != self.status.state {
            self.block.tell_news();
        }
    }

    /// A guest that has started needs only its pager, so it outlives an error of its monitor.
    fn observe(&mut self) -> Result<Observation> {
        match self.monitor.poll(self.wanted) {
            Ok(seen) => {
                self.seen = seen;
                self.seen.reboots += self.earlier_reboots;
                (self.monitor_error).take_if(|(_, at)| at.elapsed() >= MONITOR_ERROR_SHOWN);
            }
            Err(error) if error.is::<Fatal>() || self.status.state == State::Starting => {
                return Err(error);
            }
            Err(error) => {
                let reason = format!("its VMM's monitor fails: {error:#}");
                if self.monitor_error.is_none() && !self.process.is_dying() {
                    tracing::warn!(vm = self.status.name, "{reason}");
                }
                self.monitor_error = Some((reason, Instant::now()));
            }
        }
        Ok(self.seen.clone())
    }

    fn tick(&mut self) -> Result<Option<GuestEnd>> {
        let is_freezing = self.wishes.freezer.is_freezing();
        if is_freezing {
            (self.wanted.running, self.wanted.only_listens) = (false, false);
        }
        let mut seen = self.observe()?;
        if seen.ready {
            (self.wishes.freezer).serve(&mut *self.monitor, self.wanted.running);
        }
        if seen.end.is_some() {
            return Ok(seen.end);
        } else if seen.idle_for >= HALT_SILENCE && self.console.tells_of_halt() {
            return Ok(Some(GuestEnd::PoweredOff));
        }
        ensure!(
            !self.process.has_exited(Duration::ZERO),
            "the VMM has exited"
        );
        // Its exit may be waiting for a fault.
        ensure!(
            !(self.status.blocked && self.process.is_dying()),
            "the VMM was killed while its guest was blocked"
        );
        if seen.ready && self.mappings_noted <= seen.remaps {
            self.mappings_noted = seen.remaps + 1;
            self.process.note_mapping();
        }
        if seen.is_stuck_exiting {
            self.process.terminate();
        }
        if seen.ready
            && let Some(member) = self.member.take()
        {
            self.process.check_same_program()?;
            if self.is_restoring {
                // What the VMM has touched while it started would pass for the guest's.
                member.memory.clear_ram()?;
            }
            self.block.attach(member);
        }
        ensure!(
            self.status.state != State::Starting || self.since.elapsed() < START_TIMEOUT,
            "the {} did not start within {} s",
            if seen.ready { "guest" } else { "VMM" },
            START_TIMEOUT.as_secs()
        );
        if let Some(bytes) = seen.memory_bytes {
            self.status.memory_bytes = bytes;
            self.status.kernel_table_bytes = kernel_table_bytes(bytes);
            self.balloon.resize(bytes);
        }
        // The keeper of its banks sees those that its monitor cannot.
        let noticed = self.block.take_reboots(&self.status.name);
        self.earlier_reboots += noticed;
        seen.reboots += noticed;
        if seen.reboots > self.status.reboots {
            self.status.reboots = seen.reboots;
            self.check_boot_loop(seen.reboots)?;
            self.rebooted_at = Some(Instant::now());
            self.balloon = BalloonController::new(self.status.memory_bytes);
            self.agent.forget();
        }
        // An answer could reach the guest's memory, and not its saved devices.
        if !is_freezing {
            seen.balloon = (self.agent).tick(Instant::now(), &mut self.status, seen.balloon);
        }
        if let Some(concern) = self.agent.take_concern() {
            self.block.note_concern(&self.status.name, concern);
        }
        self.turn_away_devices(&seen);
        // The verdict on a remap is in the usage, so that is read after.
        self.follow_remap(&seen);
        record_block(&mut self.status, self.block.summary());
        self.status.pager_death = self.block.last_death();
        let Some(usage) = self.block.usage(&self.status.name)? else {
            return Ok(None);
        };
        record_usage(&mut self.status, &usage);
        if let Some(failure) = &usage.failure {
            bail!("{failure}");
        }
        if self.is_restoring && usage.blocked.is_none() {
            self.is_restoring = !self.monitor.load();
            if !self.is_restoring {
                self.agent.greet();
            }
        }
        if seen.ready && !self.is_restoring {
            self.steer(&seen, &usage);
        }
        // Sends the new wishes now instead of a tick later.
        self.wanted.only_listens |= self.is_at_rest() && self.monitor.socket().is_some();
        Ok(self.observe()?.end)
    }

    fn turn_away_devices(&mut self, seen: &Observation) {
        let name = &self.status.name;
        let attached = self.block.back_ends(name);
        let refusals = self.vhost_user.next(&seen.vhost_user, attached);
        if let Some(message) = refusals.message() {
            self.block.note_concern(name, message);
        }
        (refusals.certain.iter()).for_each(|device| self.monitor.unplug(device));
    }

    fn follow_remap(&mut self, seen: &Observation) {
        if seen.remaps > self.wanted.remaps_served {
            let done = (self.remap).get_or_insert_with(|| self.block.remap(&self.status.name));
            if done.try_recv() == Err(TryRecvError::Disconnected) {
                self.remap = None;
                self.wanted.remaps_served += 1;
            }
        }
    }

    fn steer(&mut self, seen: &Observation, usage: &VmUsage) {
        let pausing = self.wishes.is_paused();
        let wrapped = self.status.wrapped;
        // A wrapped guest that is blocked only waits in its fault.
        let is_freezing = self.wishes.freezer.is_freezing();
        let hold = (self.wishes.hold()).or_else(|| is_freezing.then(|| BEING_SAVED.to_owned()));
        if !self.wanted.running {
            self.let_go_at = Instant::now();
        }
        self.wanted.running = wrapped || (usage.blocked.is_none() && !pausing && hold.is_none());
        let pause = match seen.running {
            false if hold.is_some() => hold.as_deref(),
            false if wrapped => Some(PAUSED_BY_OWNER),
            false if pausing => Some(PAUSED_ON_REQUEST),
            _ => None,
        };
        let blocked = usage.blocked.clone().or(pause.map(str::to_owned));
        if blocked.is_some() {
            self.stood_at = Some(Instant::now());
        }
        let shared = seen.shared_balloon;
        if let Some(terms) = shared {
            self.balloon.share(terms);
        }
        let decision = (self.balloon).step(self.uptime(), usage.pressure, seen.balloon);
        if !is_freezing {
            self.wanted.balloon_bytes = decision.target_bytes;
        }
        // Its page exists, so this cannot fail; and a stale record would be no reason to stop a VM.
        let _ = self.run_state.write(RunState {
            // An older Bellows' target stays known as such until the monitor can replace it.
            balloon_floor_bytes: (shared.filter(|terms| terms.deflates_on_oom.is_some()))
                .map(|terms| terms.floor_bytes)
                .or(self.run_state.read().balloon_floor_bytes),
            paused: pausing,
            reboots: self.status.reboots,
            balloon_target_bytes: decision.target_bytes,
            peak_balloon_bytes: self.status.peak_balloon_bytes,
            ..self.run_state.read()
        });

        let concern = self.concern(seen);
        self.status.balloon_reason = self.balloon_reason(decision.hindrance);
        let status = &mut self.status;
        // A blocked guest stands still in its page fault whether or not the VMM has confirmed.
        status.state = match (&blocked, status.state) {
            (Some(_), _) => State::Paused,
            (None, State::Starting | State::Paused) if !seen.running => status.state,
            (None, _) => State::Running,
        };
        // A pause keeps its reason until the vCPUs run again.
        let resuming = (status.reason.take()).filter(|_| status.state == State::Paused);
        let is_late = self.stood_at.is_some_and(|at| at.elapsed() >= SLOW_REPLY);
        let resuming = resuming.map(|reason| {
            if is_late {
                SLOW_TO_RESUME.to_owned()
            } else {
                reason
            }
        });
        status.reason = blocked.or(resuming).or(concern);
        if usage.blocked.is_some() && !status.blocked {
            // It may have more banks by now, and from here on its faults go unanswered.
            self.process.note_mapping();
        }
        status.blocked = usage.blocked.is_some();
        status.balloon_bytes = seen.balloon.size_bytes;
        status.peak_balloon_bytes = status.peak_balloon_bytes.max(status.balloon_bytes);
        let own = decision.target_bytes;
        status.balloon_target_bytes = shared.map_or(own, |terms| terms.target_bytes(own));
        status.host_cache_bytes = self.host_cache.bytes();
        self.agent.limit_cache(status, usage.pressure);
        self.is_unpressed = usage.pressure.shortfall_bytes == 0;
        if !wrapped {
            self.host_cache.note_disks_are_final();
        }
        let is_due = |at: Instant| !self.is_at_rest() || at.elapsed() >= MEASURE_AT_REST;
        if (!self.pace.only_listens && hold.is_none() && self.measured_at.is_none_or(is_due))
            && let Some(vmm) = Footprint::of(self.process.pid())
        {
            self.measured_at = Some(Instant::now());
            self.status.vmm_overhead_bytes = vmm.private + vmm.code;
        }
    }

    /// A driver that has gone silent explains any hindrance but that of the device.
    fn balloon_reason(&self, hindrance: Option<Hindrance>) -> Option<String> {
        // This is the driver's word without the agent's. No guest reports while it stands still.
        let driver = self.seen.balloon;
        let ran_for = self.stood_at.map_or(Duration::MAX, |at| at.elapsed());
        let report = BalloonReport {
            available_age: driver.available_age.min(ran_for),
            ..driver
        };
        let silent = Hindrance::SilentDriver;
        match (report.is_stale(), hindrance) {
            (false, _) => hindrance.map(|hindrance| hindrance.to_string()),
            (true, Some(device @ Hindrance::NoDeflateOnOom)) => Some(format!("{silent}; {device}")),
            (true, _) => Some(silent.to_string()),
        }
    }

    /// What is amiss with a VM that runs all the same.
    fn concern(&self, seen: &Observation) -> Option<String> {
        let status = &self.status;
        let unpageable = status.pinned_bytes + status.metadata_bytes + status.staging_bytes;
        if let Some((error, _)) = &self.monitor_error {
            Some(error.clone())
        } else if seen.unanswered_for >= SLOW_REPLY {
            let seconds = seen.unanswered_for.as_secs();
            Some(format!("the VMM has not answered for {seconds} s"))
        } else {
            (status.pinned_bytes > 0 && unpageable >= status.dram_bytes)
                .then(|| "devices have pinned all of its DRAM".to_owned())
                .or_else(|| self.block.concern(&status.name))
        }
    }

    fn check_panic(&self, end: Option<GuestEnd>) -> Result<()> {
        let just_rebooted = (self.rebooted_at).is_some_and(|at| at.elapsed() < PANIC_WINDOW);
        match self.console.panic_within(PANIC_WINDOW) {
            Some(message) if just_rebooted || end.is_some() => {
                bail!("the guest's kernel panicked: {message}")
            }
            _ if end == Some(GuestEnd::Panicked) => bail!("the guest's kernel panicked"),
            _ => Ok(()),
        }
    }
}
