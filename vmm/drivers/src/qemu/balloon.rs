//! Steers QEMU's balloon, and follows its size.
//!
//! QMP speaks of the memory that is left to the guest, and announces no new DIMM. So each such
//! figure, read or written, counts only if the DIMMs were the same before and after it.

use std::time::{Duration, Instant};

use bellows_policy::{BalloonReport, SharedBalloon};
use serde_json::{Value, json};

use super::memory::Memory;
use super::register::Register;
use super::request::{After, Qmp, Request};
use super::statistics::Statistics;
use super::target::Target;

/// QEMU reads its monitor a byte at a time, which costs CPU. So a balloon that is at its target is
/// asked about only this often: while it holds nothing of ours, and while the guest may need it to
/// let go.
const IDLE_PACE: Duration = Duration::from_secs(1);
const STILL_PACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Balloon {
    /// Its path among QEMU's objects, if there is one.
    path: Option<String>,
    pub target: Target,
    statistics: Statistics,
    base_bytes: Option<u64>,
    memory: Option<Memory>,
    /// What `query-balloon` said, until the next look at the DIMMs.
    left_bytes: Option<u64>,
    /// The target has been set since the last look at them.
    just_set: bool,
    /// What the latest target was counted from.
    set_from: Option<u64>,
    size_bytes: u64,
    /// QEMU goes on reporting the balloon from before a reboot until the new driver moves it.
    before_reboot: Option<u64>,
    pub asked_at: Option<Instant>,
}

impl Balloon {
    /// The empty balloon of a QEMU that we started with `memory_bytes`.
    pub fn ours(memory_bytes: u64) -> Self {
        Self {
            path: Some("/machine/peripheral/balloon".to_owned()),
            target: Target::new(None),
            memory: Some(Memory::new(memory_bytes, &Value::Null)),
            ..Self::default()
        }
    }

    /// The balloon of a QEMU about which all has to be asked.
    pub fn wrapped() -> Self {
        Self {
            target: Target::new(Some(SharedBalloon::default())),
            ..Self::default()
        }
    }

    fn is_wrapped(&self) -> bool {
        self.target.shared.is_some()
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.memory.map(|memory| memory.total_bytes)
    }

    fn counted_bytes(&self) -> Option<u64> {
        self.memory.map(|memory| memory.counted_bytes)
    }

    pub fn report(&self) -> BalloonReport {
        BalloonReport {
            size_bytes: self.size_bytes,
            available_bytes: self.statistics.available_bytes(),
            available_age: self.statistics.age(),
            stall_percent: None,
        }
    }

    /// `device` is the path and the driver of the balloon that a wrapped QEMU has now.
    pub fn follow_device(&mut self, qmp: &mut Qmp, device: Option<(&String, &String)>) {
        if self.path.is_some() && self.path.as_ref() != device.map(|(path, _)| path) {
            *self = Self {
                base_bytes: self.base_bytes,
                memory: self.memory,
                ..Self::wrapped()
            };
        }
        let Some((path, driver)) = device else {
            return;
        };
        if self.path.replace(path.clone()).is_none() {
            self.statistics.start(qmp, path);
            self.target.set_register(Register::of(path, driver));
        }
        // Another may have taken its place under the same name.
        let property = json!({"path": path, "property": "deflate-on-oom"});
        qmp.request(Request::QueryDeflateOnOom, "qom-get", property);
    }

    pub fn on_reset(&mut self) {
        let size = std::mem::take(&mut self.size_bytes);
        self.before_reboot.get_or_insert(size);
        self.statistics.forget();
    }

    pub fn on_reply(&mut self, qmp: &mut Qmp, request: &Request, value: &Value) {
        match request {
            Request::QueryBaseMemory => self.base_bytes = value["base-memory"].as_u64(),
            Request::QueryMemoryDevices(_) => {
                let before = self.counted_bytes();
                self.memory = self.base_bytes.map(|base| Memory::new(base, value));
                if std::mem::take(&mut self.just_set) && self.set_from != self.counted_bytes() {
                    self.target.retract();
                }
                match before == self.counted_bytes() {
                    true => self.accept_size(),
                    false => (self.left_bytes, self.asked_at) = (None, None),
                }
            }
            Request::QueryBalloon => {
                // A guest that claims a balloon larger than its RAM is left a negative size.
                let left = value["actual"].as_i64();
                self.left_bytes = left.map(|left| left.try_into().unwrap_or(0));
                if !self.is_wrapped() {
                    self.accept_size();
                }
            }
            Request::QueryDeflateOnOom => {
                if let Some(shared) = &mut self.target.shared {
                    shared.deflates_on_oom = value.as_bool();
                }
            }
            Request::QueryStatistics => self.statistics.on_reply(value),
            _ if request.is_about_target() => {
                self.just_set |= *request == Request::SetBalloon;
                self.target.on_reply(qmp, request, value);
            }
            _ => {}
        }
    }

    fn accept_size(&mut self) {
        let Some((left, counted)) = self.left_bytes.take().zip(self.counted_bytes()) else {
            return;
        };
        let size = counted.saturating_sub(left);
        // All of such a balloon is the operator's.
        if let Some(shared) = &mut self.target.shared
            && shared.deflates_on_oom == Some(false)
        {
            shared.floor_bytes = size;
        }
        // The new driver goes back to the operator's size, perhaps between two looks.
        let is_floor = (self.target.shared).is_some_and(|shared| shared.floor_bytes == size);
        if self.before_reboot != Some(size) || is_floor {
            self.before_reboot = None;
            if std::mem::replace(&mut self.size_bytes, size) != size {
                self.target.on_move();
            }
        }
    }

    pub fn steer(&mut self, qmp: &mut Qmp, own_bytes: u64, is_running: bool) {
        let mut pace = Duration::ZERO;
        if let Some(counted) = self.counted_bytes() {
            // One that stands still may be in the middle of a load.
            if (is_running || !self.is_wrapped()) && self.target.steer(qmp, own_bytes, counted) {
                self.set_from = Some(counted);
                self.look_at_dimms(qmp, After::SetBalloon);
            }
            let [floor, wanted] = [0, own_bytes].map(|own| self.target.wanted(own, counted));
            pace = match self.size_bytes {
                size if wanted == floor && size <= floor => IDLE_PACE,
                size if size == wanted => STILL_PACE,
                _ => Duration::ZERO,
            };
        }
        if self.asked_at.is_none_or(|at| at.elapsed() >= pace) {
            self.ask(qmp);
        }
    }

    pub fn ask(&mut self, qmp: &mut Qmp) {
        self.asked_at = Some(Instant::now());
        if self.memory.is_none() {
            qmp.request(
                Request::QueryBaseMemory,
                "query-memory-size-summary",
                json!({}),
            );
            self.look_at_dimms(qmp, After::QueryBaseMemory);
        }
        qmp.request(Request::QueryBalloon, "query-balloon", json!({}));
        self.look_at_dimms(qmp, After::QueryBalloon);
        if let Some(path) = &self.path {
            self.statistics.ask(qmp, path);
        }
    }

    fn look_at_dimms(&self, qmp: &mut Qmp, after: After) {
        if self.is_wrapped() {
            let request = Request::QueryMemoryDevices(after);
            qmp.request(request, "query-memory-devices", json!({}));
        }
    }
}
