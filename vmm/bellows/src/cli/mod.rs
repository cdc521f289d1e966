//! The command line.

mod advise;
mod analyze;
mod blocks;
mod client;
mod console;
mod cost;
mod demo;
mod doctor;
mod foreground;
mod machine;
mod migrate;
mod output;
mod power;
mod progress;
mod report;
mod run;
mod signals;
mod snapshot;
mod terminal;
mod top;
mod transfer;
mod upgrade;
mod usage;
mod view;
mod vms;
mod why;
mod wrap;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};

use self::output::{complain, say};

const USAGE_EXIT_CODE: u8 = 2;

#[derive(Parser)]
#[command(name = "bellows", version, about)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run one VM in the foreground, with its serial console on standard input and output
    Run(Box<run::Args>),
    /// Run a QEMU, Cloud Hypervisor or Firecracker command line as it is, inside an amount of DRAM
    Wrap(Box<wrap::Args>),
    /// Boot a guest that uses more memory than its DRAM, and check its data and the limit
    Demo(demo::Args),
    /// Check that this host can run Bellows, and say how to fix what is missing
    Doctor(doctor::Args),
    /// Show how much DRAM an image, a core or a process would take in each format
    Analyze(analyze::Args),
    /// Say whether a VM is slow for memory, where its time goes, and what to do
    Why(why::Args),
    /// Watch a VM, and say how much it would be slowed by each amount of DRAM
    Advise(advise::Args),
    /// Compare this host's compression with buying more DRAM, in money and carbon
    Cost(cost::Args),
    /// Give each VM's and block's GiB-hours of memory and DRAM over a period, for billing
    Usage(usage::Args),
    /// Run the host daemon, which manages many VMs through a REST API
    Serve(Box<bellows_daemon::Options>),
    /// Create a VM on the daemon's host, and start it
    Create(Box<vms::Create>),
    /// List the VMs, and sum up the host's DRAM
    Ls(vms::All),
    /// Show the status of a VM, or of a block
    Show(vms::One),
    /// Change the objectives, labels or autostart of a VM, or those of a block
    #[command(group = blocks::any_objective().arg("autostart"))]
    Set(blocks::Set),
    /// Start a VM that has ended or is suspended, if the host has the DRAM for it
    Start(power::Start),
    /// Shut VMs down and free their DRAM; they can be started again
    Stop(power::Stop),
    /// Shut a VM down and boot it again
    Reboot(power::Reboot),
    /// Stop a VM's vCPUs
    Pause(vms::One),
    /// Restart a paused VM's vCPUs
    Resume(vms::Resume),
    /// Write a running VM's memory and devices to a file
    Snapshot(snapshot::Take),
    /// Make a VM from a snapshot; it goes on where the original was
    Restore(snapshot::Restore),
    /// Make many VMs from a snapshot, which share its memory in one block
    Clone(snapshot::Clones),
    /// Save VMs on this host and free their DRAM; `start` resumes them
    Suspend(snapshot::Suspend),
    /// Move a running VM to another host that sees the same disks
    Migrate(migrate::Migrate),
    /// Move every VM to other hosts, and suspend those that cannot go
    Drain(migrate::Drain),
    /// Pull the plug on VMs and delete them
    Rm(vms::Several),
    /// Attach to a VM's serial console; Ctrl-] detaches
    Console(console::Args),
    /// Watch each VM's memory and faults
    Top(top::Args),
    /// Move the running VMs to pagers of a new program
    Upgrade(upgrade::Args),
    /// Manage blocks, which are purchases of DRAM that VMs can share
    #[command(subcommand)]
    Block(blocks::Command),
    /// Print a shell's completion script
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Write the manual pages
    #[command(hide = true)]
    Man {
        /// The folder for them
        dir: PathBuf,
    },
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().collect();
    let name = arguments
        .first()
        .and_then(|first| Path::new(first).file_name());
    conclude(match name == Some(wrap::EMULATOR_NAME.as_ref()) {
        true => wrap::emulate(&arguments[1..]),
        false => Cli::try_parse().map_err(Into::into).and_then(dispatch),
    })
}

fn dispatch(cli: Cli) -> Result<()> {
    match cli.command {
        Command::Wrap(args) => wrap::run(*args),
        Command::Run(args) => run::run(&args),
        Command::Demo(args) => demo::run(&args),
        Command::Analyze(args) => analyze::run(&args),
        Command::Why(args) => why::run(&args),
        Command::Usage(args) => usage::run(&args),
        Command::Advise(args) => advise::run(&args),
        Command::Cost(args) => cost::run(&args),
        Command::Doctor(args) => doctor::run(&args),
        Command::Serve(options) => {
            signals::catch()?;
            let stopping = || signals::check().is_err();
            bellows_daemon::serve(*options, crate::image::fill_in_default, stopping)
        }
        Command::Create(args) => vms::create(&args),
        Command::Ls(args) => vms::list(&args),
        Command::Show(args) => vms::show(&args),
        Command::Set(args) => blocks::set(&args),
        Command::Start(args) => power::start(&args),
        Command::Stop(args) => power::stop(&args),
        Command::Reboot(args) => power::reboot(&args),
        Command::Pause(args) => vms::pause(&args),
        Command::Resume(args) => vms::resume(&args),
        Command::Snapshot(args) => snapshot::take(&args),
        Command::Restore(args) => snapshot::restore(&args),
        Command::Clone(args) => snapshot::clone(&args),
        Command::Suspend(args) => snapshot::suspend(&args),
        Command::Migrate(args) => migrate::migrate(&args),
        Command::Drain(args) => migrate::drain(&args),
        Command::Rm(args) => vms::remove(&args),
        Command::Console(args) => console::run(&args),
        Command::Top(args) => top::run(&args),
        Command::Upgrade(args) => upgrade::run(&args),
        Command::Block(command) => blocks::run(&command),
        Command::Completions { shell } => completions(shell),
        Command::Man { dir } => clap_mangen::generate_to(Cli::command(), &dir)
            .with_context(|| format!("cannot write manual pages to {dir:?}")),
    }
}

fn conclude(result: Result<()>) -> ExitCode {
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    if let Some(mistake) = error.downcast_ref() {
        return usage(mistake);
    }
    if error.is::<output::Closed>() {
        return ExitCode::SUCCESS;
    }
    if let Some(interrupted) = error.downcast_ref::<signals::Interrupted>() {
        say(interrupted);
        return interrupted.exit_code().into();
    }
    complain(error);
    ExitCode::FAILURE
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics on a failed write, so it gets a buffer.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "bellows", &mut script);
    output::write(&script)
}

/// Prints help as it is, and a mistake as one line like any other error.
fn usage(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() || error.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand {
        error.exit();
    }
    let text = error.to_string();
    let paragraphs: Vec<String> = text
        .split("\n\n")
        .take_while(|text| !text.starts_with("Usage:") && !text.starts_with("For more information"))
        .map(|text| text.lines().map(str::trim).collect::<Vec<_>>().join(" "))
        .collect();
    say(paragraphs.join("; "));
    USAGE_EXIT_CODE.into()
}
