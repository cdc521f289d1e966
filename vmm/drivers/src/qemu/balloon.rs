//! Sets QEMU's balloon, and follows its size and the guest's statistics.
//!
//! QMP speaks of the memory that is left to the guest, and announces no new DIMM. So each such
//! figure, read or written, counts only if the DIMMs were the same before and after it.

use std::time::{Duration, Instant};

use bellows_policy::BalloonReport;
use serde_json::{Value, json};

use super::memory::Memory;
use super::request::{After, Qmp, Request};

/// QEMU reads its monitor a byte at a time, which costs CPU. So a balloon that is at its target is
/// asked about only this often: while it is empty, and while the guest may need it to let go.
const EMPTY_PACE: Duration = Duration::from_secs(1);
const STILL_PACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Balloon {
    /// Its path among QEMU's objects, if there is one.
    path: Option<String>,
    /// Someone else may plug memory.
    wrapped: bool,
    base_bytes: Option<u64>,
    memory: Option<Memory>,
    /// What `query-balloon` said, until the next look at the DIMMs.
    left_bytes: Option<u64>,
    /// The target has been set since the last look at them.
    just_set: bool,
    /// What the latest target was counted from.
    set_from: Option<u64>,
    size_bytes: u64,
    /// The target that QEMU has been given, whether or not it has answered. None if it is in doubt.
    requested: Option<u64>,
    /// QEMU goes on reporting the balloon from before a reboot until the new driver moves it.
    before_reboot: Option<u64>,
    pub asked_at: Option<Instant>,
    /// QEMU's stamp on the latest statistics, in whole seconds of wall-clock time.
    statistics_stamp: u64,
    /// Available memory, and when that figure first arrived.
    available: Option<(u64, Instant)>,
}

impl Balloon {
    /// The empty balloon of a QEMU that we started with `memory_bytes`.
    pub fn ours(memory_bytes: u64) -> Self {
        Self {
            path: Some("/machine/peripheral/balloon".to_owned()),
            memory: Some(Memory::new(memory_bytes, &Value::Null)),
            requested: Some(0),
            ..Self::default()
        }
    }

    /// The balloon of a QEMU about which all has to be asked.
    pub fn wrapped() -> Self {
        Self {
            wrapped: true,
            requested: Some(0),
            ..Self::default()
        }
    }

    /// QEMU may have another target than the one that it was last given.
    pub fn doubt_target(&mut self) {
        self.requested = None;
    }

    pub fn memory_bytes(&self) -> Option<u64> {
        self.memory.map(|memory| memory.total_bytes)
    }

    pub fn report(&self) -> BalloonReport {
        let age = self.available.map(|(_, at)| at.elapsed());
        BalloonReport {
            size_bytes: self.size_bytes,
            available_bytes: self.available.map(|(bytes, _)| bytes),
            available_age: age.unwrap_or_default(),
            stall_percent: None,
        }
    }

    pub fn follow_device(&mut self, qmp: &mut Qmp, path: Option<&String>) {
        if self.path.as_ref() != path {
            self.path = path.cloned();
            if let Some(path) = path {
                let each_second =
                    json!({"path": path, "property": "guest-stats-polling-interval", "value": 1});
                qmp.request(Request::StartStatistics, "qom-set", each_second);
            }
        }
    }

    pub fn on_reset(&mut self) {
        let size = std::mem::take(&mut self.size_bytes);
        self.before_reboot.get_or_insert(size);
        self.available = None;
    }

    pub fn on_reply(&mut self, request: &Request, value: &Value) {
        match request {
            Request::QueryBaseMemory => self.base_bytes = value["base-memory"].as_u64(),
            Request::QueryMemoryDevices(_) => {
                let memory = self.base_bytes.map(|base| Memory::new(base, value));
                let counted = |memory: Option<Memory>| memory.map(|memory| memory.counted_bytes);
                let changed =
                    counted(std::mem::replace(&mut self.memory, memory)) != counted(memory);
                if std::mem::take(&mut self.just_set) && self.set_from != counted(memory) {
                    self.doubt_target();
                }
                match changed {
                    true => (self.left_bytes, self.asked_at) = (None, None),
                    false => self.accept_size(),
                }
            }
            Request::SetBalloon => self.just_set = true,
            Request::QueryBalloon => {
                // A guest that claims a balloon larger than its RAM is left a negative size.
                let left = value["actual"].as_i64();
                self.left_bytes = left.map(|left| left.try_into().unwrap_or(0));
                if !self.wrapped {
                    self.accept_size();
                }
            }
            Request::QueryStatistics => {
                let stamp = value["last-update"].as_u64().unwrap_or(0);
                if std::mem::replace(&mut self.statistics_stamp, stamp) != stamp {
                    self.available = value["stats"]["stat-available-memory"]
                        .as_u64()
                        .filter(|&bytes| bytes != u64::MAX)
                        .map(|bytes| (bytes, Instant::now()));
                }
            }
            _ => {}
        }
    }

    fn accept_size(&mut self) {
        if let Some((left, memory)) = self.left_bytes.take().zip(self.memory) {
            let size = memory.counted_bytes.saturating_sub(left);
            if self.before_reboot != Some(size) {
                (self.before_reboot, self.size_bytes) = (None, size);
            }
        }
    }

    pub fn steer(&mut self, qmp: &mut Qmp, target_bytes: u64) {
        let pace = match self.size_bytes {
            size if size != target_bytes => Duration::ZERO,
            0 => EMPTY_PACE,
            _ => STILL_PACE,
        };
        if self.requested != Some(target_bytes) {
            self.set(qmp, target_bytes);
        }
        if self.asked_at.is_none_or(|at| at.elapsed() >= pace) {
            self.ask(qmp);
        }
    }

    fn set(&mut self, qmp: &mut Qmp, target_bytes: u64) {
        let Some(memory) = self.memory else {
            return;
        };
        // QEMU takes the size to leave the guest, and refuses zero.
        let left = memory.counted_bytes.saturating_sub(target_bytes).max(1);
        if qmp.request(Request::SetBalloon, "balloon", json!({"value": left})) {
            (self.requested, self.set_from) = (Some(target_bytes), Some(memory.counted_bytes));
            self.look_at_dimms(qmp, After::SetBalloon);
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
            let property = json!({"path": path, "property": "guest-stats"});
            qmp.request(Request::QueryStatistics, "qom-get", property);
        }
    }

    fn look_at_dimms(&self, qmp: &mut Qmp, after: After) {
        if self.wrapped {
            let request = Request::QueryMemoryDevices(after);
            qmp.request(request, "query-memory-devices", json!({}));
        }
    }
}
