//! The steps of a workload, and how they are spelled on a command line.

use core::fmt;

use crate::{Access, Data, PAGE_BYTES, Pattern, Read};

worded_enum! {
    /// The name of a step.
    StepKind {
        /// [`Step::Fill`].
        Fill = "fill",
        /// [`Step::Load`].
        Load = "load",
        /// [`Step::Verify`].
        Verify = "verify",
        /// [`Step::Run`].
        Run = "run",
        /// [`Step::Rewrite`].
        Rewrite = "rewrite",
        /// [`Step::Free`].
        Free = "free",
        /// [`Step::Wait`].
        Wait = "wait",
        /// [`Step::Sleep`].
        Sleep = "sleep",
        /// [`Step::Reboot`].
        Reboot = "reboot",
        /// [`Step::WriteFile`].
        WriteFile = "write-file",
        /// [`Step::VerifyFile`].
        VerifyFile = "verify-file",
        /// All steps together, in the final record.
        All = "all",
    }
}

/// How long a step goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// This many passes.
    Passes(u32),
    /// This many seconds.
    Seconds(u32),
}

/// A file or block device, and what it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileSpec<'a> {
    /// Where it is.
    pub path: &'a str,
    /// How many pages are used, from its start.
    pub pages: usize,
    /// Their kind.
    pub data: Data,
}

/// One step of a workload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step<'a> {
    /// Add this many pages to those held.
    Fill(usize, Data),
    /// Add this many pages to those held, each a copy of the disk's page of the same number. A
    /// shorter disk is repeated.
    Load(usize),
    /// Check all pages.
    Verify,
    /// Visit pages in a pattern.
    Run(Pattern, Length),
    /// Write all pages as other data.
    Rewrite(Data),
    /// Let go of all pages.
    Free,
    /// Wait for a line of input.
    Wait,
    /// Sleep for this many seconds.
    Sleep(u32),
    /// Reset the machine.
    Reboot,
    /// Write a file.
    WriteFile(FileSpec<'a>),
    /// Check a file.
    VerifyFile(FileSpec<'a>, Length),
}

/// Why a word is not a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StepError<'a> {
    problem: &'static str,
    text: &'a str,
}

impl fmt::Display for StepError<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", self.problem, self.text)
    }
}

impl core::error::Error for StepError<'_> {}

type Parsed<'a, T> = Result<T, StepError<'a>>;

fn error<'a>(problem: &'static str, text: &'a str) -> StepError<'a> {
    StepError { problem, text }
}

