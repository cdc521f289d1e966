//! The same bare guest under the same DRAM cap with Bellows, zswap and zram, and with huge pages.
//!
//! This changes the host's swap and cgroups, so it runs in the lab and its times are emulated.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use bellows_integration_tests::{
    Baseline, Cgroup, Lab, Link, MIB, Unpaged, Vm, bellows_binary, swap_device,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::rig::Bench;
use crate::stats::Sample;
use crate::{lab_job, swap};

const CAP: u64 = 256 * MIB;
const MEMORY: u64 = 1024 * MIB;
/// Data is loaded in steps of this size, up to `MOST`. Times are taken at `TIMED`.
const STEP: u64 = 8 * MIB;
const TIMED: u64 = 512 * MIB;
const MOST: u64 = 1000 * MIB;
/// The uncompressed memory that a guest is left with, as under Bellows' floor.
const FLOOR: u64 = CAP / 16;
/// This much may reach the disk before a guest counts as no longer held in DRAM.
const TOLERANCE: u64 = MIB;
/// Rounds of random accesses, after one to warm up.
const ROUNDS: usize = 3;
const RANDOM: &str = " wait run:access=uniform,seconds=8";

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum System {
    Zswap,
    Zram,
    Bellows,
    SmallPages,
    HugePages,
}

#[derive(Default, Serialize, Deserialize)]
struct Figures {
    load_seconds: f64,
    random_rates: Vec<f64>,
    held_bytes: Option<u64>,
}

pub fn run(bench: &Bench) -> Result<()> {
    use System::*;
    if let Some(spare) = swap_device() {
        return lab_job::serve(|(system, mixture): (System, PathBuf)| {
            measure(bench, system, mixture, &spare)
        });
    }
    let mixture = bench.corpus.mixture()?;
    let mut systems = vec![Zswap, Zram, Bellows, SmallPages, HugePages];
    systems.retain(|system| bench.wants(&format!("{system:?}")));
    println!("Emulated, under a cap of {} MiB:", CAP / MIB);
    let outcomes = lab_job::on_each_core(&systems, |system| {
        let lab = Lab::with_zswap("6.12", &bellows_binary()?)?;
        let lab = lab.disk(&mixture);
        let job = (system, "/dev/vdc");
        let figures: Figures = lab_job::run(lab, "kernel", &job, Duration::from_secs(3600))?;
        let held = (figures.held_bytes)
            .map_or(String::new(), |held| format!("; holds {} MiB", held / MIB));
        let (load, rates) = (figures.load_seconds, Sample(figures.random_rates));
        println!("{system:?}: load {load:.1} s, {rates:.0} random accesses a second{held}");
        anyhow::Ok(())
    });
    outcomes.into_iter().collect::<Result<()>>()?;
    if bench.wants(&"held") {
        println!("Bellows holds {} MiB", held_by_bellows(bench)? / MIB);
    }
    Ok(())
}

/// Loads `TIMED`, does so many `rounds` of random accesses, and loads the rest in steps.
fn plan(rounds: usize) -> String {
    let (first, timed) = (TIMED / MIB, RANDOM.repeat(rounds));
    let rest = format!(" wait load:size={}M", STEP / MIB).repeat(((MOST - TIMED) / STEP) as usize);
    format!("bellows.balloon=off wait load:size={first}M{timed}{rest} wait")
}

fn time(vm: &mut Vm<impl Link>) -> Result<Figures> {
    let load_seconds = vm.time()?.seconds;
    vm.advance()?;
    let rates = (0..ROUNDS).map(|_| Ok(vm.time()?.rate()));
    Ok(Figures {
        load_seconds,
        random_rates: rates.collect::<Result<_>>()?,
        held_bytes: None,
    })
}

/// Loads more after `TIMED`, for as long as the guest `fits` in DRAM. Says how much that was.
fn fill<L: Link>(vm: &mut Vm<L>, mut fits: impl FnMut(&mut Vm<L>) -> Result<bool>) -> Result<u64> {
    let mut held = TIMED;
    while held < MOST {
        match vm.advance() {
            Ok(()) if fits(vm)? => held += STEP,
            Err(error) if !format!("{error:#}").contains("SIGKILL") => return Err(error),
            _ => break,
        }
    }
    Ok(held)
}

/// Bytes do not depend on the lab, where the cold tier would take half an hour to fill.
fn held_by_bellows(bench: &Bench) -> Result<u64> {
    let daemon = bench.daemon()?;
    let request = json!({"name": "capped", "memory": MEMORY, "dram": CAP});
    let mut vm = bench.guest(&daemon, request, &plan(0))?;
    vm.advance()?;
    fill(&mut vm, |vm| {
        let status = vm.settle()?;
        Ok(status.peak_spilled_bytes <= TOLERANCE && status.used_bytes <= CAP)
    })
}

fn measure(bench: &Bench, system: System, disk: PathBuf, spare: &Path) -> Result<Figures> {
    swap::set("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    // Swap read-ahead only costs a guest that reads at random.
    swap::read_ahead(0)?;
    let mut guest = Baseline {
        memory: MEMORY,
        disk,
        ..Baseline::default()
    };
    match system {
        System::Bellows => {
            let disks = [format!("{},readonly=on,cache=none", guest.disk.display())];
            let request = json!({"name": "capped", "memory": MEMORY, "dram": CAP, "disks": disks});
            return time(&mut bench.daemon()?.boot_bare(request, &plan(1 + ROUNDS))?);
        }
        System::Zswap => return with_zswap(bench, guest, spare),
        System::Zram => return with_zram(bench, guest),
        System::SmallPages => {}
        System::HugePages => guest.huge_pages = true,
    }
    time(&mut guest.boot(&bench.host, &plan(1 + ROUNDS))?)
}

/// Boots the guest in a new cgroup. The cap that is returned leaves out the VMM's own memory, as
/// Bellows' does.
fn boot_capped(bench: &Bench, mut guest: Baseline) -> Result<(Vm<Unpaged>, Cgroup, u64)> {
    let folder = PathBuf::from("/sys/fs/cgroup/capped");
    fs::create_dir(&folder)?;
    let cgroup = Cgroup::new(&folder);
    guest.cgroup = Some(folder);
    let vm = guest.boot(&bench.host, &plan(1 + ROUNDS))?;
    let charge = cgroup.charge()?;
    let cap = CAP + charge.current - charge.shmem;
    cgroup.write("memory.max", cap)?;
    Ok((vm, cgroup, cap))
}

fn with_zswap(bench: &Bench, guest: Baseline, spare: &Path) -> Result<Figures> {
    swap::zswap(spare)?;
    let (mut vm, cgroup, _) = boot_capped(bench, guest)?;
    // Otherwise the few pages that do not compress would go to the disk long before DRAM is full.
    cgroup.write("memory.zswap.writeback", 0)?;
    let mut figures = time(&mut vm)?;
    let pool = || anyhow::Ok(cgroup.read("memory.zswap.current")?.parse::<u64>()?);
    figures.held_bytes = Some(fill(&mut vm, |_| Ok(pool()? + FLOOR <= CAP))?);
    Ok(figures)
}

fn with_zram(bench: &Bench, guest: Baseline) -> Result<Figures> {
    swap::zram(MEMORY)?;
    let (mut vm, cgroup, cap) = boot_capped(bench, guest)?;
    swap::ZramCharge::start(cgroup, cap);
    let mut figures = time(&mut vm)?;
    figures.held_bytes = Some(fill(&mut vm, |_| Ok(swap::zram_pool()? + FLOOR <= CAP))?);
    Ok(figures)
}
