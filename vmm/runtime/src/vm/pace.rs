//! When a VM's supervisor ticks: ten times a second while anything is afoot, and else on events.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::freezer::Freezer;
use crate::bell::{self, Bell};

pub const TICK: Duration = Duration::from_millis(100);
/// How often a VMM at rest is asked all the same. The guest's statistics go stale after 5 s.
const RESTING_TICK: Duration = Duration::from_secs(2);

/// What is to become of a VM once its guest has shut down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Then {
    /// It stays down.
    Stop,
    /// Its owner launches it again.
    Boot,
}

/// What others want of a supervisor.
pub struct Wishes {
    /// The operator wants the VM paused.
    paused: AtomicBool,
    /// The operator wants the guest to shut down.
    shutdown: Mutex<Option<Then>>,
    /// Why the guest must not run, whatever else is wanted.
    hold: Mutex<Option<String>>,
    pub(crate) freezer: Freezer,
    stopped: AtomicBool,
    /// For the wishes that cannot wait for the next tick.
    urgent: Bell,
    /// For the other wishes, and for the block's news.
    pub(crate) news: Arc<Bell>,
}

impl Wishes {
    pub fn new(paused: bool, hold: Option<String>) -> io::Result<Self> {
        Ok(Self {
            paused: paused.into(),
            shutdown: Mutex::default(),
            stopped: false.into(),
            hold: hold.into(),
            freezer: Freezer::default(),
            urgent: Bell::new()?,
            news: Arc::new(Bell::new()?),
        })
    }

    /// Returns what was wanted before.
    pub fn set_paused(&self, paused: bool) -> bool {
        let before = self.paused.swap(paused, Ordering::Relaxed);
        self.news.ring();
        before
    }

    pub fn is_paused(&self) -> bool {
        self.paused.load(Ordering::Relaxed)
    }

    /// A paused guest goes on, so that it can.
    pub fn shut_down(&self, then: Then) {
        if self.shutdown.lock().replace(then).is_none() {
            self.set_paused(false);
        }
    }

    /// Its guest has reset, and its VMM has exited over that. Unless it was to stop, it boots again.
    pub fn note_reset(&self) {
        self.shutdown.lock().get_or_insert(Then::Boot);
    }

    pub fn shutdown(&self) -> Option<Then> {
        *self.shutdown.lock()
    }

    pub fn stop(&self) {
        self.stopped.store(true, Ordering::Relaxed);
        self.hurry();
    }

    pub fn set_hold(&self, reason: Option<String>) {
        *self.hold.lock() = reason;
        self.hurry();
    }

    pub fn hold(&self) -> Option<String> {
        self.hold.lock().clone()
    }

    /// Has the supervisor tick at once.
    pub fn hurry(&self) {
        self.news.ring();
        self.urgent.ring();
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.load(Ordering::Relaxed)
    }
}

pub struct Pace {
    asked_at: Instant,
    /// The next tick only takes in what has come, and asks the VMM nothing.
    pub only_listens: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            asked_at: Instant::now(),
            only_listens: false,
        }
    }

    /// Waits for the next tick of a VM that is not at rest.
    pub fn keep_up(&mut self, wishes: &Wishes, tick: Duration) {
        bell::wait([wishes.urgent.as_fd()], tick);
        wishes.urgent.take();
        wishes.news.take();
        (self.asked_at, self.only_listens) = (Instant::now(), false);
    }

    /// The same for one that is, until one of `sources` can be read.
    pub fn rest(&mut self, wishes: &Wishes, sources: [BorrowedFd<'_>; 3]) {
        let (since, bells) = (Instant::now(), [wishes.urgent.as_fd(), wishes.news.as_fd()]);
        let left = RESTING_TICK.saturating_sub(self.asked_at.elapsed());
        bell::wait(sources.into_iter().chain(bells), left);
        // Only an answer gets a tick at once. A guest could keep the sources readable.
        if self.only_listens {
            bell::wait(
                [wishes.urgent.as_fd()],
                TICK.saturating_sub(since.elapsed()),
            );
        }
        wishes.urgent.take();
        self.only_listens = !wishes.news.take() && self.asked_at.elapsed() < RESTING_TICK;
        if !self.only_listens {
            self.asked_at = Instant::now();
        }
    }
}
