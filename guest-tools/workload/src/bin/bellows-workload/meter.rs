//! Runs a step's threads, counts their work and prints its records.

use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fs, thread};

use bellows_workload::{Corruption, Event, Length, PAGE_BYTES, Record, StepKind};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(500);
/// Pages between looks at the clock and at the counters that threads share.
const BATCH_PAGES: u64 = 256;

/// Why the workload stopped early.
pub enum Failure {
    Corrupt(Corruption),
    Error(String),
}

impl From<Corruption> for Failure {
    fn from(corruption: Corruption) -> Self {
        Self::Corrupt(corruption)
    }
}

impl From<String> for Failure {
    fn from(message: String) -> Self {
        Self::Error(message)
    }
}

pub struct Meter {
    step: StepKind,
    index: usize,
    held_before: u64,
    started: Instant,
    processed_bytes: AtomicU64,
    failed: AtomicBool,
}

impl Meter {
    pub fn start(step: StepKind, index: usize, held_before: u64) -> Self {
        Self {
            step,
            index,
            held_before,
            started: Instant::now(),
            processed_bytes: AtomicU64::new(0),
            failed: AtomicBool::new(false),
        }
    }

    pub fn processed_bytes(&self) -> u64 {
        self.processed_bytes.load(Relaxed)
    }

    pub fn count(&self, bytes: u64) {
        self.processed_bytes.fetch_add(bytes, Relaxed);
    }

    /// Gives each share a thread, and reports progress until all have ended.
    pub fn in_threads<S: Send>(
        &self,
        shares: impl IntoIterator<Item = S>,
        work: impl Fn(S) -> Result<(), Failure> + Sync,
    ) -> Result<(), Failure> {
        thread::scope(|scope| {
            let (sender, results) = mpsc::channel();
            for share in shares {
                let (sender, work) = (sender.clone(), &work);
                thread::Builder::new()
                    .spawn_scoped(scope, move || sender.send(work(share)))
                    .map_err(|e| self.fail(format!("cannot start a thread: {e}").into()))?;
            }
            drop(sender);
            loop {
                match results.recv_timeout(PROGRESS_INTERVAL) {
                    Ok(result) => result.map_err(|failure| self.fail(failure))?,
                    Err(RecvTimeoutError::Timeout) => self.print(Event::Progress, self.held_now()),
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            }
        })
    }

    /// Calls `visit`, which handles one page, with a rising count until `length` is reached or
    /// another thread has failed.
    pub fn repeat(
        &self,
        length: Length,
        per_pass: u64,
        mut visit: impl FnMut(u64) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (total, time) = match length {
            _ if per_pass == 0 => return Ok(()),
            Length::Passes(passes) => (per_pass.saturating_mul(passes.into()), None),
            Length::Seconds(seconds) => (u64::MAX, Some(Duration::from_secs(seconds.into()))),
        };
        let mut done = 0;
        while done < total && !self.failed.load(Relaxed) {
            let batch = BATCH_PAGES.min(total - done);
            (done..done + batch).try_for_each(&mut visit)?;
            done += batch;
            self.count(batch * PAGE_BYTES as u64);
            if time.is_some_and(|time| self.started.elapsed() >= time) {
                break;
            }
        }
        Ok(())
    }

    pub fn print(&self, event: Event, held_bytes: u64) {
        let record = Record {
            event,
            step: self.step,
            index: self.index as u64,
            held_bytes,
            guest_used_bytes: guest_used_bytes().unwrap_or(0),
            processed_bytes: self.processed_bytes(),
            elapsed_ms: u64::try_from(self.started.elapsed().as_millis()).unwrap_or(u64::MAX),
        };
        // One write keeps the line whole. With no reader, the exit status still gives the result.
        let _ = io::stdout().write_all(format!("{record}\n").as_bytes());
    }

    fn held_now(&self) -> u64 {
        match self.step {
            StepKind::Fill => self.held_before + self.processed_bytes(),
            _ => self.held_before,
        }
    }

    fn fail(&self, failure: Failure) -> Failure {
        self.failed.store(true, Relaxed);
        failure
    }
}

fn guest_used_bytes() -> Option<u64> {
    let meminfo = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = |key| {
        meminfo
            .split_once(key)?
            .1
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    };
    Some(kib("MemTotal:")?.saturating_sub(kib("MemFree:")?) * 1024)
}
