//! The benchmarks behind `docs/performance.md`. Each runs its baselines alongside.

mod advice;
mod api;
mod applications;
mod boot;
mod collocation;
mod compresso;
mod corpus;
mod density;
mod faults;
mod formats;
mod idle;
mod kernel;
mod lab_job;
mod page_cache;
mod paper_data;
mod pins;
mod plot;
mod rig;
mod scale;
mod snapshots;
mod stats;
mod steady;
mod stock;
mod swap;
mod threads;
mod uniform;

use std::path::PathBuf;

use anyhow::Result;
use bellows_integration_tests::{Host, Skip, Vmm};
use clap::{Parser, ValueEnum};

use self::corpus::Corpus;
use self::rig::Bench;

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Benchmark {
    /// Four real applications against zswap, zram and a smaller VM, in the lab
    Applications,
    /// Their speed against DRAM in each format, and the advice for them
    Curves,
    /// A guest at 4:1 that reads an incompressible file, against QEMU alone
    PageCache,
    /// Linux's boot in the least DRAM, against no limit
    Boot,
    /// Cold memory of Linux guests against per-page lz4 and zstd
    Density,
    /// The same memory in every format
    Formats,
    /// The CPU that the predictor saves, and the density that it loses
    Predictor,
    /// Advised sizes against a sweep of real runs
    Advice,
    /// Random and sequential faults against a bare handler
    Faults,
    /// Loading and faults, with the pin test and without
    Pins,
    /// A guest that fits, and one with half its footprint, against huge pages with no pager
    Steady,
    /// Uniform reads under the default format and the fixed ones
    Uniform,
    /// Metadata, and fragmentation after churn
    Churn,
    /// A guest ten times the size
    Scale,
    /// A guest of 512 GiB that touches 1 GiB
    Sparse,
    /// The daemon and pagers of 100 idle guests
    Idle,
    /// One pager for more and more vCPUs, against a bare handler for each
    Vcpus,
    /// One vCPU's faults, while another's wait for a slow spill disk
    SlowSpill,
    /// A graph job beside three neighbours
    Collocation,
    /// zswap, zram and huge pages, in the lab
    Kernel,
    /// The API, with many blocks and many guests
    Api,
    /// Snapshots, clones and migration, against QEMU's own migration
    Snapshots,
}

#[derive(Parser)]
#[command(about = "Measures Bellows against its baselines")]
struct Args {
    /// What to run, if not everything
    benchmarks: Vec<Benchmark>,
    /// Where plots go, and where images of guests' memory are kept between runs
    #[arg(long, default_value = "target/bench")]
    out: PathBuf,
    /// Run only the trials whose names hold all of these words; may be repeated
    #[arg(long, value_name = "WORDS")]
    trials: Vec<String>,
    /// Run `snapshots` small, only to see that it works
    #[arg(long)]
    quick: bool,
}

fn main() -> Result<()> {
    let args = Args::parse();
    std::fs::create_dir_all(&args.out)?;
    let out = args.out.canonicalize()?;
    let bench = Bench {
        host: Host::new(Vmm::Builtin)?,
        corpus: Corpus::in_folder(&out),
        out,
        trials: args.trials,
        is_quick: args.quick,
    };
    let chosen = match &args.benchmarks[..] {
        [] => Benchmark::value_variants(),
        some => some,
    };
    for benchmark in chosen {
        println!("\n== {benchmark:?}");
        let outcome = match benchmark {
            Benchmark::Applications => applications::run(&bench),
            Benchmark::Curves => applications::curves::run(&bench),
            Benchmark::PageCache => page_cache::run(&bench),
            Benchmark::Boot => boot::run(),
            Benchmark::Density => density::run(&bench),
            Benchmark::Formats => formats::run(&bench),
            Benchmark::Predictor => formats::predictor(&bench),
            Benchmark::Advice => advice::run(&bench),
            Benchmark::Faults => faults::run(&bench),
            Benchmark::Pins => pins::run(&bench),
            Benchmark::Steady => steady::run(&bench),
            Benchmark::Uniform => uniform::run(&bench),
            Benchmark::Churn => density::churn(&bench),
            Benchmark::Scale => scale::run(&bench),
            Benchmark::Sparse => scale::sparse(&bench),
            Benchmark::Idle => idle::run(&bench),
            Benchmark::Vcpus => threads::vcpus(&bench),
            Benchmark::SlowSpill => threads::slow_spill(&bench),
            Benchmark::Collocation => collocation::run(&bench),
            Benchmark::Kernel => kernel::run(&bench),
            Benchmark::Api => api::run(),
            Benchmark::Snapshots => snapshots::run(&bench),
        };
        match outcome.map_err(anyhow::Error::downcast) {
            Ok(()) => {}
            Err(Ok(Skip(reason))) => println!("Not measured: {reason}"),
            Err(Err(error)) => return Err(error),
        }
    }
    Ok(())
}
