//! Steers QEMU towards the wanted state over QMP. Of a wrapped one it steers only the balloon.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::balloon::Balloon;
use super::devices::{self, Devices};
use super::migration::Migration;
use super::qmp::Message;
use super::request::{Qmp, Request};
use super::state_file::StateFile;
use crate::driver::{Fatal, GuestEnd, Monitor, Observation, VhostUserDevice, Wanted};

/// SeaBIOS answers a reset with a second one. Resets this close together are one reboot.
const SAME_REBOOT: Duration = Duration::from_secs(1);
/// A QEMU that is on its way out, and has left a request unanswered this long, is stuck.
const SLOW_EXIT: Duration = Duration::from_secs(2);
/// Why QEMU refuses to run a guest for an instant after it has announced the end of a save.
const NOT_FINALIZED: &str = "Migration is not finalized yet";
const WRAPPED: &str = "a wrapped VM is saved through its own monitor";

pub struct QemuMonitor {
    qmp: Qmp,
    /// Someone else runs it through another monitor, and may leave it in any state.
    wrapped: bool,
    balloon: Balloon,
    devices: Devices,
    /// Absent if it is wrapped.
    migration: Option<Migration>,
    seen: Observation,
    /// What QEMU has been asked for, whether or not it has answered.
    requested_running: bool,
    /// When QEMU announced a shutdown after which it exits.
    leaving_since: Option<Instant>,
    rebooted_at: Option<Instant>,
}

/// Who started a QEMU.
pub enum Owner {
    /// A new QEMU waits for what `state` has, if that is not empty.
    Bellows {
        memory_bytes: u64,
        state: StateFile,
    },
    Operator,
}

impl QemuMonitor {
    pub fn new(socket: UnixStream, owner: Owner) -> Result<Self> {
        let mut monitor = Self::on(Qmp::new(socket)?, owner);
        (monitor.qmp).request(Request::Handshake, "qmp_capabilities", json!({}));
        Ok(monitor)
    }

    /// Carries on a conversation that an earlier daemon had.
    pub fn adopt(socket: UnixStream, owner: Owner, reboots: u64) -> Result<Self> {
        let mut monitor = Self::on(Qmp::rejoin(socket)?, owner);
        monitor.seen.reboots = reboots;
        // The last request for the balloon may never have been sent.
        monitor.balloon.target.doubt();
        // QEMU answers in order, so the balloon is known by the time that it is ready.
        monitor.balloon.ask(&mut monitor.qmp);
        if let Some(migration) = &mut monitor.migration {
            migration.inquire(&mut monitor.qmp);
        }
        (monitor.qmp).request(Request::Rejoin, "query-status", json!({}));
        Ok(monitor)
    }

    /// Its RAM is mapped, although it cannot answer yet.
    pub fn mapped(mut self) -> Self {
        self.seen.ready = true;
        self
    }

    fn on(qmp: Qmp, owner: Owner) -> Self {
        let (mut balloon, migration) = match owner {
            Owner::Bellows {
                memory_bytes,
                state,
            } => (Balloon::ours(memory_bytes), Some(Migration::new(state))),
            Owner::Operator => (Balloon::wrapped(), None),
        };
        if migration.as_ref().is_some_and(|it| !it.is_loaded()) {
            // The state brings a target of its own.
            balloon.target.doubt();
        }
        Self {
            qmp,
            wrapped: migration.is_none(),
            balloon,
            migration,
            devices: Devices::default(),
            seen: Observation::default(),
            requested_running: false,
            leaving_since: None,
            rebooted_at: None,
        }
    }