impl<'a> Step<'a> {
    /// Reads `name` or `name:key=value,...`.
    pub fn parse(word: &'a str) -> Result<Self, StepError<'a>> {
        let (name, keys) = word.split_once(':').unwrap_or((word, ""));
        let mut keys = Keys::new(keys)?;
        let step = match StepKind::from_word(name) {
            Some(StepKind::Fill) => Self::Fill(keys.require("size", pages)?, keys.data()?),
            Some(StepKind::Load) => Self::Load(keys.require("size", pages)?),
            Some(StepKind::Verify) => Self::Verify,
            Some(StepKind::Run) => Self::Run(keys.pattern()?, keys.length()?),
            Some(StepKind::Rewrite) => Self::Rewrite(keys.require("data", Data::from_word)?),
            Some(StepKind::Free) => Self::Free,
            Some(StepKind::Wait) => Self::Wait,
            Some(StepKind::Sleep) => Self::Sleep(keys.require("seconds", |v| v.parse().ok())?),
            Some(StepKind::Reboot) => Self::Reboot,
            Some(StepKind::WriteFile) => Self::WriteFile(keys.file()?),
            Some(StepKind::VerifyFile) => Self::VerifyFile(keys.file()?, keys.length()?),
            Some(StepKind::All) | None => return Err(error("unknown step", name)),
        };
        match keys.unread.into_iter().flatten().next() {
            Some(pair) => Err(error("unexpected", pair)),
            None => Ok(step),
        }
    }

    /// The step's name.
    pub fn kind(&self) -> StepKind {
        match self {
            Self::Fill(..) => StepKind::Fill,
            Self::Load(_) => StepKind::Load,
            Self::Verify => StepKind::Verify,
            Self::Run(..) => StepKind::Run,
            Self::Rewrite(_) => StepKind::Rewrite,
            Self::Free => StepKind::Free,
            Self::Wait => StepKind::Wait,
            Self::Sleep(_) => StepKind::Sleep,
            Self::Reboot => StepKind::Reboot,
            Self::WriteFile(_) => StepKind::WriteFile,
            Self::VerifyFile(..) => StepKind::VerifyFile,
        }
    }
}

/// A step's `key=value` pairs. Any left unread were misspelled, repeated or out of place.
struct Keys<'a> {
    unread: [Option<&'a str>; 8],
}

impl<'a> Keys<'a> {
    fn new(text: &'a str) -> Parsed<'a, Self> {
        let mut pairs = text.split_terminator(',').fuse();
        let unread = core::array::from_fn(|_| pairs.next());
        match pairs.next() {
            Some(pair) => Err(error("unexpected", pair)),
            None => Ok(Self { unread }),
        }
    }

    fn take<T>(&mut self, key: &str, parse: fn(&'a str) -> Option<T>) -> Parsed<'a, Option<T>> {
        for slot in &mut self.unread {
            if let Some(pair) = *slot
                && let Some((name, value)) = pair.split_once('=')
                && name == key
            {
                *slot = None;
                return parse(value).map(Some).ok_or(error("bad value in", pair));
            }
        }
        Ok(None)
    }

    fn require<T>(&mut self, key: &'static str, parse: fn(&'a str) -> Option<T>) -> Parsed<'a, T> {
        self.take(key, parse)?.ok_or(error("missing key", key))
    }

    fn data(&mut self) -> Parsed<'a, Data> {
        Ok(self
            .take("data", Data::from_word)?
            .unwrap_or(Data::Compressible))
    }

    fn file(&mut self) -> Parsed<'a, FileSpec<'a>> {
        Ok(FileSpec {
            path: self.require("path", Some)?,
            pages: self.require("size", pages)?,
            data: self.data()?,
        })
    }

    fn length(&mut self) -> Parsed<'a, Length> {
        Ok(match self.take("seconds", positive)? {
            Some(seconds) => Length::Seconds(seconds),
            None => Length::Passes(self.take("passes", positive)?.unwrap_or(1)),
        })
    }

    fn pattern(&mut self) -> Parsed<'a, Pattern> {
        let access = self
            .take("access", Access::from_word)?
            .unwrap_or(Access::Sequential);
        let (hot_pages, outside) = match access {
            Access::Sequential | Access::Uniform | Access::Graph => (0, 1),
            Access::Skewed | Access::Scan => {
                let default = if access == Access::Scan { 2 } else { 100 };
                let outside = self.take("outside", positive)?.unwrap_or(default);
                (self.require("hot", pages)?, outside as usize)
            }
        };
        let percent = |text: &str| text.parse().ok().filter(|&percent| percent <= 100);
        let write_percent = self.take("writes", percent)?.unwrap_or(0);
        Ok(Pattern {
            access,
            hot_pages,
            outside,
            write_percent,
            read: self.take("read", Read::from_word)?.unwrap_or(Read::Page),
            timed: self.take("latency", switch)?.unwrap_or(false),
        })
    }
}

fn switch(text: &str) -> Option<bool> {
    matches!(text, "on" | "off").then_some(text == "on")
}

fn positive(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&number| number > 0)
}

/// Reads a size such as `64M` as a whole, positive number of pages.
fn pages(text: &str) -> Option<usize> {
    let (digits, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let shift = match unit {
        "K" | "k" => 10,
        "M" | "m" => 20,
        "G" | "g" => 30,
        _ => return None,
    };
    let bytes = digits.parse::<usize>().ok()?.checked_mul(1 << shift)?;
    (bytes > 0 && bytes % PAGE_BYTES == 0).then_some(bytes / PAGE_BYTES)
}
