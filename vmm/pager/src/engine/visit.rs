//! A visit of the ring: compression that the host has asked for, and pays for in CPU time.

use std::time::Duration;

use bellows_policy::{BATCH_PAGES, Supply};

use super::block::Block;
use super::eviction::Evictor;
use super::progress::Progress;
use super::{aging, cold_tier};
use crate::error::Result;
use crate::sys::thread_cpu_time;

#[derive(Default)]
pub(super) struct Visit {
    pages_left: usize,
    cpu: Duration,
}

impl Visit {
    /// What the worker has spent on the last visit goes on this one's bill.
    pub fn start(block: &mut Block, pages: u32) -> Self {
        let (pages_left, cpu) = (pages as usize, block.worker.take_unbilled());
        Self { pages_left, cpu }
    }

    pub fn is_over(&self) -> bool {
        self.pages_left == 0
    }

    /// What the visit has cost so far.
    pub fn cpu(&self) -> Duration {
        self.cpu
    }

    /// Does one batch.
    pub fn step(
        &mut self,
        block: &mut Block,
        evictor: &mut Evictor,
        supply: &Supply,
    ) -> Result<Progress> {
        if !block.states.budget.wants_visit(supply) {
            let pages = std::mem::take(&mut self.pages_left);
            if cold_tier::wants_allowance(block, supply) {
                block.cluster_encoder.allow(pages);
                self.cpu += block.cluster_encoder.take_unbilled();
            }
            return Ok(Progress::Made);
        }
        let before = thread_cpu_time();
        let pages = self.pages_left.min(BATCH_PAGES);
        let (done, progress) = evictor.compress_for_host(block, pages)?;
        self.pages_left -= done;
        aging::age(block);
        self.cpu += thread_cpu_time() - before;
        Ok(progress)
    }
}
