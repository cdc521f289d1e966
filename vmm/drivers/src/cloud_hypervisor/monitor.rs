//! Brings Cloud Hypervisor to the wanted state. Its API blocks, so a thread makes the calls.

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use bellows_policy::SharedBalloon;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::api::{Api, Refused};
use super::gate::Gate;
use super::relay::{self, Relay};
use crate::driver::{Fatal, GuestEnd, Monitor, Observation, Wanted};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Shared {
    /// Absent until the first poll.
    wanted: Option<Wanted>,
    /// The VMM was adopted, and has not yet said how it is.
    unheard: bool,
    seen: Observation,
    /// The balloon's target is an older Bellows', although it looks like the operator's.
    is_target_ours: bool,
    presses_power_button: bool,
    /// When the calls that are under way began.
    calling_since: Option<Instant>,
    /// Why the VM could not be booted.
    failure: Option<String>,
    /// Why the latest calls failed, until a poll has said so.
    error: Option<anyhow::Error>,
}

impl Shared {
    /// The target for a balloon that is configured so, while Bellows wants `own_bytes`.
    fn balloon_target(&mut self, config: &Value, own_bytes: u64) -> u64 {
        let Some(balloon) = &mut self.seen.shared_balloon else {
            return own_bytes;
        };
        balloon.deflates_on_oom = config["deflate_on_oom"].as_bool();
        if let Some(found) = config["size"].as_u64().filter(|_| !self.is_target_ours) {
            balloon.note_target(found);
        }
        balloon.target_bytes(own_bytes)
    }
}

/// How the VMM came to be ours.
pub enum Origin {
    /// It has yet to be given this configuration.
    New(Value),
    /// It has its configuration from its command line, and boots by itself.
    Wrapped,
    /// It is running, and has rebooted this often.
    Adopted { reboots: u64 },
}

/// The guest's serial port and its agent's, which a wrapped VMM does not give us.
pub struct Ports {
    _serial: Relay,
    agent: OwnedFd,
    /// The relay to the agent's port, and the boot and terminal that it belongs to.
    agent_relay: Option<((u64, PathBuf), Relay)>,
}

impl Ports {
    pub fn new(serial: Relay, agent: OwnedFd) -> Self {
        Self {
            _serial: serial,
            agent,
            agent_relay: None,
        }
    }

    /// Each boot has a new terminal for the port. The agent is optional, so failing is harmless.
    fn follow_agent_port(&mut self, boot: u64, info: &Value) {
        let Some(path) = info["config"]["console"]["file"].as_str() else {
            return;
        };
        let port = (boot, PathBuf::from(path));
        if (self.agent_relay.as_ref()).is_none_or(|(known, _)| *known != port) {
            let relay = relay::open_terminal(&port.1)
                .and_then(|terminal| Relay::start(self.agent.try_clone()?, terminal));
            self.agent_relay = relay.ok().map(|relay| (port, relay));
        }
    }
}

pub struct CloudMonitor {
    earlier_reboots: u64,
    shared: Arc<Mutex<Shared>>,
    gate: Gate,
    /// Wakes the thread. Dropping it makes the thread shut the VMM down.
    nudge: Option<Sender<()>>,
}

impl CloudMonitor {
    pub fn start(
        api: Api,
        origin: Origin,
        gate: Gate,
        ports: Option<Ports>,
        memory_bytes: u64,
    ) -> Result<Self> {
        let shared = Arc::<Mutex<Shared>>::default();
        shared.lock().unheard = matches!(origin, Origin::Adopted { .. });
        shared.lock().seen.shared_balloon = ports.is_none().then(SharedBalloon::default);
        let (config, earlier_reboots) = match origin {
            Origin::New(config) => (Some(config), 0),
            Origin::Wrapped => (None, 0),
            Origin::Adopted { reboots } => (None, reboots),
        };
        let (nudge, nudges) = mpsc::channel();
        let mut caller = Caller {
            api,
            shared: Arc::clone(&shared),
            memory_bytes,
            ports,
            pausing: false,
        };
        thread::Builder::new()
            .name("cloud-hypervisor".into())
            .spawn(move || {
                if let Err(error) = caller.run(config.as_ref(), &nudges) {
                    caller.shared.lock().failure = Some(format!("{error:#}"));
                }
            })?;
        Ok(Self {
            earlier_reboots,
            shared,
            gate,
            nudge: Some(nudge),
        })
    }
}

