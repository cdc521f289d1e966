//! Brings Cloud Hypervisor to the wanted state. Of a wrapped one it steers only the balloon.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_policy::SharedBalloon;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::gate::Gate;
use super::loading::Load;
use super::saving;
use crate::api::{Api, Refused};
use crate::caller::{BRISK, Caller, Conversation, Notes};
use crate::disk_locks::DiskLocks;
use crate::driver::{GuestEnd, Monitor, Observation, Wanted};
use crate::relay::{self, Relay};

pub const NAME: &str = "cloud-hypervisor";

/// How the VMM came to be ours.
pub enum Origin {
    /// It has yet to be given this configuration.
    New(Value),
    /// It has yet to be given a saved state.
    Restored(Load),
    /// Its owner describes it and boots it.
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
    caller: Caller,
    /// Absent where its RAM is in banks, whose keeper has the only gate.
    gate: Option<Gate>,
    /// How often it had rebooted when it was adopted.
    adopted_after: Option<u64>,
}

impl CloudMonitor {
    pub fn start(
        api: Api,
        origin: Origin,
        gate: Option<Gate>,
        own: Option<(Ports, DiskLocks)>,
    ) -> Result<Self> {
        let (ports, locks) = own.unzip();
        let adopted_after = match origin {
            Origin::Adopted { reboots } => Some(reboots),
            _ => None,
        };
        let seen = Observation {
            ready: adopted_after.is_none(),
            reboots: adopted_after.unwrap_or(0),
            shared_balloon: ports.is_none().then(SharedBalloon::default),
            ..Observation::default()
        };
        let calls = Calls {
            api,
            origin: Some(origin),
            ports,
            locks,
            pausing: false,
        };
        Ok(Self {
            caller: Caller::start(seen, calls)?,
            gate,
            adopted_after,
        })
    }
}

impl Monitor for CloudMonitor {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        let mut is_mapped = true;
        if let Some(gate) = &mut self.gate {
            let mut notes = self.caller.notes();
            // The first mapping is served once the guest is wanted running, or its state may be loaded.
            let is_served = wanted.running || notes.may_load;
            let seen = &mut notes.seen;
            let is_past_first = is_served || seen.running || self.adopted_after.is_some();
            let mappings = gate.poll(wanted.remaps_served + u64::from(is_past_first));
            let mappings = mappings.context("cannot follow the VMM's memory mappings")?;
            (is_mapped, seen.remaps) = (mappings > 0, mappings.saturating_sub(1));
            seen.reboots = self.adopted_after.unwrap_or(0) + seen.remaps;
        }
        let mut seen = self.caller.poll(wanted)?;
        seen.ready &= is_mapped;
        Ok(seen)
    }

    fn inherit_floor(&mut self, floor_bytes: Option<u64>) {
        self.caller.inherit_floor(floor_bytes);
    }

    fn save(&mut self, file: File) -> Result<()> {
        self.caller.save(file)
    }

    fn saved(&mut self) -> Option<Result<()>> {
        self.caller.saved()
    }

    fn load(&mut self) -> bool {
        self.caller.load()
    }

    fn press_power_button(&mut self) {
        self.caller.press_power_button();
    }

    fn quit(&mut self) {
        self.caller.close();
    }
}

struct Calls {
    api: Api,
    /// Until the conversation has been opened.
    origin: Option<Origin>,
    /// Both are absent if it is wrapped.
    ports: Option<Ports>,
    locks: Option<DiskLocks>,
    /// A pause has been refused. It may have stopped some vCPUs, and only one that succeeds can be
    /// undone.
    pausing: bool,
}

/// The RAM that a memory configuration has at boot, and what virtio-mem is asked to add.
fn memory_of(config: &Value) -> (u64, u64) {
    let zones = config["zones"].as_array().into_iter().flatten();
    let sum = |key| {
        zones
            .clone()
            .chain([config])
            .filter_map(|it| it[key].as_u64())
            .sum()
    };
    (sum("size"), sum("hotplugged_size"))
}

/// Notes the guest's memory and its balloon's size, which it gives only as a difference.
fn note_sizes(seen: &mut Observation, info: &Value) {
    let (base, plugged) = memory_of(&info["config"]["memory"]);
    let guest_bytes = info["memory_actual_size"].as_u64().unwrap_or(u64::MAX);
    let missing = (base + plugged).saturating_sub(guest_bytes);
    // What the guest has not taken from virtio-mem yet is missing too.
    let most = info["config"]["balloon"]["size"]
        .as_u64()
        .filter(|_| plugged > 0);
    seen.balloon.size_bytes = missing.min(most.unwrap_or(u64::MAX));
    seen.memory_bytes = Some(base + plugged);
}

/// The target for a balloon that is configured so, while Bellows wants `own_bytes`.
fn balloon_target(notes: &mut Notes, config: &Value, own_bytes: u64) -> u64 {
    let Some(balloon) = &mut notes.seen.shared_balloon else {
        return own_bytes;
    };
    balloon.deflates_on_oom = config["deflate_on_oom"].as_bool();
    if let Some(found) = config["size"].as_u64().filter(|_| !notes.is_target_ours) {
        balloon.note_target(found);
    }
    balloon.target_bytes(own_bytes)
}