    fn on_event(&mut self, name: &str, data: &Value) -> Result<()> {
        match name {
            "RESUME" => {
                self.seen.running = true;
                self.balloon.target.on_resume();
                self.migration
                    .as_mut()
                    .map_or(Ok(()), Migration::on_resume)?;
            }
            "MIGRATION" => self.migration.iter_mut().for_each(|it| it.on_event(data)),
            // This follows a shutdown only under `-no-shutdown`.
            "STOP" => (self.seen.running, self.leaving_since) = (false, None),
            "RESET" => {
                if (self.rebooted_at).is_none_or(|at| at.elapsed() >= SAME_REBOOT) {
                    self.rebooted_at = Some(Instant::now());
                    self.seen.reboots += 1;
                }
                self.balloon.on_reset();
            }
            "SHUTDOWN" if self.wrapped => {
                // A guest that is stopped already gets no STOP, so only the reason tells.
                let reason = data["reason"].as_str();
                if self.seen.running || matches!(reason, Some("host-signal" | "host-qmp-quit")) {
                    self.leaving_since.get_or_insert_with(Instant::now);
                }
            }
            _ if self.wrapped => {}
            "GUEST_PANICKED" => self.seen.end = Some(GuestEnd::Panicked),
            "SHUTDOWN" if self.seen.end.is_none() => match data["reason"].as_str() {
                Some("guest-shutdown") => self.seen.end = Some(GuestEnd::PoweredOff),
                reason => {
                    let reason = reason.unwrap_or("no reason given");
                    bail!(Fatal(format!("QEMU shut down ({reason})")))
                }
            },
            _ => {}
        }
        Ok(())
    }

    fn on_reply(&mut self, request: &Request, value: &Value) -> Result<()> {
        match request {
            // QEMU serves commands only once it has built the machine.
            Request::Handshake => self.seen.ready = true,
            Request::Rejoin => {
                (self.seen.ready, self.seen.running) = (true, value["running"] == true);
                self.requested_running = self.seen.running;
                self.seen.end = match value["status"].as_str().filter(|_| !self.wrapped) {
                    Some("shutdown") => Some(GuestEnd::PoweredOff),
                    Some("guest-panicked") => Some(GuestEnd::Panicked),
                    _ => None,
                };
                if let Some(migration) = &mut self.migration {
                    migration.rejoin(value)?;
                }
            }
            Request::ListDevices(_) | Request::ListNetworks => {
                self.devices.on_reply(request, value);
                self.seen.vhost_user = self.devices.vhost_user();
                if *request == Request::ListDevices(devices::LAST_FOLDER) {
                    (self.balloon).follow_device(&mut self.qmp, self.devices.balloon());
                }
            }
            Request::QueryRunState if self.wrapped => self.seen.running = value["running"] == true,
            // QEMU stops the vCPUs by itself when KVM fails, and says why only here.
            Request::QueryRunState => {
                ensure!(
                    value["status"] != "internal-error",
                    Fatal("QEMU stopped on a KVM error".to_owned())
                );
            }
            _ => self.balloon.on_reply(&mut self.qmp, request, value),
        }
        Ok(())
    }

    fn ask_to_run(&mut self, running: bool) {
        let command = if running { "cont" } else { "stop" };
        if running != self.requested_running
            && self.migration.as_ref().is_some_and(|it| !it.is_moving())
            && self.qmp.request(Request::RunState, command, json!({}))
        {
            self.requested_running = running;
        }
    }

    /// Takes the next step of a save or a load.
    fn migrate(&mut self) -> Result<()> {
        if !self.seen.ready || self.seen.end.is_some() {
            return Ok(());
        }
        if self
            .migration
            .as_ref()
            .is_some_and(Migration::is_asked_to_save)
        {
            self.ask_to_run(false);
        }
        match &mut self.migration {
            Some(migration) => migration.advance(&mut self.qmp, !self.requested_running),
            None => Ok(()),
        }
    }

    fn ask_for(&mut self, wanted: Wanted) {
        self.ask_to_run(wanted.running);
        if let Some(migration) = self.migration.as_ref().filter(|it| it.holds_guest()) {
            // Any other request would lengthen a pause. A guest that stays stopped after its load
            // still has a balloon to report.
            if migration.is_loaded() && self.balloon.asked_at.is_none() {
                self.balloon.ask(&mut self.qmp);
            }
            return;
        }
        if wanted.running && !self.seen.running {
            (self.qmp).request(Request::QueryRunState, "query-status", json!({}));
        }
        if self.wrapped {
            self.devices.ask(&mut self.qmp);
        }
        self.balloon
            .steer(&mut self.qmp, wanted.balloon_bytes, self.seen.running);
    }

