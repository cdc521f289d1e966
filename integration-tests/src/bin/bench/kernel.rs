//! The same guest under the same DRAM cap with Bellows, zswap and zram, and with huge pages.
//!
//! This changes the host's swap and cgroups, so it runs in the lab and its times are emulated.

use std::fs;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{
    Baseline, Cgroup, Lab, Link, MIB, Vm, bellows_binary, output, swap_device,
};
use memmap2::{Advice, MmapMut};
use serde_json::json;

use crate::plot::Bars;
use crate::rig::Bench;
use crate::stats::Sample;

const CAP: u64 = 64 * MIB;
const MEMORY: u64 = 448 * MIB;
/// Data is loaded in steps of this size, up to `MOST`. Times are taken at `TIMED`.
const STEP: u64 = 16 * MIB;
const TIMED: u64 = 128 * MIB;
const MOST: u64 = 416 * MIB;
/// The uncompressed memory that a guest is left with, as under Bellows' floor.
const FLOOR: u64 = CAP / 16;
/// This much may reach the disk before a guest counts as no longer held in DRAM.
const TOLERANCE: u64 = MIB;
const HELD: &str = "held MiB: ";

pub fn run(bench: &Bench) -> Result<()> {
    if let Some(disk) = swap_device() {
        return compare(bench, &disk);
    }
    let lab = Lab::with_zswap("6.12", &bellows_binary()?)?
        .program("bench", std::env::current_exe()?)
        .file(bench.corpus.mixture()?);
    let out = bench.out.to_string_lossy().replace('\'', r"'\''");
    let command = format!("BELLOWS_TEST_TIMEOUT=1800 bench kernel --out '{out}'");
    let (mut names, mut held) = (Vec::new(), Vec::new());
    println!("Emulated, under a cap of {} MiB:", CAP / MIB);
    let status = lab.run(&command, Duration::from_secs(3600), |line| {
        if let Some((name, rest)) = line.split_once(": ").filter(|_| !line.starts_with(' ')) {
            println!("{line}");
            if let Some(Ok(size)) = rest.split_once(HELD).map(|(_, size)| size.parse::<f64>()) {
                names.push(name.to_owned());
                held.push(size);
            }
        }
    })?;
    ensure!(status == 0, "the comparison failed in the lab");
    native_page_sizes()?;
    Bars {
        title: "Data held in 64 MiB of DRAM before any goes to disk",
        unit: "MiB",
        groups: &names.iter().map(String::as_str).collect::<Vec<_>>(),
        series: vec![("guest data", held)],
    }
    .save(&bench.out.join("kernel.svg"))
}

fn plan() -> String {
    let load =
        |bytes: u64| format!(" wait load:size={}M", STEP / MIB).repeat((bytes / STEP) as usize);
    let timed = "wait run:access=sequential wait run:access=uniform,seconds=8";
    format!(
        "bellows.balloon=off{} {timed}{} wait",
        load(TIMED),
        load(MOST - TIMED)
    )
}

/// Says whether a guest is still held in DRAM.
type Fits<'a, L> = &'a mut dyn FnMut(&mut Vm<L>) -> Result<bool>;

/// Loads data until `fits`, which is asked after each step, says no. With no `fits` it only times.
fn exercise<L: Link>(name: &str, vm: &mut Vm<L>, mut fits: Option<Fits<'_, L>>) -> Result<()> {
    let (mut held, mut in_dram, mut loading, mut times) = (0, true, 0.0, String::new());
    for loaded in (STEP..=MOST).step_by(STEP.try_into()?) {
        loading += match vm.time() {
            Ok(step) => step.seconds,
            Err(error) if loaded > TIMED && format!("{error:#}").contains("SIGKILL") => {
                times += ", killed for lack of memory in the end";
                break;
            }
            Err(error) => return Err(error),
        };
        if let Some(fits) = &mut fits {
            in_dram &= fits(vm)?;
        }
        held = if in_dram { loaded } else { held };
        if loaded == TIMED {
            let (sequential, random) = (vm.time()?.seconds, vm.time()?.rate());
            times = format!(
                "load {loading:.1} s, sequential pass {sequential:.1} s, {random:.0} random accesses a second"
            );
        }
        if loaded >= TIMED && !(in_dram && fits.is_some()) {
            break;
        }
    }
    match fits {
        Some(_) => println!("{name}: {times}; {HELD}{}", held / MIB),
        None => println!("{name}: {times}"),
    }
    Ok(())
}

fn compare(bench: &Bench, disk: &Path) -> Result<()> {
    // Reading it here keeps its page cache off the capped cgroups' bills.
    std::io::copy(
        &mut fs::File::open(bench.corpus.mixture()?)?,
        &mut std::io::sink(),
    )?;
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+memory")?;
    {
        let daemon = bench.daemon()?;
        let request = json!({"name": "capped", "memory": MEMORY, "dram": CAP});
        let mut vm = bench.guest(&daemon, request, &plan())?;
        exercise(
            "Bellows",
            &mut vm,
            Some(&mut |vm| {
                let status = vm.settle()?;
                Ok(status.peak_spilled_bytes <= TOLERANCE && status.used_bytes <= CAP)
            }),
        )?;
    }
    with_zswap(bench, disk, "zstd")?;
    with_zram(bench, "zstd")?;
    with_zram(bench, "lz4")?;
    set("/proc/sys/vm/nr_hugepages", MEMORY / (2 * MIB))?;
    for (name, huge_pages) in [
        ("no cap, 4 KiB pages", false),
        ("no cap, 2 MiB pages", true),
    ] {
        let baseline = Baseline {
            huge_pages,
            ..guest(bench)?
        };
        exercise(name, &mut baseline.boot(&bench.host, &plan())?, None)?;
    }
    Ok(())
}

