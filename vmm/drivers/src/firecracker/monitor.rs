//! Brings Firecracker to the wanted state. Of a wrapped one it steers only the balloon.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_api::MIB;
use bellows_policy::{BalloonReport, PAGE_BYTES, SharedBalloon};
use bellows_process::PidFd;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use procfs_core::FromRead;
use procfs_core::process::Status;
use serde_json::{Value, json};

use super::loading::Load;
use super::saving;
use crate::api::{Api, Refused};
use crate::caller::{BRISK, Caller, Conversation, Notes};
use crate::disk_locks::DiskLocks;
use crate::driver::{Monitor, Observation, Wanted};
use crate::relay::Relay;

pub const NAME: &str = "firecracker";

/// How often it is asked while its balloon holds nothing of ours. Its log may have lines for each request.
const LEISURELY: Duration = Duration::from_secs(1);

/// How long it is left alone after it has refused a size, at first and at most. It logs each refusal as an error.
const BACK_OFF: Range<Duration> = LEISURELY..Duration::from_secs(60);

/// What there is to a Firecracker that Bellows has started.
pub struct Own {
    pid: u32,
    process: PidFd,
    /// It was left stopped, until a pager has its RAM.
    pub is_stopped: bool,
    /// It is stopped in the middle of this, if it is being restored.
    pub load: Option<Load>,
    locks: DiskLocks,
    /// It keeps this open, and needs nothing in it once the guest runs.
    pub unpacked_kernel: Option<File>,
    /// How often its vCPUs had left a CPU when that count last changed.
    switches: (Option<u64>, Instant),
    _ports: (Relay, OwnedFd),
}

impl Own {
    pub fn new(pid: u32, process: PidFd, serial: Relay, agent: OwnedFd, locks: DiskLocks) -> Self {
        Self {
            pid,
            process,
            is_stopped: false,
            load: None,
            locks,
            unpacked_kernel: None,
            switches: (None, Instant::now()),
            _ports: (serial, agent),
        }
    }

    fn save(&self, api: &Api, file: &File) -> Result<()> {
        saving::save(api, self.pid, &self.process)?.write(NAME, file)?;
        self.locks.flush_and_release()
    }

    /// See [`Observation::idle_for`].
    fn idle_for(&mut self, running: bool) -> Duration {
        let threads = fs::read_dir(format!("/proc/{}/task", self.pid))
            .into_iter()
            .flatten()
            .flatten();
        let threads = threads.filter_map(|it| Status::from_file(it.path().join("status")).ok());
        let vcpus = threads.filter(|thread| thread.name.starts_with("fc_vcpu"));
        let count = |it: Status| {
            it.voluntary_ctxt_switches
                .filter(|_| running && it.state.starts_with('S'))
        };
        let switches: Option<u64> = vcpus.map(count).sum();
        if switches.is_none() || switches != self.switches.0 {
            self.switches = (switches, Instant::now());
        }
        self.switches.1.elapsed()
    }
}

pub struct FireMonitor(Caller);

impl FireMonitor {
    /// One that is not `ready` is so once it has answered.
    pub fn start(api: Api, own: Option<Own>, ready: bool, reboots: u64) -> Result<Self> {
        let seen = Observation {
            ready,
            reboots,
            shared_balloon: own.is_none().then(SharedBalloon::default),
            ..Observation::default()
        };
        Caller::start(
            seen,
            Calls {
                api,
                own,
                known_mib: None,
                lacks_balloon: false,
                refused: None,
            },
        )
        .map(Self)
    }
}

impl Monitor for FireMonitor {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        self.0.poll(wanted)
    }

    fn inherit_floor(&mut self, floor_bytes: Option<u64>) {
        self.0.inherit_floor(floor_bytes);
    }

    fn exits_at_reset(&self) -> bool {
        true
    }

    fn save(&mut self, file: File) -> Result<()> {
        self.0.save(file)
    }

    fn saved(&mut self) -> Option<Result<()>> {
        self.0.saved()
    }

    fn load(&mut self) -> bool {
        self.0.load()
    }

    fn press_power_button(&mut self) {
        self.0.press_power_button();
    }

    fn quit(&mut self) {
        self.0.close();
    }
}

struct Calls {
    api: Api,
    /// Absent if it is wrapped.
    own: Option<Own>,
    /// The balloon's target, as it was last seen or set.
    known_mib: Option<u64>,
    /// Its guest runs without one, and so always will.
    lacks_balloon: bool,
    /// When it last refused a size, and how long to wait then.
    refused: Option<(Instant, Duration)>,
}

/// The target for a balloon that is configured so, while Bellows wants `own_bytes`.
///
/// A target is a whole MiB, so ours cannot bear the usual mark. A change that we did not make is the
/// operator's. One that comes with a snapshot, or from an earlier daemon, is ours if it is odd.
fn target_mib(
    shared: Option<&mut SharedBalloon>,
    config: &Value,
    known_mib: Option<u64>,
    own_bytes: u64,
) -> u64 {
    let Some(balloon) = shared else {
        return own_bytes.div_ceil(MIB);
    };
    let found = config["amount_mib"].as_u64().unwrap_or(0);
    balloon.deflates_on_oom = config["deflate_on_oom"].as_bool();
    if known_mib.map_or(found.is_multiple_of(2), |known| known != found) {
        balloon.floor_bytes = found * MIB;
    }
    match balloon.target_bytes(own_bytes) {
        bytes if bytes == balloon.floor_bytes => bytes / MIB,
        bytes => bytes.div_ceil(MIB) | 1,
    }
}

