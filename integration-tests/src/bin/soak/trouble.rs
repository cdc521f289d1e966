//! What is done to the host: new objectives, kills, upgrades and a full spill disk.

use std::fmt;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_integration_tests::{Daemon, MIB, SmallDisk, number};
use fastrand::Rng;
use nix::sys::signal::Signal;
use serde_json::json;

use crate::tenant::{Conditions, POOL, Tenant};

#[derive(Default)]
struct Counts {
    objectives: u32,
    pager_kills: u32,
    daemon_kills: u32,
    upgrades: u32,
    full_disks: u32,
    pauses: u32,
}

pub struct Trouble<'a> {
    daemon: &'a Daemon<'a>,
    disk: &'a SmallDisk,
    next_at: Instant,
    full_until: Option<Instant>,
    away_until: Option<Instant>,
    counts: Counts,
    /// From each kill until the daemon reported that another pager serves, shortest first.
    replacements: Vec<Duration>,
}

impl<'a> Trouble<'a> {
    pub fn new(daemon: &'a Daemon<'a>, disk: &'a SmallDisk) -> Self {
        Self {
            daemon,
            disk,
            next_at: Instant::now(),
            full_until: None,
            away_until: None,
            counts: Counts::default(),
            replacements: Vec::new(),
        }
    }

    pub fn conditions(&self) -> Conditions {
        Conditions {
            disk_full: self.full_until.is_some(),
            daemon_away: self.away_until.is_some(),
        }
    }

    /// Ends what has run its time, and about once a second starts something new.
    pub fn stir(&mut self, tenants: &mut [Tenant], rng: &mut Rng, early: bool) -> Result<()> {
        let (now, api) = (Instant::now(), self.daemon.api());
        if self.away_until.take_if(|until| now >= *until).is_some() {
            self.daemon.restart()?;
        }
        if self.away_until.is_some() || now < self.next_at {
            return Ok(());
        }
        if self.full_until.take_if(|until| now >= *until).is_some() {
            let paused = api.text("/v1/vms")?.matches(r#""state":"paused""#).count();
            self.counts.pauses += u32::try_from(paused)?;
            self.disk.empty()?;
        }
        let mut within = |millis| now + Duration::from_millis(rng.u64(..millis));
        let (next_at, soon, later) = (within(2000), within(4000), within(20_000));
        self.next_at = next_at;
        let chosen = &tenants[rng.usize(..tenants.len())];
        match rng.u8(..100) {
            0..30 => {
                let (block, dram) = (chosen.block, rng.u64(chosen.purchases.clone()) / MIB * MIB);
                let members = tenants.iter_mut().filter(|tenant| tenant.block == block);
                members.for_each(|tenant| tenant.buy(dram));
                let mut now_and_then = || rng.u64(..dram / 2) * u64::from(rng.u8(..3) == 0);
                let patch = json!({
                    "dram": dram,
                    "keep_unused": now_and_then(),
                    "min_uncompressed": now_and_then(),
                });
                api.patch(&format!("/v1/blocks/{block}"), &patch)?;
                self.counts.objectives += 1;
            }
            30..90 if early || chosen.block != POOL => self.kill_pager(chosen.name)?,
            90..92 if self.full_until.is_none() => {
                self.disk.fill()?;
                self.full_until = Some(later);
                self.counts.full_disks += 1;
            }
            92..94 if early => {
                api.post("/v1/upgrade", &json!({}))?;
                self.counts.upgrades += 1;
            }
            94.. if early => {
                self.daemon
                    .end([Signal::SIGKILL, Signal::SIGTERM][rng.usize(..2)])?;
                if let Some(pager) = chosen.pager.filter(|_| rng.bool()) {
                    // The tenant's idea of its pager may be a moment old.
                    self.counts.pager_kills += u32::from(self.daemon.kill(pager).is_ok());
                }
                self.away_until = Some(soon);
                self.counts.daemon_kills += 1;
            }
            _ => {}
        }
        Ok(())
    }

    fn kill_pager(&mut self, vm: &str) -> Result<()> {
        let pager = || {
            number(
                &self.daemon.api().get(&format!("/v1/vms/{vm}"))?,
                "pager_pid",
            )
        };
        let (victim, since) = (pager()?, Instant::now());
        if self.daemon.kill(victim.try_into()?).is_ok() {
            self.daemon
                .wait_for("a new pager", || Ok(pager()? != victim))?;
            let waited = since.elapsed();
            let place = self.replacements.partition_point(|other| *other < waited);
            self.replacements.insert(place, waited);
            self.counts.pager_kills += 1;
        }
        Ok(())
    }

    /// Ends all troubles.
    pub fn calm(&mut self) -> Result<()> {
        self.away_until
            .take()
            .map_or(Ok(()), |_| self.daemon.restart())?;
        self.full_until.take().map_or(Ok(()), |_| self.disk.empty())
    }
}

impl fmt::Display for Trouble<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Counts {
            objectives,
            pager_kills,
            daemon_kills,
            upgrades,
            full_disks,
            pauses,
        } = self.counts;
        let median = self.replacements.get(self.replacements.len() / 2);
        let [median, slowest] =
            [median, self.replacements.last()].map(|time| time.copied().unwrap_or_default());
        write!(
            f,
            "{objectives} changes of objectives, {pager_kills} pagers killed and replaced (median \
             {median:.2?}, slowest {slowest:.2?}), {daemon_kills} daemons ended, {upgrades} \
             upgrades, {full_disks} full disks that paused {pauses} VMs"
        )
    }
}