fn guest(bench: &Bench) -> Result<Baseline> {
    Ok(Baseline {
        memory: MEMORY,
        disk: bench.corpus.mixture()?,
        ..Baseline::default()
    })
}

fn set(path: &str, value: impl ToString) -> Result<()> {
    fs::write(path, value.to_string()).with_context(|| format!("cannot write {path}"))
}

/// The number in a column of a file that has one line.
fn column(path: &str, index: usize) -> Result<u64> {
    let text = fs::read_to_string(path)?;
    Ok(text
        .split_whitespace()
        .nth(index)
        .context("the line is too short")?
        .parse()?)
}

/// Boots the guest in a new cgroup. The cap that is returned leaves out the VMM's own memory, as
/// Bellows' does.
fn boot_capped(bench: &Bench, name: &str) -> Result<(Vm<impl Link + use<>>, Cgroup, u64)> {
    let folder = PathBuf::from("/sys/fs/cgroup").join(name);
    fs::create_dir(&folder)?;
    let cgroup = Cgroup::new(&folder);
    let vm = Baseline {
        cgroup: Some(folder),
        ..guest(bench)?
    }
    .boot(&bench.host, &plan())?;
    let charge = cgroup.charge()?;
    let cap = CAP + charge.current - charge.shmem;
    cgroup.write("memory.max", cap)?;
    Ok((vm, cgroup, cap))
}

/// The cgroup is charged for zswap's pool.
fn with_zswap(bench: &Bench, disk: &Path, codec: &str) -> Result<()> {
    for (parameter, value) in [
        ("zpool", "zsmalloc"),
        ("compressor", codec),
        ("shrinker_enabled", "N"),
        ("enabled", "Y"),
    ] {
        set(&format!("/sys/module/zswap/parameters/{parameter}"), value)?;
    }
    output(Command::new("swapon").arg(disk))?;
    let statistics = format!("/sys/block/{}/stat", disk.strip_prefix("/dev")?.display());
    let written = || Ok::<_, anyhow::Error>(column(&statistics, 6)? * 512);
    let before = written()?;
    let (mut vm, cgroup, _) = boot_capped(bench, &format!("zswap-{codec}"))?;
    // A pool that may fill the cgroup gets the VMM killed before anything is written back.
    cgroup.write("memory.zswap.max", CAP - FLOOR)?;
    exercise(
        &format!("zswap {codec}"),
        &mut vm,
        Some(&mut |_| Ok(written()? - before <= TOLERANCE)),
    )?;
    drop(vm);
    output(Command::new("swapoff").arg(disk))?;
    set("/sys/module/zswap/parameters/enabled", "N")
}

/// No cgroup is charged for zram's pool, so the cgroup's limit is lowered by it after each step.
fn with_zram(bench: &Bench, codec: &str) -> Result<()> {
    set("/sys/block/zram0/comp_algorithm", codec)?;
    set("/sys/block/zram0/disksize", MEMORY)?;
    output(Command::new("mkswap").arg("/dev/zram0"))?;
    output(Command::new("swapon").arg("/dev/zram0"))?;
    // Swap read-ahead only costs a device that has no seeks.
    set("/proc/sys/vm/page-cluster", 0)?;
    let (mut vm, cgroup, cap) = boot_capped(bench, &format!("zram-{codec}"))?;
    exercise(
        &format!("zram {codec}"),
        &mut vm,
        Some(&mut |_| loop {
            let pool = column("/sys/block/zram0/mm_stat", 2)?;
            if pool + FLOOR > CAP {
                return Ok(false);
            }
            if pool + cgroup.charge()?.current <= cap {
                return Ok(true);
            }
            cgroup.write("memory.max", cap - pool - MIB / 2)?;
        }),
    )?;
    drop(vm);
    set("/proc/sys/vm/page-cluster", 3)?;
    output(Command::new("swapoff").arg("/dev/zram0"))?;
    set("/sys/block/zram0/reset", 1)
}

/// The lab has no real TLB, so that part of the cost is measured in a process of the host.
fn native_page_sizes() -> Result<()> {
    const BYTES: usize = 1 << 30;
    if fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled")?.contains("[never]") {
        println!("Not measured natively: transparent huge pages are off");
        return Ok(());
    }
    let map = |advice| {
        let mut memory = MmapMut::map_anon(BYTES)?;
        memory.advise(advice)?;
        memory.fill(1);
        anyhow::Ok(memory)
    };
    // Each address depends on the byte before it, as when a program follows pointers.
    let chase = |memory: &[u8]| {
        let started = Instant::now();
        black_box((0..2_000_000).fold(1_usize, |state, _| {
            (state + usize::from(memory[(state >> 32) % BYTES])).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        }));
        started.elapsed().as_secs_f64()
    };
    let (small, huge) = (map(Advice::NoHugePage)?, map(Advice::HugePage)?);
    let ratios = Sample((0..7).map(|_| chase(&small) / chase(&huge)).collect());
    println!(
        "Native, chasing pointers over 1 GiB: 4 KiB pages take {ratios} of the time of 2 MiB pages"
    );
    Ok(())
}
