//! The command line.

mod demo;
mod doctor;
mod foreground;
mod progress;
mod report;
mod run;
mod signals;
mod terminal;

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// On a disk on most hosts, unlike `/tmp`.
const DEFAULT_SPILL_DIR: &str = "/var/tmp";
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
    /// Boot a guest that uses more memory than its DRAM, and check its data and the limit
    Demo(demo::Args),
    /// Check that this host can run Bellows, and say how to fix what is missing
    Doctor(doctor::Args),
}

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage(&error),
    };
    let result = match cli.command {
        Command::Run(args) => run::run(&args),
        Command::Demo(args) => demo::run(&args),
        Command::Doctor(args) => doctor::run(&args),
    };
    let Err(error) = result else {
        return ExitCode::SUCCESS;
    };
    if let Some(interrupted) = error.downcast_ref::<signals::Interrupted>() {
        say(interrupted);
        return interrupted.exit_code().into();
    }
    say(format_args!("error: {error:#}"));
    ExitCode::FAILURE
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

/// Prints one line on standard error. Parts of it may come from a guest or a VMM.
fn say(message: impl Display) {
    let line = message.to_string().replace(char::is_control, " ");
    // With standard error gone there is nobody left to tell.
    let _ = io::stderr().write_all(format!("bellows: {line}\n").as_bytes());
}
