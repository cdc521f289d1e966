//! The ring: whose turn it is for compression that the host has asked for, and when.

use std::collections::{HashSet, VecDeque};
use std::hash::Hash;
use std::time::Duration;

/// Visits blocks round-robin, and rests after each for as long as the CPU budget requires.
#[derive(Debug)]
pub struct Ring<K> {
    order: VecDeque<K>,
    members: HashSet<K>,
    budget_percent: u32,
    rest_until: Duration,
}

impl<K: Clone + Eq + Hash> Ring<K> {
    /// An empty ring that may use this share of one core, at least 1%.
    pub fn new(budget_percent: u32) -> Self {
        Self {
            order: VecDeque::new(),
            members: HashSet::new(),
            budget_percent: budget_percent.max(1),
            rest_until: Duration::ZERO,
        }
    }

    /// Queues a block behind all others, unless it is queued already.
    pub fn join(&mut self, block: K) {
        if self.members.insert(block.clone()) {
            self.order.push_back(block);
        }
    }

    /// Takes the block to visit now. The error is how long to rest first, if any block is queued.
    pub fn next(&mut self, now: Duration) -> Result<K, Option<Duration>> {
        if now < self.rest_until && !self.order.is_empty() {
            return Err(Some(self.rest_until - now));
        }
        let block = self.order.pop_front().ok_or(None)?;
        self.members.remove(&block);
        Ok(block)
    }

    /// Books a visit that began at `started` and took `cpu`.
    pub fn spend(&mut self, started: Duration, cpu: Duration) {
        self.rest_until = started + cpu * 100 / self.budget_percent;
    }
}
