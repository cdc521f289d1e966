//! One name on the host, under which guest after guest runs a self-checking workload.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, GRACE, MIB, Reading, Status, Vmm};
use fastrand::Rng;
use serde_json::json;

/// The block that two tenants share. Its pager is never killed, so that its growth shows.
pub const POOL: &str = "pool";
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// A guest that prints nothing for this long, with nothing in its way, hangs. So does a shrink.
const PATIENCE: Duration = Duration::from_secs(120);
/// Only a guest that has passed its last check prints one of these.
const INTACT: [&str; 2] = ["step=sleep", "soak: intact"];

/// What excuses a guest, or keeps it out of sight.
#[derive(Clone, Copy)]
pub struct Conditions {
    pub disk_full: bool,
    pub daemon_away: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Bare(Vmm),
    /// Bare, with incompressible data and no balloon.
    Spiller,
    Linux,
}

pub struct Tenant {
    pub name: &'static str,
    pub block: &'static str,
    kind: Kind,
    /// The range in which its block's purchase is changed.
    pub purchases: std::ops::Range<u64>,
    pub pager: Option<u32>,
    /// How many of its guests have ended intact.
    pub passed: u32,
    /// The least by which its block has stayed under its limit.
    pub closest: u64,
    dram: u64,
    /// The purchase, or the higher one that it is still coming down from.
    ceiling: u64,
    lowered_at: Instant,
    running: bool,
    retired: bool,
    log: String,
    heard_at: Instant,
    looked_at: Instant,
}

impl Tenant {
    pub fn all(daemon: &Daemon, rng: &mut Rng) -> Result<Vec<Self>> {
        let bare = Kind::Bare(Vmm::for_bare());
        let mut tenants = Vec::new();
        for (name, block, kind, mib) in [
            ("own", "own", bare, 48..160),
            ("qemu", "qemu", Kind::Bare(Vmm::Qemu), 48..160),
            ("spiller", "spiller", Kind::Spiller, 48..96),
            ("linux", "linux", Kind::Linux, 112..256),
            ("left", POOL, bare, 96..256),
            ("right", POOL, bare, 96..256),
        ] {
            let dram = mib.start * MIB;
            if name != "right" {
                let request = json!({"name": block, "dram": dram});
                daemon.api().post("/v1/blocks", &request)?;
            }
            let mut tenant = Self {
                name,
                block,
                kind,
                purchases: dram..mib.end * MIB,
                pager: None,
                passed: 0,
                closest: u64::MAX,
                dram,
                ceiling: dram,
                lowered_at: Instant::now(),
                running: false,
                retired: false,
                log: String::new(),
                heard_at: Instant::now(),
                looked_at: Instant::now(),
            };
            tenant.start(daemon, rng)?;
            tenants.push(tenant);
        }
        Ok(tenants)
    }

    fn steps(&self, rng: &mut Rng) -> String {
        let kinds = ["compressible", "mixed", "changing"];
        let (data, size) = match self.kind {
            Kind::Spiller => ("random", rng.u64(96..160)),
            _ => (kinds[rng.usize(..3)], rng.u64(96..200)),
        };
        let mut steps = format!("--seed {} fill:size={size}M,data={data}", rng.u32(..));
        for _ in 0..rng.u8(2..5) {
            let access = [
                "uniform",
                "sequential",
                "skewed,hot=16M",
                "scan,hot=8M",
                "graph",
            ];
            let (access, writes) = (access[rng.usize(..5)], rng.u8(..60));
            steps += &format!(
                " run:access={access},writes={writes},seconds={}",
                rng.u8(3..12)
            );
            match rng.u8(..6) {
                0 => steps += &format!(" verify free fill:size={size}M,data={data}"),
                1 if self.kind != Kind::Spiller => steps += " rewrite:data=mixed",
                _ => {}
            }
        }
        steps + " verify"
    }

    fn start(&mut self, daemon: &Daemon, rng: &mut Rng) -> Result<()> {
        let format = ["auto", "auto", "lz4", "zstd"][rng.usize(..4)];
        let mut request =
            json!({"name": self.name, "memory": "384M", "block": self.block, "format": format});
        let steps = self.steps(rng);
        let bare_steps = format!("{steps} sleep:seconds=3600");
        match self.kind {
            Kind::Bare(vmm) => {
                request = daemon.bare_request(request, &bare_steps)?;
                request["vmm"] = vmm.name().into();
            }
            Kind::Spiller => {
                request =
                    daemon.bare_request(request, &format!("bellows.balloon=off {bare_steps}"))?;
            }
            Kind::Linux => {
                let run = format!(
                    "bellows-workload {steps} && while sleep 1; do echo {}; done",
                    INTACT[1]
                );
                request["cmdline"] =
                    format!("console=ttyS0 quiet panic=-1 bellows.run=\"{run}\"").into();
            }
        }
        let status: Status = serde_json::from_value(daemon.api().post("/v1/vms", &request)?)?;
        (self.running, self.pager, self.heard_at) = (true, status.pager_pid, Instant::now());
        Ok(())
    }

    /// Takes note of a change in its block's purchase, just before it is made.
    pub fn buy(&mut self, dram: u64) {
        (self.dram, self.ceiling) = (dram, self.ceiling.max(dram));
        self.lowered_at = Instant::now();
    }

    /// It starts no more guests.
    pub fn retire(&mut self) {
        self.retired = true;
    }

    pub fn is_busy(&self) -> bool {
        self.running
    }

    /// Checks the limit against the kernel's figures, and now and then looks at the guest.
    pub fn watch(&mut self, daemon: &Daemon, now: Conditions, rng: &mut Rng) -> Result<()> {
        let name = self.name;
        if now.disk_full {
            (self.heard_at, self.lowered_at) = (Instant::now(), Instant::now());
        }
        let reading = self.pager.and_then(|pager| Reading::of_pager(pager).ok());
        if let Some(used) = reading.map(|files| files.total()).filter(|&used| used > 0) {
            let limit = self.ceiling + GRACE;
            ensure!(used <= limit, "{name} holds {used} of {limit} bytes");
            self.closest = self.closest.min(limit - used);
            // Once it is inside a new purchase that its pager has heard of, it must stay there.
            if used <= self.dram && self.lowered_at.elapsed() > 4 * LOOK_EVERY {
                self.ceiling = self.dram;
            }
            let shrinks = used <= self.dram + GRACE || self.lowered_at.elapsed() < PATIENCE;
            ensure!(shrinks, "{name} does not come down to its purchase");
        }
        if !self.running || now.daemon_away || self.looked_at.elapsed() < LOOK_EVERY {
            return Ok(());
        }
        self.looked_at = Instant::now();
        let (api, path) = (daemon.api(), format!("/v1/vms/{name}"));
        let status: Status = serde_json::from_value(api.get(&path)?)?;
        let log = api.text(&format!("{path}/log"))?;
        let alive = ["running", "paused"].contains(&&*status.state);
        ensure!(
            alive && !log.contains("corrupt"),
            "{name} has ended: {:?}",
            status.reason
        );
        self.pager = status.pager_pid;
        if log != self.log {
            (self.log, self.heard_at) = (log, Instant::now());
        }
        ensure!(self.heard_at.elapsed() < PATIENCE, "{name} hangs");
        if INTACT.iter().any(|marker| self.log.contains(marker)) {
            api.delete(&path)?;
            (self.running, self.pager, self.passed) = (false, None, self.passed + 1);
            if !self.retired {
                self.start(daemon, rng)?;
            }
        }
        Ok(())
    }
}
