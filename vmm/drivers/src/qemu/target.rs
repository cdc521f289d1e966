//! Keeps the balloon's target at what is wanted. In a wrapped QEMU the operator, a snapshot or a
//! migration may have changed it, so there it is read before it is overwritten.

use std::time::{Duration, Instant};

use bellows_policy::{PAGE_BYTES, SharedBalloon};
use serde_json::{Value, json};

use super::register::{Place, Register};
use super::request::{Qmp, Request};

/// How often the target of a balloon that keeps moving is read.
const READ_PACE: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Target {
    /// Absent if nobody else has a monitor.
    pub shared: Option<SharedBalloon>,
    register: Register,
    /// What QEMU had as of its latest answer, unless that is in doubt.
    known: Option<u64>,
    /// What it has been sent since.
    sending: Option<u64>,
    /// What QEMU has is our doing, although it may not look so.
    is_ours: bool,
    /// Something has happened that may come of a new target.
    is_read_due: bool,
    pub read_at: Option<Instant>,
    /// A target that we did not expect. The guest may have moved another device to that address,
    /// so it counts only once the balloon has been found there again.
    surprise: Option<u64>,
}

impl Target {
    /// That of a balloon which nobody has set yet.
    pub fn new(shared: Option<SharedBalloon>) -> Self {
        Self {
            shared,
            known: Some(0),
            ..Self::default()
        }
    }

    pub fn set_register(&mut self, register: Register) {
        (self.register, self.is_read_due) = (register, true);
    }

    /// QEMU may have another target than the one that it was last given.
    pub fn doubt(&mut self) {
        self.known = None;
    }

    /// QEMU has a wrong target from us.
    pub fn retract(&mut self) {
        (self.known, self.is_ours) = (None, true);
    }

    pub fn on_move(&mut self) {
        self.is_read_due = true;
    }

    /// A snapshot or a migration may have been loaded.
    pub fn on_resume(&mut self) {
        if self.shared.is_some() {
            self.doubt();
        }
    }

    pub fn on_reply(&mut self, qmp: &mut Qmp, request: &Request, value: &Value) {
        match request {
            Request::SetBalloon => (self.known, self.is_ours) = (self.sending.take(), false),
            Request::LocateTarget => {
                let has_stayed = self.register.on_located(value);
                match (self.surprise.take(), &mut self.shared) {
                    (Some(found), Some(shared)) if has_stayed => shared.note_target(found),
                    (Some(_), _) => self.doubt(),
                    (None, _) => {}
                }
            }
            _ => match self.register.on_read(value) {
                Some(found) if self.known != Some(found) && !self.is_ours => {
                    (self.known, self.surprise) = (Some(found), Some(found));
                    self.register.locate(qmp);
                }
                Some(_) => {}
                None => self.is_read_due = true,
            },
        }
    }

    pub fn on_refusal(&mut self, request: &Request) {
        if *request == Request::SetBalloon {
            // A wrapped QEMU refuses once its balloon has gone. Any other is asked again.
            self.known = self.sending.take().filter(|_| self.shared.is_some());
            self.is_ours = false;
        } else {
            self.surprise = None;
            self.register.on_refusal();
        }
    }

    /// The target while Bellows wants `own_bytes`, in a guest of which QEMU counts `counted_bytes`.
    pub fn wanted(&self, own_bytes: u64, counted_bytes: u64) -> u64 {
        let own = own_bytes.min(counted_bytes.saturating_sub(PAGE_BYTES));
        self.shared.map_or(own_bytes, |it| it.target_bytes(own))
    }

    /// Returns whether it has sent QEMU a target.
    pub fn steer(&mut self, qmp: &mut Qmp, own_bytes: u64, counted_bytes: u64) -> bool {
        let wanted = self.wanted(own_bytes, counted_bytes);
        let target = match self.shared.map(|shared| shared.deflates_on_oom) {
            _ if self.sending.is_some() || self.surprise.is_some() => return false,
            None if self.known != Some(wanted) => wanted,
            Some(Some(true)) if self.is_ours || self.prepare(qmp, wanted) => wanted,
            // An older Bellows has inflated it.
            Some(Some(false)) if self.is_ours => 0,
            _ => return false,
        };
        // QEMU takes the size to leave the guest, and refuses zero.
        let left = counted_bytes.saturating_sub(target).max(1);
        let is_sent = qmp.request(Request::SetBalloon, "balloon", json!({"value": left}));
        self.sending = is_sent.then_some(target);
        is_sent
    }

    /// Reads a shared target if that is due, and returns whether `wanted` is to follow.
    fn prepare(&mut self, qmp: &mut Qmp, wanted: u64) -> bool {
        let differs = self.known != Some(wanted);
        if differs || self.is_read_due {
            self.register.search(qmp);
        }
        match self.register.place() {
            Place::Unknown => false,
            // No driver would follow a higher one, which could only overwrite the operator's.
            Place::Unmapped => self.known > Some(wanted),
            Place::Unreadable => differs,
            Place::At(_) => {
                let sets = differs && self.known.is_some();
                let is_rested = self.read_at.is_none_or(|at| at.elapsed() >= READ_PACE);
                if sets || is_rested && (differs || self.is_read_due) {
                    (self.is_read_due, self.read_at) = (false, Some(Instant::now()));
                    (self.register).read(qmp, Request::ReadTarget { before_set: sets });
                }
                sets
            }
        }
    }
}
