//! Runs a shell command in the lab.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use bellows_integration_tests::{LAB_KERNELS, Lab, bellows_binary};
use clap::Parser;

/// The status for a lab that crashed, timed out or could not start, as `env` and `timeout` use it.
const LAB_FAILED: u8 = 125;

/// Runs a shell command as root on an emulated host with KVM, and exits with its status.
#[derive(Parser)]
struct Arguments {
    /// The host's kernel series
    #[arg(long, default_value = "6.12", value_parser = LAB_KERNELS)]
    kernel: String,
    /// Seconds that the lab may take
    #[arg(long, default_value_t = 300)]
    timeout: u32,
    /// The shell command
    command: String,
}

fn run(arguments: &Arguments) -> Result<u8> {
    let timeout = Duration::from_secs(arguments.timeout.into());
    let lab = Lab::new(&arguments.kernel, &bellows_binary()?)?;
    lab.run(&arguments.command, timeout, |line| println!("{line}"))
}

fn main() -> ExitCode {
    ExitCode::from(run(&Arguments::parse()).unwrap_or_else(|error| {
        eprintln!("lab: {error:#}");
        LAB_FAILED
    }))
}
