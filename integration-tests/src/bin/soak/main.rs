//! Runs mixed guests under a daemon while everything that can go wrong does.
//!
//! It fails on corruption, a hang, a breach of a limit, or growth in descriptors or memory.
//! `docs/internals/testing.md` says what it does.

mod growth;
mod tenant;
mod trouble;

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bellows_integration_tests::{Daemon, Host, MIB, SmallDisk, Vmm, mib, take_notes};
use clap::Parser;

use crate::growth::Growth;
use crate::tenant::Tenant;
use crate::trouble::Trouble;

const HOST_DRAM: u64 = 1536 * MIB;
const SPILL_DISK: u64 = 768 * MIB;
const TICK: Duration = Duration::from_millis(20);
const REPORT_EVERY: Duration = Duration::from_secs(60);

#[derive(Parser)]
struct Args {
    /// How long to run
    #[arg(long, default_value_t = 30)]
    minutes: u32,
    /// Decides the guests and the troubles, though not their timing
    #[arg(long, default_value_t = 1)]
    seed: u64,
}

fn soak(args: &Args) -> Result<()> {
    let disk = SmallDisk::mount(SPILL_DISK)?;
    let host = Host::new(Vmm::for_bare())?;
    let config = format!("spill_dir = {:?}", disk.path());
    let daemon = Daemon::start_durable(&host, HOST_DRAM, &config)?;
    let mut rng = fastrand::Rng::with_seed(args.seed);
    let mut tenants = Tenant::all(&daemon, &mut rng)?;
    let (mut trouble, mut growth) = (Trouble::new(&daemon, &disk), Growth::default());

    let (started, length) = (Instant::now(), Duration::from_secs(60) * args.minutes);
    let mut next_report = REPORT_EVERY;
    while started.elapsed() < length {
        // Restarts would hide growth, so the daemon is left alone after the first third.
        let early = started.elapsed() < length / 3;
        trouble.stir(&mut tenants, &mut rng, early)?;
        for tenant in &mut tenants {
            tenant.watch(&daemon, trouble.conditions(), &mut rng)?;
        }
        if !early {
            growth.sample(&daemon, &tenants)?;
        }
        if started.elapsed() >= next_report {
            let passed: u32 = tenants.iter().map(|tenant| tenant.passed).sum();
            println!("{next_report:?}: {passed} guests intact; {trouble}");
            next_report += REPORT_EVERY;
        }
        thread::sleep(TICK);
    }

    // Each guest that is still at work must come to its last check.
    trouble.calm()?;
    tenants.iter_mut().for_each(Tenant::retire);
    while tenants.iter().any(Tenant::is_busy) {
        for tenant in &mut tenants {
            tenant.watch(&daemon, trouble.conditions(), &mut rng)?;
        }
        thread::sleep(TICK);
    }
    for tenant in &tenants {
        let (name, closest) = (tenant.name, mib(tenant.closest));
        println!(
            "{name}: {} intact, never within {closest} of its limit",
            tenant.passed
        );
    }
    println!("{trouble}");
    growth.judge()?;
    daemon.finish()
}

fn main() -> ExitCode {
    let outcome = soak(&Args::parse());
    print!("{}", take_notes());
    match outcome {
        Ok(()) => println!("the soak passed"),
        Err(error) => {
            eprintln!("the soak failed: {error:#}");
            return ExitCode::FAILURE;
        }
    }
    ExitCode::SUCCESS
}
