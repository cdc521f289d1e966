//! One application under one system at one size, in a lab of its own.

use std::fmt;
use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_integration_tests::{Host, Lab, MIB, Piped, Vm, bellows_binary, counter, output};
use serde::{Deserialize, Serialize};

use super::guest::{self, Application, Image, Summary};
use super::system::{System, cgroup};
use crate::{lab_job, swap};

const ROUND_SECONDS: u32 = 10;
const ROUNDS: u32 = 3;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trial {
    pub application: Application,
    pub system: System,
    /// It gets one part in this many of the footprint.
    pub parts: u64,
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{:?} 1/{} {:?}",
            self.application, self.parts, self.system
        )
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Round {
    pub per_second: f64,
    pub p99_millis: f64,
    /// For 1,000 operations: faults on pages that the host had taken, and the guest's major faults.
    pub faults: f64,
    /// The share of the time that the CPU worked outside the guest, in percent.
    pub host_cpu: f64,
    /// For an operation, on all of the host's disks.
    pub read_kib: f64,
    pub written_kib: f64,
    /// What the kernel charges to the VM and its helpers as the round ends, with zram's pool.
    pub host_mib: f64,
}

/// What the host has counted so far.
struct Counts {
    at: Instant,
    faults: u64,
    /// In hundredths of a second.
    host_cpu: u64,
    traffic: [u64; 2],
    charged: u64,
}

/// Runs trials that differ only in size, from the largest, on one guest in a new lab.
pub fn run(trials: &[Trial], image: &Image) -> Result<Vec<Vec<Round>>> {
    let lab = Lab::with_zswap("6.12", &bellows_binary()?)?;
    let files = [&image.kernel, &image.initrd, &image.functions];
    let lab = files
        .into_iter()
        .cloned()
        .fold(lab.with_qemu()?.disk(&image.root), Lab::file);
    let image = Image {
        root: "/dev/vdc".into(),
        ..image.clone()
    };
    lab_job::run(
        lab,
        "applications",
        &(trials, image),
        Duration::from_secs(1800),
    )
}

/// Runs them in this lab.
pub fn measure(
    trials: &[Trial],
    host: &Host,
    image: &Image,
    spare: &Path,
) -> Result<Vec<Vec<Round>>> {
    // All VMs of a host share their programs, so those are read before any cgroup is charged.
    let read = "cat /usr/bin/* /lib/*/*.so* /usr/share/*/*.bin \"$@\" >/dev/null";
    output(
        Command::new("sh")
            .args(["-c", read, "sh"])
            .args([&image.kernel, &image.initrd]),
    )?;
    let Trial {
        application,
        system,
        ..
    } = trials[0];
    let (limit, mut vm) = system.boot(host, image, application, trials[0].share(), spare)?;
    application.start(&mut vm)?;
    let measure = |trial: &Trial| {
        limit.lower(&mut vm, trial.share())?;
        trial.rounds(&mut vm)
    };
    trials.iter().map(measure).collect()
}

impl Trial {
    fn share(self) -> u64 {
        self.application.footprint() / MIB / self.parts * MIB
    }

    fn rounds(self, vm: &mut Vm<Piped>) -> Result<Vec<Round>> {
        let (warm_up, seconds) = (self.application.warm_up_seconds(), ROUNDS * ROUND_SECONDS);
        self.application.begin(vm, warm_up, seconds, self.parts)?;
        let (began, starts) = (
            Instant::now(),
            (0..=ROUNDS).map(|round| round * ROUND_SECONDS),
        );
        let count_at = |start: u32| {
            thread::sleep(
                Duration::from_secs((warm_up + start).into()).saturating_sub(began.elapsed()),
            );
            self.count(vm)
        };
        let counts = starts.clone().map(count_at).collect::<Result<Vec<_>>>()?;
        let guest_faults = guest::finish(vm, seconds)?;
        let round = |(pair, start): (&[Counts], u32)| {
            let (before, after) = (&pair[0], &pair[1]);
            let Summary {
                per_second,
                p99_millis,
            } = Summary::of(vm, start, ROUND_SECONDS)?;
            let rate = |count: fn(&Counts) -> u64| {
                count(after).saturating_sub(count(before)) as f64
                    / (after.at - before.at).as_secs_f64()
            };
            Ok(Round {
                per_second,
                p99_millis,
                faults: (rate(|it| it.faults) + guest_faults) * 1e3 / per_second,
                host_cpu: rate(|it| it.host_cpu),
                read_kib: rate(|it| it.traffic[0]) / 1024.0 / per_second,
                written_kib: rate(|it| it.traffic[1]) / 1024.0 / per_second,
                host_mib: after.charged as f64 / MIB as f64,
            })
        };
        counts.windows(2).zip(starts).map(round).collect()
    }

    fn count(self, vm: &mut Vm<Piped>) -> Result<Counts> {
        let faults = match self.system {
            System::Bellows => vm.status()?.fault_latency.buckets.iter().sum(),
            _ => counter(&fs::read_to_string("/proc/vmstat")?, "pgmajfault")?,
        };
        let ticks = |column| swap::column("/proc/stat", column);
        let busy: Result<u64> = [1, 2, 3, 6, 7].into_iter().map(ticks).sum();
        let mut traffic = [0, 0];
        for disk in ["vda", "vdb", "vdc"] {
            let [read, written] = swap::traffic(disk)?;
            traffic = [traffic[0] + read, traffic[1] + written];
        }
        Ok(Counts {
            at: Instant::now(),
            faults,
            // User time includes the guest's.
            host_cpu: busy?.saturating_sub(ticks(9)?),
            traffic,
            charged: cgroup().charge()?.current + swap::zram_pool()?,
        })
    }
}
