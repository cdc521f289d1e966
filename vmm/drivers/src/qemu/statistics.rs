//! What the guest's balloon driver says of its memory, and how long ago it said so.

use std::time::{Duration, Instant, UNIX_EPOCH};

use serde_json::{Value, json};

use super::request::{Qmp, Request};

/// After this long without news, someone else may have slowed QEMU's polling, as libvirt does.
const OVERDUE: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Statistics {
    /// QEMU's stamp on the latest ones, in whole seconds of wall-clock time.
    stamp: u64,
    /// Available memory, when that figure first arrived, and how old it was then.
    available: Option<(u64, Instant, Duration)>,
    /// The stamp at the time that QEMU was last told to poll the guest.
    started_at: Option<u64>,
}

impl Statistics {
    /// QEMU keeps those from before a reboot.
    pub fn forget(&mut self) {
        self.available = None;
    }

    pub fn available_bytes(&self) -> Option<u64> {
        self.available.map(|(bytes, ..)| bytes)
    }

    pub fn age(&self) -> Duration {
        (self.available).map_or(Duration::ZERO, |(_, at, age)| age + at.elapsed())
    }

    /// Has QEMU poll the guest each second.
    pub fn start(&mut self, qmp: &mut Qmp, path: &str) {
        let interval =
            json!({"path": path, "property": "guest-stats-polling-interval", "value": 1});
        qmp.request(Request::StartStatistics, "qom-set", interval);
        self.started_at = Some(self.stamp);
    }

    pub fn ask(&mut self, qmp: &mut Qmp, path: &str) {
        if self.age() >= OVERDUE && self.started_at.is_some_and(|stamp| stamp != self.stamp) {
            self.start(qmp, path);
        }
        let property = json!({"path": path, "property": "guest-stats"});
        qmp.request(Request::QueryStatistics, "qom-get", property);
    }

    pub fn on_reply(&mut self, value: &Value) {
        let stamp = value["last-update"].as_u64().unwrap_or(0);
        let age = match std::mem::replace(&mut self.stamp, stamp) {
            known if known == stamp => return,
            // The first that we see may be from a driver that has long gone.
            0 => (UNIX_EPOCH.elapsed().unwrap_or_default())
                .saturating_sub(Duration::from_secs(stamp.saturating_add(1))),
            _ => Duration::ZERO,
        };
        self.available = value["stats"]["stat-available-memory"]
            .as_u64()
            .filter(|&bytes| bytes != u64::MAX)
            .map(|bytes| (bytes, Instant::now(), age));
    }
}
