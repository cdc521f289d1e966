//! `bellows-guest`: the agent, and the tenant's view of what it hears.
//!
//! It uses no crate but its own library, so that one call of `rustc` builds it for an image.

mod agent;
mod gauge;
mod identity;
mod output;
mod pace;
mod state;
mod status;
mod sys;
mod trim;

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::output::{print, warn};

const USAGE: &str = "\
Usage: bellows-guest status [--json] [--state-dir DIR]
       bellows-guest agent [--port TERMINAL] [--state-dir DIR]

  status       Show what this VM bought, what it uses and what that costs
  agent        Report memory to the host, and save the host's answers

  --json       Print one JSON object
  --port       The virtio console that leads to the host [default: /dev/hvc0]
  --state-dir  Where the answers are saved [default: /run/bellows-guest]
";

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        warn(&error);
        ExitCode::from(2)
    })
}

fn run() -> Result<ExitCode, String> {
    let mut arguments = env::args_os().skip(1);
    let command = arguments.next().unwrap_or_default();
    let command = &*command.to_string_lossy();
    let mut port = PathBuf::from("/dev/hvc0");
    let mut dir = PathBuf::from("/run/bellows-guest");
    let mut json = false;
    while let Some(flag) = arguments.next() {
        let flag = &*flag.to_string_lossy();
        let mut value = || {
            let value = arguments.next().filter(|value| !value.is_empty());
            value.ok_or(format!("{flag} needs a path"))
        };
        match (command, flag) {
            ("status", "--json") => json = true,
            ("agent", "--port") => port = value()?.into(),
            (_, "--state-dir") => dir = value()?.into(),
            (_, "--help" | "-h") => return print(USAGE).map(|()| ExitCode::SUCCESS),
            _ => return Err(format!("unexpected argument {flag:?}; try --help")),
        }
    }
    match command {
        "agent" => agent::run(&port, &dir),
        "status" => status::show(&dir, json),
        "help" | "--help" | "-h" => print(USAGE).map(|()| ExitCode::SUCCESS),
        "" => Err("a command is needed: status or agent; try --help".to_owned()),
        _ => Err(format!("unknown command {command:?}; try --help")),
    }
}
