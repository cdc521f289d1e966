//! The DRAM of clones in one block, against that of as many separate restores.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{Daemon, Guest, MIB, Status, mib, status_field};
use serde_json::json;

use super::files::in_mib;
use super::table::Table;
use super::{redis, requests};
use crate::stats::Sample;

/// A block has settled when its DRAM has moved by less than a MiB for this long.
const QUIET: Duration = Duration::from_millis(700);

/// What the kernel counts, in bytes.
#[derive(Default)]
struct Dram {
    ram: u64,
    /// What pagers hold of the snapshot.
    snapshot: u64,
    /// The pagers' other files, and their heaps.
    rest: u64,
    /// The VMMs' own memory, which is outside their blocks.
    vmms: u64,
}

impl Dram {
    fn of_pager(pager: Option<u32>) -> Result<Self> {
        let pid = pager.context("there is no pager")?;
        let mut files = HashMap::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            let path = entry?.path();
            // A descriptor may be closed meanwhile.
            if let (Ok(name), Ok(metadata)) = (fs::read_link(&path), fs::metadata(&path)) {
                let name = name.to_string_lossy().into_owned();
                files.insert((name, metadata.ino()), metadata.blocks() * 512);
            }
        }
        let [all, ram, snapshot] = ["", "bellows-ram", "bellows-snapshot"].map(|kind| {
            let prefix = format!("/memfd:{kind}");
            let named = files
                .iter()
                .filter(|((name, _), _)| name.starts_with(&prefix));
            named.map(|(_, bytes)| bytes).sum::<u64>()
        });
        let rest = all - ram - snapshot + anonymous(pager)?;
        Ok(Self {
            ram,
            snapshot,
            rest,
            vmms: 0,
        })
    }

    /// Adds the block that these VMs make up, once it has settled.
    fn add_block(&mut self, daemon: &Daemon, vms: &[Status]) -> Result<()> {
        let (mut block, mut since) = (Self::default(), Instant::now());
        let mut anchor = 0;
        daemon.wait_for("the block to settle", || {
            block = Self::of_pager(vms[0].pager_pid)?;
            if block.total().abs_diff(anchor) >= MIB {
                (anchor, since) = (block.total(), Instant::now());
            }
            Ok(since.elapsed() >= QUIET)
        })?;
        self.ram += block.ram;
        self.snapshot += block.snapshot;
        self.rest += block.rest;
        self.vmms += (vms.iter().map(|vm| anonymous(vm.vmm_pid))).sum::<Result<u64>>()?;
        Ok(())
    }

    fn total(&self) -> u64 {
        self.ram + self.snapshot + self.rest
    }

    fn report(&self, title: &str) -> Sample {
        let [ram, snapshot, rest, vmms] = [self.ram, self.snapshot, self.rest, self.vmms].map(mib);
        println!(
            "{title}: {ram} of RAM, {snapshot} of the snapshot, {rest} else; their QEMUs {vmms} more"
        );
        Sample(vec![in_mib(self.total())])
    }
}

fn anonymous(pid: Option<u32>) -> Result<u64> {
    let kib = pid.and_then(|pid| status_field(pid, "RssAnon:"));
    Ok(1024 * kib.context("the process has gone")?)
}

/// A snapshot of the Redis guest.
pub struct Original<'a> {
    pub file: &'a Path,
    pub dram: u64,
    pub digest: &'a str,
}

/// The clones' block buys what the restores do together. The nth of each serves the same requests.
pub fn run(daemon: &Daemon, original: &Original, count: usize, table: &mut Table) -> Result<()> {
    let (mut separate, mut answers) = (Dram::default(), Vec::new());
    for number in 1..=count {
        let guest = ("separate", Guest::Linux);
        let mut vm = requests::restore(daemon, guest, original.file, |_| Ok(()))?.vm;
        answers.push(redis::serve(&mut vm, number)?);
        separate.add_block(daemon, &[vm.status()?])?;
        requests::delete(daemon, "separate")?;
    }

    let block = json!({"name": "clones", "dram": original.dram * count as u64});
    daemon.api().post("/v1/blocks", &block)?;
    let request =
        json!({"file": original.file, "count": count, "block": "clones", "name": "clone"});
    let started = Instant::now();
    daemon.api().post("/v1/clones", &request)?;
    println!("{count} clones took {:.1?} to make", started.elapsed());
    let (mut together, mut vms) = (Dram::default(), Vec::new());
    for (number, expected) in (1..).zip(&answers) {
        let mut vm = daemon.resumed(&format!("clone-{number}"), Guest::Linux)?;
        let answer = redis::serve(&mut vm, number)?;
        ensure!(
            answer == *expected,
            "clone {number} gave other answers: {answer}"
        );
        vms.push(vm);
    }
    let statuses: Result<Vec<_>> = vms.iter_mut().map(|vm| vm.status()).collect();
    together.add_block(daemon, &statuses?)?;
    let figures = [
        &together.report("Clones"),
        &separate.report("Separate restores"),
    ];
    table.compare(&format!("DRAM for {count} clones, MiB"), figures, 1.0 / 3.0);
    redis::check_digest(&mut vms[0], original.digest, "cloning")?;
    (1..=count).try_for_each(|number| requests::delete(daemon, &format!("clone-{number}")))
}
