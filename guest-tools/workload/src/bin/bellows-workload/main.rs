//! Runs a list of workload steps on Linux. `docs/internals/guests.md` is the reference.

mod client;
mod direct;
mod file;
mod memory;
mod meter;
mod runner;
mod zipf;

use std::process::ExitCode;

use bellows_workload::{PREFIX, Plan};

use crate::meter::Failure;

const USAGE: &str = "\
usage: bellows-workload [--seed N] [--threads N] STEP...
       bellows-workload direct SECONDS PATH...
       bellows-workload client redis|http ITEMS SECONDS SEED

  fill:size=SIZE[,data=DATA]     verify     rewrite:data=DATA     free
  run[:access=ACCESS,hot=SIZE,outside=N,writes=PERCENT,read=page|word,passes=N|seconds=N]
  write-file:path=PATH,size=SIZE[,data=DATA]
  verify-file:path=PATH,size=SIZE[,data=DATA,passes=N|seconds=N]
  wait     sleep:seconds=N

  SIZE    a multiple of 4K, such as 64K, 600M or 2G
  DATA    compressible, random, mixed or changing
  ACCESS  sequential, uniform, skewed or scan";

fn run() -> Result<(), Failure> {
    let args = std::env::args_os()
        .skip(1)
        .map(|arg| {
            arg.into_string()
                .map_err(|arg| format!("{arg:?} is not UTF-8"))
        })
        .collect::<Result<Vec<_>, _>>()?;
    if args.iter().any(|arg| arg == "--help" || arg == "-h") {
        println!("{USAGE}");
        return Ok(());
    }
    if args.first().is_some_and(|arg| arg == "direct") {
        return direct::run(&args[1..]);
    }
    if args.first().is_some_and(|arg| arg == "client") {
        return client::run(&args[1..]);
    }
    let plan = Plan::parse(args.iter().map(String::as_str), runner::refusal)
        .map_err(|e| format!("{e}; see --help"))?;
    runner::run(&plan)
}

fn main() -> ExitCode {
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(Failure::Corrupt(_)) => ExitCode::from(1),
        Err(Failure::Error(message)) => {
            eprintln!("{PREFIX}error: {message}");
            ExitCode::from(2)
        }
    }
}
