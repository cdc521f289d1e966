//! What the kernel charges to a VM's cgroup.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// A cgroup of version 2.
pub struct Cgroup(PathBuf);

/// A cgroup's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Charge {
    /// `memory.current`.
    pub current: u64,
    /// Guest RAM, the store and their tables.
    pub shmem: u64,
    /// The page cache of disks and programs, which the host drops when it likes.
    pub page_cache: u64,
    /// `memory.swap.current`.
    pub swap: u64,
}

impl std::ops::Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            current: self.current + other.current,
            shmem: self.shmem + other.shmem,
            page_cache: self.page_cache + other.page_cache,
            swap: self.swap + other.swap,
        }
    }
}

impl Cgroup {
    /// The cgroup whose folder is `path`.
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    /// The text of one of its files.
    pub fn read(&self, file: &str) -> Result<String> {
        let path = self.0.join(file);
        let text = fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
        Ok(text.trim().to_owned())
    }

    /// Sets one of its files.
    pub fn write(&self, file: &str, value: impl ToString) -> Result<()> {
        let path = self.0.join(file);
        fs::write(&path, value.to_string()).with_context(|| format!("cannot write {path:?}"))
    }

    /// Reads several files, so the figures agree only while the VM is still.
    pub fn charge(&self) -> Result<Charge> {
        let stat = self.read("memory.stat")?;
        let shmem = counter(&stat, "shmem")?;
        Ok(Charge {
            current: self.read("memory.current")?.parse()?,
            shmem,
            page_cache: counter(&stat, "file")?.saturating_sub(shmem),
            swap: self.read("memory.swap.current")?.parse()?,
        })
    }

    /// Presses on the cgroup as a host that is short of memory would.
    pub fn reclaim_all(&self) -> Result<()> {
        match fs::write(self.0.join("memory.reclaim"), self.read("memory.current")?) {
            // The kernel's way to say that it got less than was asked.
            Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => Ok(()),
            outcome => outcome.context("cannot write memory.reclaim"),
        }
    }
}

/// The value of `name` in text of `NAME VALUE` lines, such as `memory.stat` or `/proc/vmstat`.
pub fn counter(text: &str, name: &str) -> Result<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
        .with_context(|| format!("there is no counter {name}"))
}