    fn listen(&mut self) -> Result<()> {
        while self.seen.end.is_none()
            && let Some(message) = self.qmp.receive()?
        {
            match message {
                Message::Event { name, data } => self.on_event(&name, &data)?,
                Message::Reply(request @ (Request::Survey(_) | Request::Migration(_)), answer) => {
                    if let Some(migration) = &mut self.migration {
                        migration.on_reply(&mut self.qmp, &request, answer)?;
                    }
                }
                Message::Reply(request, Ok(value)) => self.on_reply(&request, &value)?,
                Message::Reply(request, Err(why)) => {
                    // What was refused is asked for again.
                    if request == Request::RunState {
                        self.requested_running = self.seen.running;
                    } else if request.is_about_target() {
                        self.balloon.target.on_refusal(&request);
                    }
                    let is_passing = request == Request::RunState && why == NOT_FINALIZED;
                    ensure!(
                        self.wrapped || is_passing,
                        "QEMU refused {request:?}: {why}"
                    );
                }
            }
        }
        Ok(())
    }
}

impl Monitor for QemuMonitor {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        match self.listen() {
            // It closes its monitors on the way to an exit that must be its own.
            Err(_) if self.wrapped => {}
            heard => heard?,
        }
        if let Some(migration) = self.migration.as_mut().filter(|it| it.is_asked_to_save()) {
            if self.seen.end.is_some() {
                migration.give_up(anyhow!("the guest has ended"));
            } else if wanted.running {
                migration.give_up(anyhow!("the guest was resumed before it was saved"));
            }
        }
        self.migrate()?;
        if self.seen.ready && self.seen.end.is_none() && !wanted.only_listens {
            self.ask_for(wanted);
        }
        self.seen.unanswered_for = self.qmp.longest_wait();
        // A request that arrives as QEMU closes its monitors can deadlock it until the next signal.
        self.seen.is_stuck_exiting = (self.leaving_since)
            .is_some_and(|since| since.elapsed().min(self.seen.unanswered_for) >= SLOW_EXIT);
        self.seen.balloon = self.balloon.report();
        self.seen.memory_bytes = self.balloon.memory_bytes();
        self.seen.shared_balloon = self.balloon.target.shared;
        Ok(self.seen.clone())
    }

    /// A wrapped QEMU announces no device that is plugged in, and one of those may need turning away.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        (!self.wrapped).then(|| self.qmp.as_fd())
    }

    fn inherit_floor(&mut self, floor_bytes: Option<u64>) {
        let target = &mut self.balloon.target;
        match (&mut target.shared, floor_bytes) {
            (Some(shared), Some(bytes)) => shared.floor_bytes = bytes,
            (Some(_), None) => target.retract(),
            (None, _) => {}
        }
    }

    fn unplug(&mut self, device: &VhostUserDevice) {
        devices::unplug(&mut self.qmp, device);
    }

    fn prepare_save(&mut self) {
        if let Some(migration) = self.migration.as_mut().filter(|_| self.seen.ready) {
            migration.prepare(&mut self.qmp);
        }
    }

    fn save(&mut self, file: File) -> Result<()> {
        self.migration.as_mut().context(WRAPPED)?.save(file)?;
        self.migrate()
    }

    fn saved(&mut self) -> Option<Result<()>> {
        match &self.migration {
            Some(migration) => migration.saved(),
            None => Some(Err(anyhow!(WRAPPED))),
        }
    }

    fn load(&mut self) -> bool {
        self.migration.iter_mut().for_each(Migration::allow_load);
        // The next poll meets the same error, and reports it.
        self.migrate().is_ok() && self.migration.as_ref().is_none_or(Migration::is_loaded)
    }

    fn press_power_button(&mut self) {
        (self.qmp).request(Request::PowerButton, "system_powerdown", json!({}));
    }

    fn quit(&mut self) {
        self.qmp.request(Request::Quit, "quit", json!({}));
    }
}

#[cfg(test)]
mod tests;
