//! Watches the processes that live long for descriptors, threads and memory that only go up.

use std::collections::BTreeMap;
use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, status_field};

use crate::tenant::{POOL, Tenant};

const SAMPLE_EVERY: Duration = Duration::from_secs(2);
/// Each figure, and by how much its median may rise from the first quarter to the last.
const FIGURES: [(&str, u64); 3] = [("descriptors", 0), ("threads", 1), ("KiB of heap", 1024)];

#[derive(Default)]
pub struct Growth {
    sampled_at: Option<Instant>,
    /// By role: its process, and its samples.
    series: BTreeMap<&'static str, (u32, Vec<[u64; 3]>)>,
}

fn measure(pid: u32) -> Option<[u64; 3]> {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as u64;
    Some([
        descriptors,
        status_field(pid, "Threads:")?,
        status_field(pid, "RssAnon:")?,
    ])
}

impl Growth {
    pub fn sample(&mut self, daemon: &Daemon, tenants: &[Tenant]) -> Result<()> {
        if self
            .sampled_at
            .is_some_and(|at| at.elapsed() < SAMPLE_EVERY)
        {
            return Ok(());
        }
        // The first sample waits for the last restart to be over.
        if self.sampled_at.replace(Instant::now()).is_none()
            || daemon.api().get("/v1/host").is_err()
        {
            return Ok(());
        }
        let pool = daemon
            .api()
            .get(&format!("/v1/vms/{}", pool_member(tenants)?))?;
        let pager = bellows_integration_tests::number(&pool, "pager_pid")?.try_into()?;
        for (role, pid) in [("the daemon", daemon.pid()), ("the shared pager", pager)] {
            let (first, samples) = self.series.entry(role).or_insert((pid, Vec::new()));
            ensure!(
                *first == pid,
                "{role} was replaced, though nothing killed it"
            );
            samples.extend(measure(pid));
        }
        Ok(())
    }

    pub fn judge(&self) -> Result<()> {
        for (role, (_, samples)) in &self.series {
            let quarter = samples.len() / 4;
            ensure!(quarter > 0, "the run was too short to judge growth");
            for (index, (figure, allowed)) in FIGURES.into_iter().enumerate() {
                let median = |part: &[[u64; 3]]| {
                    let mut values: Vec<_> = part.iter().map(|sample| sample[index]).collect();
                    *values.select_nth_unstable(quarter / 2).1
                };
                let first = median(&samples[..quarter]);
                let last = median(&samples[samples.len() - quarter..]);
                println!("{role}: {first} {figure}, then {last}");
                ensure!(last <= first + allowed, "{role} has grown");
            }
        }
        Ok(())
    }
}

fn pool_member(tenants: &[Tenant]) -> Result<&'static str> {
    let member = tenants.iter().find(|tenant| tenant.block == POOL);
    Ok(member.context("the pool is empty")?.name)
}
