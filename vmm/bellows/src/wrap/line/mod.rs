//! Reads a VMM's command line, and rewrites as little of it as gives Bellows the RAM and a balloon.

mod cloud_hypervisor;
mod options;
mod qemu;

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::fd::RawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::driver::VmmChoice;
use crate::host;
use crate::size::MIB;
use crate::spec;

const PAST_PROTECTION: &str =
    "writes guest memory past write protection, and would lose data during eviction";
const OUTSIDE_PURCHASE: &str = "gives the guest memory that Bellows would not count";
const PINNED: &str = "keeps all of the guest's memory in DRAM";

/// A VMM that can be wrapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// QEMU
    Qemu,
    /// Cloud Hypervisor
    CloudHypervisor,
}

impl From<Kind> for VmmChoice {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Qemu => Self::Qemu,
            Kind::CloudHypervisor => Self::CloudHypervisor,
        }
    }
}

/// A VMM's command line, as it was given.
pub struct Line {
    pub kind: Kind,
    pub program: PathBuf,
    /// Its first word.
    pub name: OsString,
    pub arguments: Vec<OsString>,
}

impl Line {
    /// Finds the program. Unless `kind` is given, its name tells which VMM it is.
    pub fn new(name: &OsStr, arguments: &[OsString], kind: Option<Kind>) -> Result<Self> {
        let program = host::resolve_program(name)?;
        let file_name = program.file_name().unwrap_or_default().to_string_lossy();
        let kind = match kind {
            Some(kind) => kind,
            None if file_name.contains("cloud-hypervisor") => Kind::CloudHypervisor,
            None if file_name.contains("qemu") || file_name == "kvm" => Kind::Qemu,
            None => bail!("cannot tell whether {name:?} is QEMU or Cloud Hypervisor; use --vmm"),
        };
        Ok(Self {
            kind,
            program,
            name: name.to_owned(),
            arguments: arguments.to_vec(),
        })
    }

    /// Whether it only asks the VMM about itself, and starts no guest.
    pub fn is_probe(&self) -> bool {
        match self.kind {
            Kind::Qemu => qemu::is_probe(&self.arguments),
            Kind::CloudHypervisor => cloud_hypervisor::is_probe(&self.arguments),
        }
    }

    /// Fails if the VM could not be kept safe.
    pub fn plan(&self) -> Result<Plan> {
        ensure!(
            !is_script(&self.program),
            "{:?} is a script, which could start the VMM out of reach; name the VMM itself",
            self.program
        );
        let plan = match self.kind {
            Kind::Qemu => qemu::plan(&self.arguments),
            Kind::CloudHypervisor => cloud_hypervisor::plan(&self.arguments),
        }?;
        let bytes = plan.memory_bytes;
        ensure!(
            bytes.is_multiple_of(MIB),
            "memory of {bytes} bytes is not a whole number of MiB"
        );
        spec::check_memory_range(bytes).map(|()| plan)
    }
}

fn is_script(program: &Path) -> bool {
    let mut start = [0; 2];
    let read = File::open(program).and_then(|mut file| file.read_exact(&mut start));
    read.is_ok() && start == *b"#!"
}

/// How the host will steer the balloon.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Through a monitor of its own.
    Qmp,
    /// Through an API socket that the command line lacked.
    NewApi,
    /// Through the command line's own API socket.
    ApiAt(PathBuf),
}

/// An argument of the new command line.
#[derive(Debug)]
enum Word {
    Kept(OsString),
    /// The number of the RAM file's descriptor goes at its end.
    WithRam(String),
    /// The number of the descriptor for [`Control`] goes at its end.
    WithControl(String),
}

impl<T: Into<OsString>> From<T> for Word {
    fn from(text: T) -> Self {
        Self::Kept(text.into())
    }
}

/// What a command line asks for, and what it becomes.
#[derive(Debug)]
pub struct Plan {
    pub memory_bytes: u64,
    /// What the command line calls the guest.
    pub name: Option<String>,
    /// The first option that asks for direct I/O, if any does.
    pub(super) direct_io: Option<String>,
    /// How often the VMM moves into a child before it maps its RAM.
    pub(super) forks: u32,
    pub(super) control: Control,
    words: Vec<Word>,
}

impl Plan {
    pub(super) fn arguments(&self, ram: RawFd, control: RawFd) -> Vec<OsString> {
        let spell = |word: &Word| match word {
            Word::Kept(text) => text.clone(),
            Word::WithRam(start) => format!("{start}/proc/self/fd/{ram}").into(),
            Word::WithControl(start) => format!("{start}{control}").into(),
        };
        self.words.iter().map(spell).collect()
    }
}

/// A size as both VMMs write it. One with no unit is in `default_unit`.
fn parse_size(text: &str, default_unit: &str) -> Result<u64> {
    let has_unit = text.ends_with(|c: char| c.is_ascii_alphabetic());
    let size = format!("{text}{}", if has_unit { "" } else { default_unit }).parse();
    let size: crate::size::Size = size.with_context(|| format!("cannot read the size {text:?}"))?;
    Ok(size.0)
}

#[cfg(test)]
mod tests;
