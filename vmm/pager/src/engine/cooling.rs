//! How far one VM's stored pages are on their way to denser forms.

use std::time::{Duration, Instant};

use bellows_compressor::{BALE_PAGES, CLUSTER_PAGES};
use bellows_policy::ColdAge;
use bellows_policy::tuning::{RIPE_SWEEP_REST, SWEEP_CLUSTERS, SWEEP_REST};

use super::sweep::Sweep;

pub(super) struct Cooling {
    pub age: ColdAge,
    /// For pages past that age, while DRAM is wanted.
    pub cold: Sweep,
    /// For those that have been away long enough for a full cluster, and for a bale.
    pub ripe: Sweep,
    pub old: Sweep,
    /// Until then the cold tier is taken to be full.
    refused_until: Option<Instant>,
}

impl Cooling {
    pub fn new() -> Self {
        let for_cluster = || CLUSTER_PAGES..SWEEP_CLUSTERS * CLUSTER_PAGES;
        Self {
            age: ColdAge::default(),
            cold: Sweep::new(for_cluster(), 1),
            ripe: Sweep::new(for_cluster(), RIPE_SWEEP_REST),
            old: Sweep::new(BALE_PAGES / 2..2 * BALE_PAGES, RIPE_SWEEP_REST),
            refused_until: None,
        }
    }

    /// The time since its eviction after which a page is due a form that is meant for `age`.
    pub fn due_after(&self, age: Duration) -> Duration {
        fail::fail_point!("cooling.hurry", |_| Duration::ZERO);
        age.max(self.age.get())
    }

    pub fn note_refusal(&mut self, now: Instant) {
        self.refused_until = Some(now + SWEEP_REST);
    }

    pub fn is_refused(&self, now: Instant) -> bool {
        self.refused_until > Some(now)
    }
}
