//! A guest as byte counts: what it wants, where that is held, and its balloon.

use std::time::Duration;

use bellows_policy::BalloonReport;
use fastrand::Rng;

use crate::MIB;

/// How its balloon driver behaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Driver {
    Honest,
    Slow,
    Absent,
    /// It frees nothing, and reports anything.
    Lying,
}

#[derive(Debug)]
pub struct Guest {
    pub memory: u64,
    pub driver: Driver,
    /// What its programs must have.
    pub needs: u64,
    /// The page cache that it would like on top, and gives up to the balloon.
    pub cache: u64,
    /// The share of its size, in percent, that a page now compresses to. 100 is not at all.
    pub percent: u64,
    /// What it touches again in each tick.
    pub refaults: u64,
    pub balloon: u64,
    /// Its last statistic.
    reported: u64,
}

impl Guest {
    pub fn new(rng: &mut Rng) -> Self {
        use Driver::*;
        let mut guest = Self {
            memory: rng.u64(256..=1024) * MIB,
            driver: [Honest, Honest, Honest, Slow, Absent, Lying][rng.usize(..6)],
            needs: 0,
            cache: 0,
            percent: 0,
            refaults: 0,
            balloon: 0,
            reported: 0,
        };
        guest.change(rng);
        guest
    }

    /// Starts another workload.
    pub fn change(&mut self, rng: &mut Rng) {
        self.needs = rng.u64(MIB..self.memory * 3 / 4);
        self.cache = rng.u64(..self.memory);
        self.percent = [rng.u64(5..85), 100][rng.usize(..2)];
        self.refaults = [0, rng.u64(..8 * MIB)][rng.usize(..2)];
    }

    /// The memory that it would be using, were no fault held up.
    pub fn footprint(&self) -> u64 {
        (self.needs + self.cache).min(self.memory - self.balloon)
    }

    /// Moves the balloon for one tick. It deflates by itself before a program would be killed.
    pub fn follow(&mut self, target: u64) {
        let speed = match self.driver {
            Driver::Honest => 16 * MIB,
            Driver::Slow => MIB / 4,
            Driver::Absent | Driver::Lying => 0,
        };
        let most = (self.balloon + speed).min(self.memory - self.needs);
        self.balloon = target.min(most);
    }

    /// Statistics come once a second.
    pub fn report(&mut self, tick: u64, rng: &mut Rng) -> BalloonReport {
        if tick.is_multiple_of(10) {
            self.reported = self.memory - self.balloon - self.needs.min(self.memory - self.balloon);
        }
        let mut lie = || rng.u64(..) >> rng.u32(..40);
        let (size_bytes, available_bytes) = match self.driver {
            Driver::Absent => (0, None),
            Driver::Lying => (lie(), Some(lie())),
            Driver::Honest | Driver::Slow => (self.balloon, Some(self.reported)),
        };
        BalloonReport {
            size_bytes,
            available_bytes,
            available_age: Duration::from_millis(tick % 10 * 100),
            stall_percent: None,
        }
    }
}
