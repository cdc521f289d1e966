//! The flags of `bellows wrap`, and the variables that stand for them.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;

use anyhow::Result;
use bellows_api::{DEFAULT_SOCKET, Format, Label, Labels, Name, Size};
use bellows_drivers::Findings;
use clap::{Arg, ArgAction, CommandFactory, FromArgMatches, Parser};

use crate::cli::machine::DEFAULT_SPILL_DIR;

/// Under this name the program is an emulator for libvirt.
pub(in crate::cli) const EMULATOR_NAME: &str = "bellows-qemu";
pub(super) const DRAM_VARIABLE: &str = "BELLOWS_DRAM";

/// Each is also a variable, since those are all that libvirt can pass to an emulator.
#[derive(Parser)]
pub(super) struct Settings {
    /// DRAM that the VM may take on the host, such as 1G
    #[arg(
        long,
        value_name = "SIZE",
        env = DRAM_VARIABLE,
        allow_hyphen_values = true
    )]
    pub dram: Option<Size>,
    /// The VM's name in its status [default: QEMU's -name, else vm-PID]
    #[arg(long, env = "BELLOWS_NAME")]
    pub name: Option<Name>,
    /// DRAM to keep for uncompressed pages, by ballooning if need be
    #[arg(
        long,
        value_name = "SIZE",
        env = "BELLOWS_MIN_UNCOMPRESSED",
        allow_hyphen_values = true
    )]
    pub min_uncompressed: Option<Size>,
    /// How pages are compressed
    #[arg(long, value_enum, env = "BELLOWS_FORMAT", default_value_t = Format::Auto)]
    pub format: Format,
    /// The most that the spill file may hold, beyond which the guest waits [default: its memory]
    #[arg(
        long,
        value_name = "SIZE",
        env = "BELLOWS_SPILL_QUOTA",
        allow_hyphen_values = true
    )]
    pub spill_quota: Option<Size>,
    /// Where the spill file goes if there is no daemon; it must be on a disk
    #[arg(long, value_name = "DIR", env = "BELLOWS_SPILL_DIR", default_value = DEFAULT_SPILL_DIR)]
    pub spill_dir: PathBuf,
    /// The socket of the daemon to join, if one is running
    #[arg(long, value_name = "PATH", env = "BELLOWS_SOCKET", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
    /// Fail if no daemon is running, instead of going on without one
    #[arg(long, env = "BELLOWS_REQUIRE_DAEMON", value_parser = clap::builder::BoolishValueParser::new())]
    pub require_daemon: bool,
    /// Give the guest a port for the agent, which a migration's target then needs too
    #[arg(long, env = "BELLOWS_AGENT", value_parser = clap::builder::BoolishValueParser::new())]
    pub agent: bool,
    /// A label, which `usage` and the metrics repeat; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<Label>,
    /// Several labels with commas between them
    #[arg(long, value_name = "KEY=VALUE,...", env = "BELLOWS_LABELS", value_parser = parse_labels)]
    labels: Option<Labels>,
}

fn parse_labels(text: &str) -> Result<Labels> {
    let parts = text.split(',').filter(|part| !part.trim().is_empty());
    Labels::of(parts.map(str::parse).collect::<Result<Vec<_>>>()?)
}

impl Settings {
    /// `--label` wins over the list.
    pub fn labels(&self) -> Result<Labels> {
        let changes = (self.label.iter().cloned()).map(|label| (label.key, Some(label.value)));
        (self.labels.clone().unwrap_or_default()).with(&changes.collect())
    }

    /// What an emulator would make of these variables, whatever this process has. One that it
    /// could not read is refused, and left out.
    pub fn of_variables(variables: &[(&str, &str)], findings: &mut Findings) -> Result<Self> {
        let known = Self::command();
        let with_value = |flag: Arg| match flag.get_action() {
            ArgAction::SetTrue => flag.action(ArgAction::Set).default_value("false"),
            _ => flag,
        };
        let parser = Self::command().mut_args(|flag| with_value(flag).env(None));
        let parser = parser.no_binary_name(true);
        let mut words = Vec::new();
        for (name, value) in variables.iter().copied().collect::<BTreeMap<_, _>>() {
            let mut flags = known.get_arguments();
            let flag = flags.find(|flag| flag.get_env() == Some(name.as_ref()));
            let Some(flag) = flag.and_then(Arg::get_long) else {
                if name.to_ascii_uppercase().contains("BELLOWS") && name != "BELLOWS_QEMU" {
                    findings.note(format_args!("{name:?} is not one of wrap's variables"));
                }
                continue;
            };
            let word = format!("--{flag}={value}");
            match parser.clone().try_get_matches_from([&word]) {
                Ok(_) => words.push(word),
                Err(error) => findings.refuse(
                    format_args!("{name}={value}"),
                    "cannot be read",
                    (error.source())
                        .map_or("see `bellows wrap --help`".into(), ToString::to_string),
                ),
            }
        }
        Ok(Self::from_arg_matches(
            &parser.try_get_matches_from(words)?,
        )?)
    }
}
