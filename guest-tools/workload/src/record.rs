//! The lines that the workload prints and the host reads.

use core::fmt;
use core::str::SplitAsciiWhitespace;

use crate::{Corruption, StepKind};

/// The start of every line that the workload prints.
pub const PREFIX: &str = "bellows-workload: ";

/// Why a record was printed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// A step is under way.
    Progress,
    /// A `wait` step is ready for its line.
    Waiting,
    /// A step has ended.
    Done,
    /// All steps have ended, and every check passed.
    Intact,
    /// A check failed.
    Corrupt(Corruption),
}

/// One line of output. It displays without a line ending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    /// Why it was printed.
    pub event: Event,
    /// The step's name.
    pub step: StepKind,
    /// The step's position, from 0.
    pub index: u64,
    /// Anonymous memory that the workload has filled and not freed.
    pub held_bytes: u64,
    /// Memory in use in the whole guest, page cache included.
    pub guest_used_bytes: u64,
    /// Bytes that the step has visited so far.
    pub processed_bytes: u64,
    /// Time since the step began.
    pub elapsed_ms: u64,
}

impl Record {
    /// The step's throughput so far.
    pub fn bytes_per_second(&self) -> u64 {
        self.processed_bytes.saturating_mul(1000) / self.elapsed_ms.max(1)
    }

    /// Finds a record in a console line, whatever comes before or after it. A record that other
    /// output has cut in two is not returned.
    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.rsplit_once(PREFIX)?.1.split_ascii_whitespace();
        let words = &mut words;
        let event = match words.next()? {
            "progress" => Event::Progress,
            "waiting" => Event::Waiting,
            "done" => Event::Done,
            "intact" => Event::Intact,
            "corrupt" => Event::Corrupt(Corruption {
                page: number(words, "page=")?,
                offset: number(words, "offset=")?,
            }),
            _ => return None,
        };
        let record = Self {
            event,
            step: StepKind::from_word(words.next()?.strip_prefix("step=")?)?,
            index: number(words, "index=")?,
            held_bytes: number(words, "held_bytes=")?,
            guest_used_bytes: number(words, "guest_used_bytes=")?,
            processed_bytes: number(words, "processed_bytes=")?,
            elapsed_ms: number(words, "elapsed_ms=")?,
        };
        // The last field is derived, but its presence shows that the one before is whole.
        words
            .next()?
            .starts_with("bytes_per_second=")
            .then_some(record)
    }
}

fn number(words: &mut SplitAsciiWhitespace<'_>, key: &str) -> Option<u64> {
    words.next()?.strip_prefix(key)?.parse().ok()
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(PREFIX)?;
        match self.event {
            Event::Progress => f.write_str("progress"),
            Event::Waiting => f.write_str("waiting"),
            Event::Done => f.write_str("done"),
            Event::Intact => f.write_str("intact"),
            Event::Corrupt(at) => write!(f, "corrupt page={} offset={}", at.page, at.offset),
        }?;
        write!(
            f,
            " step={} index={} held_bytes={} guest_used_bytes={} processed_bytes={} \
             elapsed_ms={} bytes_per_second={}",
            self.step,
            self.index,
            self.held_bytes,
            self.guest_used_bytes,
            self.processed_bytes,
            self.elapsed_ms,
            self.bytes_per_second(),
        )
    }
}

/// How long the accesses of a `run` with `latency=on` took. It displays without a line ending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Latency {
    /// The step's position, from 0.
    pub index: u64,
    /// How many accesses were timed.
    pub accesses: u64,
    /// One in ten took at most the first of these, two in ten the second, and so on.
    pub deciles_ns: [u64; 9],
    /// 99 in 100 took at most this long.
    pub p99_ns: u64,
}

impl Latency {
    /// Finds the record in a console line.
    pub fn parse(line: &str) -> Option<Self> {
        let fields = line.rsplit_once(PREFIX)?.1.strip_prefix("latency ")?;
        let words = &mut fields.split_ascii_whitespace();
        let index = number(words, "index=")?;
        let mut deciles = words.next()?.strip_prefix("deciles_ns=")?.split(',');
        let mut deciles_ns = [0; 9];
        for decile in &mut deciles_ns {
            *decile = deciles.next()?.parse().ok()?;
        }
        Some(Self {
            index,
            deciles_ns,
            p99_ns: number(words, "p99_ns=")?,
            accesses: number(words, "accesses=")?,
        })
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [first, rest @ ..] = self.deciles_ns;
        write!(f, "{PREFIX}latency index={} deciles_ns={first}", self.index)?;
        rest.iter().try_for_each(|decile| write!(f, ",{decile}"))?;
        write!(f, " p99_ns={} accesses={}", self.p99_ns, self.accesses)
    }
}
