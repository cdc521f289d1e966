//! The rivals' swap: zswap and zram. This changes the host's settings, so it is for the lab alone.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use bellows_integration_tests::{Cgroup, MIB, output};

pub fn set(path: &str, value: impl ToString) -> Result<()> {
    fs::write(path, value.to_string()).with_context(|| format!("cannot write {path}"))
}

/// The number in a column of a file's first line.
pub fn column(path: &str, index: usize) -> Result<u64> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let word = text.split_whitespace().nth(index);
    Ok(word.context("the line is too short")?.parse()?)
}

/// The bytes that have been read from a disk, and written to it.
pub fn traffic(disk: &str) -> Result<[u64; 2]> {
    let sectors = |index| column(&format!("/sys/block/{disk}/stat"), index);
    Ok([sectors(2)? * 512, sectors(6)? * 512])
}

/// Sets how many pages a fault reads from swap, as a power of two.
pub fn read_ahead(order: u8) -> Result<()> {
    set("/proc/sys/vm/page-cluster", order)
}

pub fn on_disk(disk: &Path) -> Result<()> {
    output(Command::new("swapon").arg(disk)).map(drop)
}

/// Puts zswap in front of `disk`. Its pool is charged to the cgroup whose pages it holds.
pub fn zswap(disk: &Path) -> Result<()> {
    for (parameter, value) in [
        ("zpool", "zsmalloc"),
        ("compressor", "zstd"),
        ("shrinker_enabled", "N"),
        ("enabled", "Y"),
    ] {
        set(&format!("/sys/module/zswap/parameters/{parameter}"), value)?;
    }
    on_disk(disk)
}

/// Swaps up to `bytes` to zram with zstd. It is used before any disk that is added later.
pub fn zram(bytes: u64) -> Result<()> {
    set("/sys/block/zram0/comp_algorithm", "zstd")?;
    set("/sys/block/zram0/disksize", bytes)?;
    output(Command::new("mkswap").arg("/dev/zram0"))?;
    on_disk("/dev/zram0".as_ref())
}

/// No cgroup is charged for zram's pool, so this keeps one's limit lower by it, until the lab ends.
pub struct ZramCharge {
    cgroup: Arc<Cgroup>,
    total: Arc<AtomicU64>,
}

impl ZramCharge {
    pub fn start(cgroup: Cgroup, total: u64) -> Self {
        let (cgroup, total) = (Arc::new(cgroup), Arc::new(AtomicU64::new(total)));
        let twin = Self {
            cgroup: Arc::clone(&cgroup),
            total: Arc::clone(&total),
        };
        thread::spawn(move || {
            while twin.apply().is_ok() {
                thread::sleep(Duration::from_millis(500));
            }
        });
        Self { cgroup, total }
    }

    /// Returns once the cgroup and the pool are inside `total`, to a mebibyte.
    pub fn lower(&self, total: u64) -> Result<()> {
        self.total.store(total, Ordering::Relaxed);
        while self.cgroup.charge()?.current + zram_pool()? > total + MIB {
            self.apply()?;
        }
        Ok(())
    }

    fn apply(&self) -> Result<()> {
        let total = self.total.load(Ordering::Relaxed);
        (self.cgroup).write("memory.max", total.saturating_sub(zram_pool()?))
    }
}

pub fn zram_pool() -> Result<u64> {
    column("/sys/block/zram0/mm_stat", 2)
}