impl Calls {
    /// A pause waits for the disks' requests, and stops each device's threads.
    fn save(&mut self, file: &File) -> Result<()> {
        let locks = self.locks.as_ref().context("it is wrapped")?;
        if self.api.get("/api/v1/vm.info")?["state"] == "Running" {
            self.pausing = true;
            self.api.put("/api/v1/vm.pause", None)?;
            self.pausing = false;
        }
        saving::save(&self.api, locks.pid())?.write(NAME, file)?;
        locks.flush_and_release()
    }
}

impl Conversation for Calls {
    fn open(&mut self, notes: &Mutex<Notes>) -> Result<()> {
        match (self.origin.take(), &self.locks) {
            (Some(Origin::New(config)), _) => {
                self.api.put("/api/v1/vm.create", Some(&config))?;
                self.api.put("/api/v1/vm.boot", None)?;
            }
            (Some(Origin::Restored(load)), _) => {
                load.run(&self.api)?;
                notes.lock().is_loaded = true;
            }
            (Some(Origin::Adopted { .. }), Some(locks)) => {
                // Once it answers, it has finished any save. If it does not, the next call says so.
                let _ = saving::version(&self.api);
                saving::sweep(locks.pid());
            }
            _ => {}
        }
        Ok(())
    }

    fn reconcile(&mut self, notes: &Mutex<Notes>) -> Result<Duration> {
        Notes::serve_save(notes, |file| self.save(file));
        let boot = notes.lock().seen.reboots;
        let info = match self.api.get("/api/v1/vm.info") {
            // Its owner has not described a VM yet, or has deleted it.
            Err(error) if error.is::<Refused>() && self.ports.is_none() => Value::Null,
            info => info?,
        };
        let (running, paused) = (info["state"] == "Running", info["state"] == "Paused");
        let wanted = {
            let notes = &mut *notes.lock();
            (notes.seen.ready, notes.seen.running) = (true, running);
            if !running && !paused {
                notes.seen.end = self.ports.as_ref().map(|_| GuestEnd::PoweredOff);
                return Ok(BRISK);
            }
            note_sizes(&mut notes.seen, &info);
            notes.wanted
        };
        let Some(wanted) = wanted else {
            return Ok(BRISK);
        };
        let balloon = &info["config"]["balloon"];
        let target = balloon_target(&mut notes.lock(), balloon, wanted.balloon_bytes);
        if balloon.is_object() && balloon["size"] != target {
            let size = json!({ "desired_balloon": target });
            self.api.put("/api/v1/vm.resize", Some(&size))?;
        }
        notes.lock().is_target_ours = false;
        let Some(ports) = &mut self.ports else {
            return Ok(BRISK);
        };
        ports.follow_agent_port(boot, &info);
        if running && (self.pausing || !wanted.running) {
            self.pausing = true;
            self.api.put("/api/v1/vm.pause", None)?;
        }
        self.pausing = false;
        if paused && wanted.running && self.locks.as_ref().map_or(Ok(true), DiskLocks::take)? {
            self.api.put("/api/v1/vm.resume", None)?;
            return Ok(Duration::ZERO);
        }
        if running && std::mem::take(&mut notes.lock().presses_power_button) {
            self.api.put("/api/v1/vm.power-button", None)?;
        }
        Ok(BRISK)
    }

    fn close(&mut self) {
        // One that does not answer is killed.
        let _ = self.api.put("/api/v1/vmm.shutdown", None);
    }
}

#[cfg(test)]
mod tests {
    use bellows_api::MIB;

    use super::*;

    #[test]
    fn a_wrapped_balloon_keeps_the_operators_size_and_grows_only_if_it_gives_way() {
        let mut notes = Notes::default();
        notes.seen.shared_balloon = Some(SharedBalloon::default());
        let mut target = |size: u64, deflates: bool, own: u64| {
            balloon_target(
                &mut notes,
                &json!({"size": size, "deflate_on_oom": deflates}),
                own * MIB,
            )
        };
        assert_eq!(target(8 * MIB, false, 100), 8 * MIB);
        let ours = target(8 * MIB, true, 100);
        assert_eq!(ours / MIB, 99);
        assert_eq!([target(ours, true, 0), target(0, true, 0)], [8 * MIB, 0]);
    }

    #[test]
    fn memory_that_is_yet_to_be_plugged_is_not_taken_for_the_balloon() {
        let memory =
            json!({"size": 0, "zones": [{"size": 300}, {"size": 200, "hotplugged_size": 400}]});
        let mut seen = Observation::default();
        let config = json!({"memory": memory, "balloon": {"size": 50}});
        note_sizes(
            &mut seen,
            &json!({"config": config, "memory_actual_size": 450}),
        );
        assert_eq!(
            (seen.memory_bytes, seen.balloon.size_bytes),
            (Some(900), 50)
        );
    }
}
