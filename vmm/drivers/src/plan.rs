//! What a wrapped VMM's command line asks for, and what it becomes.

use std::ffi::OsString;
use std::os::fd::RawFd;
use std::path::PathBuf;

use bellows_api::MIB;

use crate::firecracker::Setup;

/// What a VM is booked with until its API has been told its size.
const UNKNOWN_MEMORY: u64 = 64 * MIB;

/// How the host will steer the balloon.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Control {
    /// Through a monitor of its own.
    Qmp,
    /// Through an API socket that the command line lacked.
    NewApi,
    /// Through the command line's own API socket.
    ApiAt(PathBuf),
    /// Through an API socket that is found while the VMM is followed.
    Found,
}

/// A descriptor that the VMM inherits, whose number is not known until it starts.
#[derive(Clone, Copy, Debug)]
pub enum Inherited {
    Ram,
    /// The VMM's end of [`Control`].
    Control,
    Agent,
    /// The copy of one of [`Plan::configs`].
    Config(usize),
}

/// An argument of the new command line, or a piece of a configuration file.
#[derive(Clone, Debug)]
pub enum Word {
    Kept(OsString),
    /// A descriptor's number goes between the two texts.
    Around(String, Inherited, &'static str),
}

impl<T: Into<OsString>> From<T> for Word {
    fn from(text: T) -> Self {
        Self::Kept(text.into())
    }
}

impl Word {
    /// `start`, and then the descriptor's number.
    pub fn number(start: &str, file: Inherited) -> Self {
        Self::Around(start.to_owned(), file, "")
    }

    /// `start`, and then a path that opens the descriptor's file.
    pub fn path(start: &str, file: Inherited, end: &'static str) -> Self {
        Self::Around(format!("{start}/proc/self/fd/"), file, end)
    }

    pub fn spell(&self, number: impl Fn(Inherited) -> RawFd) -> OsString {
        match self {
            Self::Kept(text) => text.clone(),
            Self::Around(start, file, end) => format!("{start}{}{end}", number(*file)).into(),
        }
    }
}

/// What a command line asks for, and what it becomes.
#[derive(Debug)]
pub struct Plan {
    /// The memory that the guest sees at boot, with its DIMMs. It need not be a whole MiB.
    pub memory_bytes: u64,
    /// The size of the first writable memory backend, which becomes the RAM file. It is whole pages.
    pub ram_bytes: u64,
    /// The size of all writable memory backends together.
    pub backed_bytes: u64,
    /// Whether guest memory may be mapped after the RAM file: by a second backend, by one that is
    /// plugged later, or by virtiofsd.
    pub maps_more: bool,
    /// The virtio-fs devices, each as its driver and tag.
    pub virtio_fs: Vec<String>,
    /// Whether the guest has a port for the agent.
    pub agent: bool,
    /// What the command line calls the guest.
    pub name: Option<String>,
    /// The first option that asks for direct I/O, if any does.
    pub direct_io: Option<String>,
    /// How often the VMM moves into a child before it maps its RAM.
    pub forks: u32,
    /// How it is set up, if it is Firecracker.
    pub firecracker: Option<Setup>,
    pub(crate) control: Control,
    pub(crate) words: Vec<Word>,
    /// The contents of the files that the VMM reads in place of the user's.
    pub(crate) configs: Vec<Vec<Word>>,
}

impl Plan {
    /// For a VMM with one piece of RAM, and nothing else of note.
    pub(crate) fn new(memory_bytes: Option<u64>, control: Control, words: Vec<Word>) -> Self {
        let bytes = memory_bytes.unwrap_or(UNKNOWN_MEMORY);
        Self {
            memory_bytes: bytes,
            ram_bytes: bytes,
            backed_bytes: bytes,
            maps_more: false,
            virtio_fs: Vec::new(),
            agent: false,
            name: None,
            direct_io: None,
            forks: 0,
            firecracker: None,
            control,
            words,
            configs: Vec::new(),
        }
    }
}
