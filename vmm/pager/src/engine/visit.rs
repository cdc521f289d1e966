//! A visit of the ring: compression that the host has asked for, and pays for in CPU time.

use std::time::{Duration, Instant};

use bellows_policy::BATCH_PAGES;

use super::{Engine, Progress};
use crate::Result;
use crate::sys::thread_cpu_time;

/// A shrinking block that the ring has left alone for this long goes on by itself.
pub(super) const RING_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Visit {
    pages_left: usize,
    /// What the visit has cost so far.
    pub cpu: Duration,
    /// What the worker has spent since the visit began. It goes on the next one's bill.
    pub unbilled: Duration,
}

impl Engine {
    pub fn start_visit(&mut self, pages: u32) {
        self.visit = Visit {
            pages_left: pages as usize,
            cpu: self.visit.unbilled,
            unbilled: Duration::ZERO,
        };
        self.paced_until = Instant::now() + RING_TIMEOUT;
    }

    pub fn is_visiting(&self) -> bool {
        self.visit.pages_left > 0
    }

    /// Does one batch of a visit.
    pub(super) fn continue_visit(&mut self) -> Result<Progress> {
        if !self.is_visiting() {
            return Ok(Progress::Idle);
        }
        let supply = self.supply();
        if !self.block.wants_visit(&supply) {
            let pages = std::mem::take(&mut self.visit.pages_left);
            if self.wants_allowance(&supply) {
                self.visit.cpu += self.cooler.allow(pages);
            }
            return Ok(Progress::Made);
        }
        let before = thread_cpu_time();
        let pages = self.visit.pages_left.min(BATCH_PAGES);
        let (done, progress) = self.compress_for_host(pages, &supply)?;
        self.visit.pages_left -= done;
        self.age();
        self.visit.cpu += thread_cpu_time() - before;
        Ok(progress)
    }
}