/// With no statistics, all that it says of the balloon is its target.
fn report(config: &Value, statistics: &Value) -> BalloonReport {
    let size = statistics["actual_pages"]
        .as_u64()
        .map(|pages| pages * PAGE_BYTES);
    BalloonReport {
        size_bytes: size.unwrap_or(config["amount_mib"].as_u64().unwrap_or(0) * MIB),
        available_bytes: statistics["available_memory"].as_u64(),
        ..BalloonReport::default()
    }
}

impl Calls {
    /// The balloon's configuration and statistics. Each is null if there is none.
    fn ask_about_balloon(&mut self, running: bool) -> Result<(Value, Value)> {
        let config = match (!self.lacks_balloon)
            .then(|| self.api.get("/balloon"))
            .transpose()
        {
            Err(error) if error.is::<Refused>() => None,
            answer => answer?,
        };
        self.lacks_balloon |= running && config.is_none();
        let config = config.unwrap_or_default();
        let has_statistics = config["stats_polling_interval_s"].as_u64() > Some(0);
        let statistics = has_statistics
            .then(|| self.api.get("/balloon/statistics"))
            .transpose()?;
        Ok((config, statistics.unwrap_or_default()))
    }

    /// Says whether the balloon is where it is to stay.
    fn steer_balloon(
        &mut self,
        notes: &Mutex<Notes>,
        wanted: Wanted,
        running: bool,
    ) -> Result<bool> {
        let (config, statistics) = self.ask_about_balloon(running)?;
        let report = report(&config, &statistics);
        let target = {
            let seen = &mut notes.lock().seen;
            (seen.ready, seen.running, seen.balloon) = (true, running, report);
            target_mib(
                seen.shared_balloon.as_mut(),
                &config,
                self.known_mib,
                wanted.balloon_bytes,
            )
        };
        self.known_mib = config["amount_mib"].as_u64();
        let may_ask = self.refused.is_none_or(|(at, wait)| at.elapsed() >= wait);
        // A paused VM may be in the middle of a snapshot.
        if running && may_ask && self.known_mib.is_some_and(|known| known != target) {
            match self.api.patch("/balloon", &json!({"amount_mib": target})) {
                Ok(()) => (self.known_mib, self.refused) = (Some(target), None),
                // The guest has no driver for it, or not yet.
                Err(error) if error.is::<Refused>() => {
                    let wait = self.refused.map_or(BACK_OFF.start, |(_, wait)| 2 * wait);
                    self.refused = Some((Instant::now(), wait.min(BACK_OFF.end)));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(report.size_bytes == target * MIB)
    }
}

impl Conversation for Calls {
    fn reconcile(&mut self, notes: &Mutex<Notes>) -> Result<Duration> {
        let Some(wanted) = notes.lock().wanted else {
            return Ok(BRISK);
        };
        if let Some(own) = self.own.as_mut().filter(|own| own.is_stopped) {
            if !wanted.running && !notes.lock().may_load {
                return Ok(BRISK);
            }
            own.process.signal(Signal::SIGCONT);
            own.is_stopped = false;
            if let Some(outcome) = own.load.take().map(Load::finish) {
                let mut notes = notes.lock();
                notes.is_loaded = outcome.is_ok();
                notes.failure = outcome.err().map(|error| format!("{error:#}"));
            }
        }
        if let Some(own) = &self.own
            && Notes::serve_save(notes, |file| own.save(&self.api, file))
        {
            return Ok(Duration::ZERO);
        }
        let running = self.api.get("/")?["state"] == "Running";
        let is_settled = self.steer_balloon(notes, wanted, running)?;
        let rest = if is_settled && wanted.balloon_bytes == 0 {
            LEISURELY
        } else {
            BRISK
        };
        let Some(own) = &mut self.own else {
            return Ok(rest);
        };
        own.unpacked_kernel
            .take()
            .map_or(Ok(()), |file| file.set_len(0))?;
        notes.lock().seen.idle_for = own.idle_for(running);
        if running != wanted.running {
            if !running && !own.locks.take()? {
                return Ok(BRISK);
            }
            let state = if running { "Paused" } else { "Resumed" };
            self.api.patch("/vm", &json!({"state": state}))?;
            return Ok(Duration::ZERO);
        }
        // It has no power button. After these keys the guest shuts down and resets.
        if running && std::mem::take(&mut notes.lock().presses_power_button) {
            self.api
                .put("/actions", Some(&json!({"action_type": "SendCtrlAltDel"})))?;
        }
        Ok(rest)
    }

    /// Its disks have no cache of its own to write back.
    fn close(&mut self) {
        self.own
            .iter()
            .for_each(|own| own.process.signal(Signal::SIGKILL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrapped_balloon_keeps_the_operators_size_and_not_a_snapshots() {
        let mut shared = SharedBalloon::default();
        let mut target = |found: u64, known, own: u64| {
            let config = json!({"amount_mib": found, "deflate_on_oom": true});
            target_mib(Some(&mut shared), &config, known, own * MIB)
        };
        assert_eq!(target(101, None, 0), 0);
        assert_eq!(target(8, None, 100), 101);
        assert_eq!(target(101, Some(101), 0), 8);
        assert_eq!(target(33, Some(8), 0), 33);
        assert_eq!(target_mib(None, &Value::Null, None, MIB + 1), 2);
    }

    #[test]
    fn the_size_is_the_guests_word_where_there_is_one() {
        let config = json!({"amount_mib": 4});
        let statistics = json!({"actual_pages": 256, "available_memory": 7});
        let (with, without) = (report(&config, &statistics), report(&config, &Value::Null));
        assert_eq!((with.size_bytes, with.available_bytes), (MIB, Some(7)));
        assert_eq!(
            (without.size_bytes, without.available_bytes),
            (4 * MIB, None)
        );
    }
}
