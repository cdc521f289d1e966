//! Reads the kernel's view of memory.

use std::collections::VecDeque;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use bellows_guest::Report;

use crate::trim::Cache;

/// The kernel's shortest average, over 10 s, is too slow to steer a balloon by.
const STALL_WINDOW: Duration = Duration::from_secs(1);

/// Its files stay open, so that a sample needs no new memory from a kernel that has none.
pub struct Gauge {
    meminfo: File,
    pressure: Option<File>,
    stalls: Stalls,
}

impl Gauge {
    pub fn open() -> Result<Self, String> {
        Ok(Self {
            meminfo: File::open("/proc/meminfo")
                .map_err(|error| format!("cannot open /proc/meminfo: {error}"))?,
            pressure: File::open("/proc/pressure/memory").ok(),
            stalls: Stalls::default(),
        })
    }

    pub fn sample(&mut self) -> Result<(Report, Cache), String> {
        let stalled = self.pressure.as_ref().and_then(|file| read(file, stalled));
        let (available_bytes, cache) =
            read(&self.meminfo, memory).ok_or("cannot read MemAvailable from /proc/meminfo")?;
        let report = Report {
            available_bytes,
            stall_percent: stalled.map(|total| self.stalls.percent(Instant::now(), total)),
        };
        Ok((report, cache))
    }
}

fn read<T>(file: &File, parse: fn(&str) -> Option<T>) -> Option<T> {
    let mut buffer = [0; 1024];
    let len = file.read_at(&mut buffer, 0).ok()?;
    parse(str::from_utf8(&buffer[..len]).ok()?)
}

/// What is available, and what a trim goes by.
fn memory(meminfo: &str) -> Option<(u64, Cache)> {
    let bytes = |name| {
        let line = meminfo.lines().find_map(|line| line.strip_prefix(name))?;
        let kib = line.strip_suffix("kB")?.trim().parse::<u64>().ok()?;
        kib.checked_mul(1024)
    };
    let sum = |names: [&'static str; 2]| names.into_iter().filter_map(bytes).sum::<u64>();
    let cache = Cache {
        free_bytes: bytes("MemFree:")?,
        cached_bytes: sum(["Active(file):", "Inactive(file):"]),
        dirty_bytes: sum(["Dirty:", "Writeback:"]),
    };
    Some((bytes("MemAvailable:")?, cache))
}

fn stalled(pressure: &str) -> Option<Duration> {
    let full = pressure.lines().find(|line| line.starts_with("full "))?;
    let micros = full.split(' ').find_map(|w| w.strip_prefix("total="))?;
    micros.parse().ok().map(Duration::from_micros)
}

/// Readings of the total time stalled, back to the last one before the window.
#[derive(Default)]
struct Stalls(VecDeque<(Instant, Duration)>);

impl Stalls {
    fn percent(&mut self, now: Instant, total: Duration) -> u8 {
        self.0.push_back((now, total));
        while self
            .0
            .get(1)
            .is_some_and(|&(at, _)| now - at >= STALL_WINDOW)
        {
            self.0.pop_front();
        }
        let (then, total_then) = self.0[0];
        let span = (now - then).max(STALL_WINDOW);
        (total.saturating_sub(total_then).as_micros() * 100 / span.as_micros()).min(100) as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_kernels_files_are_parsed() {
        let meminfo = "MemFree:  1 kB\nMemAvailable:   2048 kB\nActive(file): 30 kB\n\
                       Inactive(file): 9 kB\nDirty: 2 kB\nWriteback: 1 kB\n";
        let cache = Cache {
            free_bytes: 1 << 10,
            cached_bytes: 39 << 10,
            dirty_bytes: 3 << 10,
        };
        assert_eq!(memory(meminfo), Some((2 << 20, cache)));
        assert_eq!(memory("MemFree: 1 kB\n"), None);
        let pressure = "some avg10=0.00 total=9000\nfull avg10=0.00 total=4000\n";
        assert_eq!(stalled(pressure), Some(Duration::from_millis(4)));
        assert_eq!(stalled(""), None);
    }

    #[test]
    fn a_stall_counts_for_one_window() {
        let (start, mut stalls) = (Instant::now(), Stalls::default());
        let ms = Duration::from_millis;
        let readings = [(0, 70), (500, 370), (1000, 470), (1500, 470), (2000, 470)];
        let percents = readings.map(|(at, total)| stalls.percent(start + ms(at), ms(total)));
        assert_eq!(percents, [0, 30, 40, 10, 0]);
    }
}