impl Monitor for CloudMonitor {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        let mut shared = self.shared.lock();
        if let Some(failure) = &shared.failure {
            bail!(Fatal(failure.clone()));
        }
        // The first mapping is served once the guest is wanted running.
        let is_past_first = wanted.running || shared.seen.running || shared.unheard;
        let served = wanted.remaps_served + u64::from(is_past_first);
        let mappings = self.gate.poll(served);
        let mappings = mappings.context("cannot follow the VMM's memory mappings")?;
        shared.seen.ready = mappings > 0 && !shared.unheard;
        shared.seen.remaps = mappings.saturating_sub(1);
        shared.seen.reboots = self.earlier_reboots + shared.seen.remaps;
        let waited = shared.calling_since.map(|since| since.elapsed());
        shared.seen.unanswered_for = waited.unwrap_or_default();
        if shared.wanted.replace(wanted) != Some(wanted) {
            // A thread that has ended has said why in `failure`.
            let _ = self.nudge.as_ref().map(|nudge| nudge.send(()));
        }
        (shared.error.take()).map_or_else(|| Ok(shared.seen.clone()), Err)
    }

    fn inherit_floor(&mut self, floor_bytes: Option<u64>) {
        let mut shared = self.shared.lock();
        shared.is_target_ours = floor_bytes.is_none();
        if let Some(balloon) = &mut shared.seen.shared_balloon {
            balloon.floor_bytes = floor_bytes.unwrap_or(0);
        }
    }

    fn press_power_button(&mut self) {
        self.shared.lock().presses_power_button = true;
    }

    fn quit(&mut self) {
        self.nudge = None;
    }
}

struct Caller {
    api: Api,
    shared: Arc<Mutex<Shared>>,
    memory_bytes: u64,
    /// Absent if it is wrapped, and then only its balloon is ours to steer.
    ports: Option<Ports>,
    /// A pause has been refused. It may have stopped some vCPUs, and only one that succeeds can be
    /// undone.
    pausing: bool,
}

impl Caller {
    fn run(&mut self, config: Option<&Value>, nudges: &Receiver<()>) -> Result<()> {
        if config.is_some() {
            self.api.put("vm.create", config)?;
            self.api.put("vm.boot", None)?;
        }
        loop {
            self.shared.lock().calling_since = Some(Instant::now());
            match self.reconcile() {
                // A reboot or a power-off came between looking and asking. Look again.
                Err(error) if error.is::<Refused>() => {}
                // It closes its API on the way to an exit that must be its own.
                Err(_) if self.ports.is_none() => {}
                other => self.shared.lock().error = other.err(),
            }
            self.shared.lock().calling_since = None;
            if nudges.recv_timeout(POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Disconnected) {
                return self.api.put("vmm.shutdown", None);
            }
        }
    }

    fn reconcile(&mut self) -> Result<()> {
        let boot = self.shared.lock().seen.reboots;
        let info = self.api.get("vm.info")?;
        let (running, paused) = (info["state"] == "Running", info["state"] == "Paused");
        let wanted = {
            let mut shared = self.shared.lock();
            shared.seen.running = running;
            if !running && !paused {
                shared.seen.end = self.ports.as_ref().map(|_| GuestEnd::PoweredOff);
                shared.unheard = false;
                return Ok(());
            }
            let guest_bytes = info["memory_actual_size"].as_u64().unwrap_or(u64::MAX);
            shared.seen.balloon.size_bytes = self.memory_bytes.saturating_sub(guest_bytes);
            shared.unheard = false;
            shared.wanted
        };
        let Some(wanted) = wanted else {
            return Ok(());
        };
        let balloon = &info["config"]["balloon"];
        let target = (self.shared.lock()).balloon_target(balloon, wanted.balloon_bytes);
        if balloon["size"] != target {
            let size = json!({ "desired_balloon": target });
            self.api.put("vm.resize", Some(&size))?;
        }
        self.shared.lock().is_target_ours = false;
        let Some(ports) = &mut self.ports else {
            return Ok(());
        };
        ports.follow_agent_port(boot, &info);
        if running && (self.pausing || !wanted.running) {
            self.pausing = true;
            self.api.put("vm.pause", None)?;
        }
        self.pausing = false;
        if paused && wanted.running {
            self.api.put("vm.resume", None)?;
        }
        if running && std::mem::take(&mut self.shared.lock().presses_power_button) {
            self.api.put("vm.power-button", None)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use bellows_api::MIB;

    use super::*;

    #[test]
    fn a_wrapped_balloon_keeps_the_operators_size_and_grows_only_if_it_gives_way() {
        let mut shared = Shared::default();
        shared.seen.shared_balloon = Some(SharedBalloon::default());
        let mut target = |size: u64, deflates: bool, own: u64| {
            shared.balloon_target(
                &json!({"size": size, "deflate_on_oom": deflates}),
                own * MIB,
            )
        };
        assert_eq!(target(8 * MIB, false, 100), 8 * MIB);
        let ours = target(8 * MIB, true, 100);
        assert_eq!(ours / MIB, 99);
        assert_eq!([target(ours, true, 0), target(0, true, 0)], [8 * MIB, 0]);
    }
}
