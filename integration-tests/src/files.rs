//! A VM's memfds, reached through its pager's entry in `/proc`.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use crate::PAGE_LEN;

/// It is in the names of all banks but the first.
const BANK_MARK: char = '+';

/// The files that hold one VM's memory. Never map them: reading a hole that way fills it.
pub struct VmFiles {
    /// Guest RAM.
    pub ram: File,
    /// The compressed pages.
    pub arena: File,
    table: File,
    recency: File,
    /// What a pager leaves for the next.
    pub notes: File,
    /// The files of the VM's other banks, by name.
    further: Vec<(String, File)>,
}

/// The DRAM that the kernel counts in a VM's files, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    /// Guest RAM.
    pub ram: u64,
    /// The arena, and the block's copies of snapshots.
    pub arena: u64,
    /// The part of that which is copies of snapshots.
    pub shared: u64,
    /// The translation table, the recency nodes, the pager's notes and its map of a snapshot.
    pub metadata: u64,
}

impl Reading {
    /// The files of all the VMs that a pager serves now, read in the same way as by
    /// [`VmFiles::read`]. It opens none, so it keeps no VM's memory alive.
    pub fn of_pager(pager: u32) -> Result<Self> {
        let memfds = memfds(pager)?;
        let held = |kind: &str| -> u64 {
            let by_inode: HashMap<_, _> = memfds
                .iter()
                .filter(|(name, _)| name.starts_with(kind))
                .filter_map(|(_, path)| fs::metadata(path).ok())
                .map(|metadata| (metadata.ino(), metadata.blocks() * 512))
                .collect();
            by_inode.values().sum()
        };
        let before = held("bellows-ram");
        let shared = held("bellows-snapshot");
        let arena = held("bellows-arena") + shared;
        let metadata = ["table", "recency", "notes", "unclaimed"];
        Ok(Self {
            ram: before.min(held("bellows-ram")),
            arena,
            shared,
            metadata: (metadata.iter().map(|it| held(&format!("bellows-{it}")))).sum(),
        })
    }

    /// All files together.
    pub fn total(&self) -> u64 {
        self.ram + self.arena + self.metadata
    }
}

impl VmFiles {
    pub(crate) fn open(pager: u32) -> Result<Self> {
        let open = |name| -> Result<File> {
            let path = memfd_path(pager, name)?;
            Ok(File::options().read(true).write(true).open(path)?)
        };
        let further: HashMap<_, _> = (memfds(pager)?.into_iter())
            .filter(|(name, _)| name.contains(BANK_MARK))
            .collect();
        Ok(Self {
            ram: open("bellows-ram")?,
            arena: open("bellows-arena")?,
            table: open("bellows-table")?,
            recency: open("bellows-recency")?,
            notes: open("bellows-notes")?,
            further: (further.into_iter())
                .map(|(name, path)| Ok((name, File::open(path)?)))
                .collect::<Result<_>>()?,
        })
    }

    /// RAM is read on both sides of the arena and the smaller figure counts, so that a page on its
    /// way between the two is not counted twice.
    pub fn read(&self) -> Result<Reading> {
        let held = |first: &File, kind: &str| -> Result<u64> {
            let further = self
                .further
                .iter()
                .filter(|(name, _)| name.starts_with(kind));
            let files = further.map(|(_, file)| file).chain([first]);
            files.map(|file| Ok(file.metadata()?.blocks() * 512)).sum()
        };
        let ram = || held(&self.ram, "bellows-ram");
        let (before, arena) = (ram()?, held(&self.arena, "bellows-arena")?);
        Ok(Reading {
            ram: before.min(ram()?),
            arena,
            shared: 0,
            metadata: held(&self.table, "bellows-table")?
                + held(&self.recency, "bellows-recency")?
                + held(&self.notes, "bellows-notes")?,
        })
    }
}

/// The name and the path of each memfd that a process has open.
pub(crate) fn memfds(pid: u32) -> Result<Vec<(String, PathBuf)>> {
    let named = |fd: PathBuf| {
        let target = fs::read_link(&fd).ok()?;
        Some((target.to_str()?.strip_prefix("/memfd:")?.to_owned(), fd))
    };
    Ok(fs::read_dir(format!("/proc/{pid}/fd"))?
        .filter_map(|entry| named(entry.ok()?.path()))
        .collect())
}

fn memfd_path(pid: u32, name: &str) -> Result<PathBuf> {
    memfds(pid)?
        .into_iter()
        .filter(|(found, _)| !found.contains(BANK_MARK))
        .find_map(|(found, path)| found.starts_with(name).then_some(path))
        .with_context(|| format!("process {pid} has no memfd named {name}"))
}

/// Calls `visit` with the offset and the first `N` bytes of each page of `file` that is no hole.
pub fn for_each_page<const N: usize>(
    file: &File,
    mut visit: impl FnMut(u64, &mut [u8; N]) -> Result<()>,
) -> Result<()> {
    let mut bytes = [0; N];
    let mut end = 0;
    loop {
        let start = match lseek(file, end, Whence::SeekData) {
            Err(Errno::ENXIO) => return Ok(()),
            start => start?,
        };
        end = lseek(file, start, Whence::SeekHole)?;
        for offset in (start.cast_unsigned()..end.cast_unsigned()).step_by(PAGE_LEN) {
            file.read_exact_at(&mut bytes, offset)?;
            visit(offset, &mut bytes)?;
        }
    }
}
