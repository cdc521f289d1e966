//! What a wrapped VMM's command line asks for, and what it becomes.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellows_api::Size;

pub const PAST_PROTECTION: &str =
    "writes guest memory past write protection, and would lose data during eviction";
pub const OUTSIDE_PURCHASE: &str = "gives the guest memory that Bellows would not count";
pub const PINNED: &str = "keeps all of the guest's memory in DRAM";

/// How the host will steer the balloon.
#[derive(Clone, Debug, PartialEq, Eq)]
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
pub enum Word {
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
    /// The memory that the guest sees.
    pub memory_bytes: u64,
    /// What the command line calls the guest.
    pub name: Option<String>,
    /// The first option that asks for direct I/O, if any does.
    pub direct_io: Option<String>,
    /// How often the VMM moves into a child before it maps its RAM.
    pub forks: u32,
    pub(crate) control: Control,
    pub(crate) words: Vec<Word>,
}

impl Plan {
    pub(crate) fn arguments(&self, ram: RawFd, control: RawFd) -> Vec<OsString> {
        let spell = |word: &Word| match word {
            Word::Kept(text) => text.clone(),
            Word::WithRam(start) => format!("{start}/proc/self/fd/{ram}").into(),
            Word::WithControl(start) => format!("{start}{control}").into(),
        };
        self.words.iter().map(spell).collect()
    }
}

/// A size as both VMMs write it. One with no unit is in `default_unit`.
pub fn parse_size(text: &str, default_unit: &str) -> Result<u64> {
    let has_unit = text.ends_with(|c: char| c.is_ascii_alphabetic());
    let size = format!("{text}{}", if has_unit { "" } else { default_unit }).parse();
    let size: Size = size.with_context(|| format!("cannot read the size {text:?}"))?;
    Ok(size.0)
}
