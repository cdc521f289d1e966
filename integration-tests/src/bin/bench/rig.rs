//! Bare guests that load real pages, with and without Bellows.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_integration_tests::{Baseline, Daemon, Host, MIB, Tenant, Unpaged, Vm};
use serde_json::{Value, json};

use crate::corpus::Corpus;

/// One second of reading one word of any page, each access timed.
pub const RANDOM: &str = "run:access=uniform,read=word,latency=on,seconds=1";

/// Long enough for the status to show a step that has ended.
pub const STATUS_DELAY: Duration = Duration::from_millis(300);

pub type Guest<'a> = Vm<Tenant<'a>>;

/// Loads `footprint` bytes, runs `steps` one after the other `rounds` times, and checks every page.
/// There is a `wait` before each, and no balloon to take any of the guest's time.
pub fn plan(footprint: u64, steps: &[&str], rounds: usize) -> String {
    let round: String = steps.iter().map(|step| format!(" wait {step}")).collect();
    let (size, rounds) = (footprint / MIB, round.repeat(rounds));
    format!("bellows.balloon=off wait load:size={size}M{rounds} wait verify")
}

/// What every benchmark is given.
pub struct Bench {
    pub host: Host,
    pub corpus: Corpus,
    pub out: PathBuf,
    pub trials: Vec<String>,
    pub is_quick: bool,
}

impl Bench {
    /// Whether the trial of that name was asked for.
    pub fn wants(&self, trial: &impl ToString) -> bool {
        let name = trial.to_string().to_lowercase();
        let holds = |words: &String| {
            words
                .to_lowercase()
                .split_whitespace()
                .all(|word| name.contains(word))
        };
        self.trials.is_empty() || self.trials.iter().any(holds)
    }

    /// A daemon that refuses nothing, and compresses as fast as it can when asked.
    pub fn daemon(&self) -> Result<Daemon<'_>> {
        let mut daemon = Daemon::start(&self.host, 1 << 40, "ring_cpu_percent = 100")?;
        daemon.meter_slowly();
        Ok(daemon)
    }

    pub fn guest<'a>(
        &self,
        daemon: &'a Daemon,
        mut request: Value,
        plan: &str,
    ) -> Result<Guest<'a>> {
        let disk = self.corpus.mixture()?;
        request["disks"] = json!([format!("{},readonly=on", disk.display())]);
        daemon.boot_bare(request, plan)
    }

    pub fn baseline(&self, memory: u64, plan: &str) -> Result<Vm<Unpaged>> {
        let disk = self.corpus.mixture()?;
        Baseline {
            memory,
            disk,
            ..Baseline::default()
        }
        .boot(&self.host, plan)
    }
}

/// The ids of a process's threads.
pub fn threads(pid: Option<u32>) -> Result<Vec<i32>> {
    let pid = pid.context("the status names no such process")?;
    fs::read_dir(format!("/proc/{pid}/task"))?
        .map(|entry| Ok(entry?.file_name().to_string_lossy().parse()?))
        .collect()
}

/// The CPU time that a process's threads have used.
pub fn cpu_time(pid: Option<u32>) -> Result<Duration> {
    let of_thread = |thread| {
        let figures = fs::read_to_string(format!("/proc/{thread}/schedstat"))?;
        let nanos = figures.split(' ').next().unwrap_or_default().parse()?;
        Ok(Duration::from_nanos(nanos))
    };
    threads(pid)?.into_iter().map(of_thread).sum()
}
