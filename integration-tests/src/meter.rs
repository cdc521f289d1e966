//! Samples a run's DRAM from the kernel's own figures, asking the product nothing.

use std::collections::HashMap;
use std::fs;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};

use crate::lab::poll_interval;
use crate::{Reading, VmFiles, files};

const INTERVAL: Duration = Duration::from_millis(5);

/// The sample in which a run took the most.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Peak {
    pub files: Reading,
    /// The pager's staging buffers, and its heap and stacks too.
    pub pager_anon: u64,
}

impl Peak {
    pub fn total(&self) -> u64 {
        self.files.total() + self.pager_anon
    }
}

/// A sampling thread, which ends when this is dropped.
pub(crate) struct Meter {
    stop: Sender<()>,
    thread: JoinHandle<Result<(Peak, u64)>>,
}

impl Meter {
    /// Follows the pagers that process `bellows` starts, one after another.
    pub fn start(bellows: u32) -> Self {
        let (stop, stopped) = mpsc::channel();
        let interval = poll_interval(INTERVAL);
        let thread = thread::spawn(move || {
            let (mut peak, mut samples) = (Peak::default(), 0);
            let (mut pager, mut files) = (None, None);
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                if pager.and_then(rss_anon).is_none() {
                    // Between two pagers, the files of the last one are still the VM's.
                    pager = children(bellows).find(is_pager).and_then(|pid| {
                        files = Some(VmFiles::open(pid).ok()?);
                        Some(pid)
                    });
                }
                let Some(files) = &files else { continue };
                let sample = Peak {
                    files: files.read()?,
                    pager_anon: pager.and_then(rss_anon).unwrap_or(0),
                };
                samples += 1;
                if sample.total() > peak.total() {
                    peak = sample;
                }
            }
            Ok((peak, samples))
        });
        Self { stop, thread }
    }

    /// The peak, and the number of samples.
    pub fn finish(self) -> Result<(Peak, u64)> {
        drop(self.stop);
        self.thread
            .join()
            .map_err(|_| anyhow!("the meter panicked"))?
    }
}

/// The most that a daemon's blocks have taken, each by its pager's id and all together.
#[derive(Default)]
pub(crate) struct Peaks {
    pub pagers: HashMap<u32, u64>,
    pub host: u64,
}

/// Samples every pager that is added to its [`Peaks`], until it is dropped.
pub(crate) struct HostMeter(Arc<Mutex<Peaks>>);

impl HostMeter {
    pub fn start(interval: Duration) -> Self {
        let peaks = Arc::<Mutex<Peaks>>::default();
        let shared = Arc::downgrade(&peaks);
        thread::spawn(move || {
            while let Some(meter) = shared.upgrade().map(Self) {
                meter.sample();
                thread::sleep(interval);
            }
        });
        Self(peaks)
    }

    pub fn peaks(&self) -> MutexGuard<'_, Peaks> {
        self.0.lock().expect("the meter does not panic")
    }

    pub fn sample(&self) {
        let mut peaks = self.peaks();
        let mut together = 0;
        for (&pager, peak) in &mut peaks.pagers {
            // A pager that has ended holds nothing.
            let files = Reading::of_pager(pager).unwrap_or_default();
            let held = files.total() + rss_anon(pager).unwrap_or(0);
            *peak = held.max(*peak);
            together += held;
        }
        peaks.host = together.max(peaks.host);
    }
}

/// A number in a process's `status` file.
pub fn status_field(pid: u32, field: &str) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let value = status.lines().find_map(|line| line.strip_prefix(field))?;
    value.split_whitespace().next()?.parse().ok()
}

/// None once the process has exited.
pub(crate) fn rss_anon(pid: u32) -> Option<u64> {
    Some(status_field(pid, "RssAnon:")? * 1024)
}

pub(crate) fn processes() -> impl Iterator<Item = u32> {
    fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

/// The processes whose parent this is.
pub fn children(parent: u32) -> impl Iterator<Item = u32> {
    processes().filter(move |&pid| status_field(pid, "PPid:") == Some(parent.into()))
}

pub(crate) fn is_pager(pid: &u32) -> bool {
    fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|line| line.starts_with(b"bellows-pager\0"))
}

/// The pager of the VM that has this name, which no other on the machine may have.
pub fn pager_of(vm: &str) -> Option<u32> {
    let ram = format!("bellows-ram:{vm} ");
    processes().filter(is_pager).find(|&pid| {
        let memfds = files::memfds(pid).unwrap_or_default();
        memfds.iter().any(|(name, _)| name.starts_with(&ram))
    })
}
