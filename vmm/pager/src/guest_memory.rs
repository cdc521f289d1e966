//! The files that hold one VM's memory, and outlive any pager.

use std::fs::{File, OpenOptions};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use bellows_compressor::{Store, StoreFiles, table_bytes};
use bellows_policy::PAGE_BYTES;
use bellows_policy::tuning::{ASSURED_MEMORY_BYTES, WORKING_DRAM_BYTES};
use bellows_process::{PidFd, lock};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use crate::error::{During, Error, Result};
use crate::sys::cipher::create_key;
use crate::sys::journal::Journal;
use crate::sys::nodes;
use crate::sys::ram::{punch, sealed_memfd};
use crate::sys::unclaimed::Unclaimed;
use crate::units::narrow;

const MAX_MEMORY_BYTES: u64 = 2 << 40;

/// The least DRAM that a guest of `memory_bytes` can run in, in whole MiB: 32 MiB, and the metadata of
/// its memory up to 64 GiB.
pub fn minimum_dram(memory_bytes: u64) -> u64 {
    let pages = narrow(memory_bytes.min(ASSURED_MEMORY_BYTES) / PAGE_BYTES);
    (WORKING_DRAM_BYTES + metadata_bytes(pages)).next_multiple_of(1 << 20)
}

/// The DRAM that the table and the recency nodes of a guest of `pages` pages take, once it has touched
/// all of its memory.
pub fn metadata_bytes(pages: u32) -> u64 {
    table_bytes(pages) + nodes::bytes_for(pages)
}

/// A VM's RAM, store and spill file. None has a name in any directory.
pub struct GuestMemory {
    pub(crate) ram: File,
    pub(crate) store: StoreFiles,
    pub(crate) journal: File,
    pub(crate) spill: File,
    pub(crate) key: OwnedFd,
    /// Its snapshot, and the list of the pages that are still as that has them.
    pub(crate) heritage: Option<[File; 2]>,
}

impl GuestMemory {
    /// How many [`Self::descriptors`] there are.
    pub const DESCRIPTORS: usize = 6;

    /// Empty memory of `bytes`, with its spill file on the file system of `spill_dir`.
    pub fn create(name: &str, bytes: u64, spill_dir: &Path) -> Result<Self> {
        Self::around(name, Self::create_ram(name, bytes)?, spill_dir)
    }

    /// The RAM file alone, which takes no DRAM while it is empty.
    pub fn create_ram(name: &str, bytes: u64) -> Result<File> {
        if bytes == 0 || bytes > MAX_MEMORY_BYTES || !bytes.is_multiple_of(PAGE_BYTES) {
            return Err(Error::MemorySize(bytes));
        }
        sealed_memfd(&format!("bellows-ram:{name}"), bytes).during("create guest RAM")
    }

    /// The other files, around one from [`Self::create_ram`].
    pub fn around(name: &str, ram: File, spill_dir: &Path) -> Result<Self> {
        let spill = create_spill_file(spill_dir)?;
        let pages = narrow(ram.metadata().during("measure guest RAM")?.len() / PAGE_BYTES);
        Ok(Self {
            ram,
            store: StoreFiles::create(name, pages)?,
            journal: Journal::create(name, pages).during("create the pager's notes")?,
            spill,
            key: create_key().during("create the spill file's key")?,
            heritage: None,
        })
    }

    /// Gives empty memory the contents of `snapshot`, which is read as its pages are needed. It should be
    /// open for direct I/O, and must never be written to.
    pub fn inherit(&mut self, name: &str, snapshot: File) -> Result<()> {
        let unclaimed = Unclaimed::create(name, Store::check_format(&self.store)?, &snapshot)?;
        self.heritage = Some([snapshot, unclaimed]);
        Ok(())
    }

    /// What such memory has beside its [`Self::descriptors`]. The first is the snapshot.
    pub fn heritage(&self) -> Option<[BorrowedFd<'_>; 2]> {
        Some(self.heritage.as_ref()?.each_ref().map(AsFd::as_fd))
    }

    /// Takes copies of those, after [`Self::adopt`].
    pub fn adopt_heritage(&mut self, descriptors: [OwnedFd; 2]) {
        self.heritage = Some(descriptors.map(File::from));
    }

    /// Frees all of its RAM, before a pager has it.
    pub fn clear_ram(&self) -> Result<()> {
        let len = self.ram.metadata().during("measure guest RAM")?.len();
        punch(&self.ram, 0..len).during("free guest pages")
    }

    /// All that there is to the memory, with any [`Self::heritage`]. Whoever keeps these open keeps it alive.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; Self::DESCRIPTORS] {
        [
            self.ram.as_fd(),
            self.store.table.as_fd(),
            self.store.arena.as_fd(),
            self.journal.as_fd(),
            self.spill.as_fd(),
            self.key.as_fd(),
        ]
    }

    /// Takes copies of [`Self::descriptors`]. A format that is too new is refused untouched.
    pub fn adopt(descriptors: [OwnedFd; Self::DESCRIPTORS]) -> Result<Self> {
        let [ram, table, arena, journal, spill, key] = descriptors;
        let memory = Self {
            ram: ram.into(),
            store: StoreFiles {
                table: table.into(),
                arena: arena.into(),
            },
            journal: journal.into(),
            spill: spill.into(),
            key,
            heritage: None,
        };
        Journal::check(&memory.journal, Store::check_format(&memory.store)?)?;
        Ok(memory)
    }

    /// The pager that has the memory now, if one does.
    pub fn pager(&self) -> Result<Option<(u32, PidFd)>> {
        lock::holder(&self.store.table).during("find the VM's pager")
    }

    /// The file that the VMM maps, shared, as guest RAM.
    pub fn ram(&self) -> &File {
        &self.ram
    }

    /// DRAM that the kernel says RAM and the store hold.
    ///
    /// The files are read one after another, so RAM is read on both sides of the arena and the
    /// smaller figure counts: a page on its way between the two is never counted twice.
    pub fn kernel_bytes(&self) -> Result<u64> {
        let held = |file: &File| {
            file.metadata()
                .map(|meta| meta.blocks() * 512)
                .during("measure guest memory")
        };
        let (before, arena, after) = (held(&self.ram)?, held(&self.store.arena)?, held(&self.ram)?);
        let unclaimed = self.heritage.as_ref().map_or(Ok(0), |it| held(&it[1]))?;
        Ok(before.min(after) + arena + held(&self.store.table)? + held(&self.journal)? + unclaimed)
    }

    /// About what a pager that takes the memory over will count: [`Self::kernel_bytes`], and the
    /// recency nodes that go with the table.
    pub fn attached_bytes(&self) -> Result<u64> {
        let table = self.store.table.metadata().during("measure guest memory")?;
        let entries = table.blocks() * 512 / size_of::<u64>() as u64;
        Ok(self.kernel_bytes()? + nodes::bytes_for(narrow(entries)))
    }
}

fn create_spill_file(dir: &Path) -> Result<File> {
    let refuse = |reason: String| Error::SpillDir {
        dir: dir.to_owned(),
        reason,
    };
    let file_system = statfs(dir).map_err(|errno| refuse(errno.desc().to_owned()))?;
    if file_system.filesystem_type() == TMPFS_MAGIC {
        return Err(refuse(
            "it is a tmpfs, which is DRAM; choose a directory on a disk".to_owned(),
        ));
    }
    let mut options = OpenOptions::new();
    options
        .read(true)
        .write(true)
        .mode(0o600)
        .custom_flags(libc::O_TMPFILE | libc::O_EXCL | libc::O_DIRECT);
    options
        .open(dir)
        .map_err(|cause| match cause.raw_os_error() {
            Some(libc::EINVAL | libc::EOPNOTSUPP) => {
                refuse("its file system lacks O_DIRECT or O_TMPFILE".to_owned())
            }
            _ => refuse(cause.to_string()),
        })
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    impl GuestMemory {
        /// Memory whose spill file is a memfd, so that it needs nothing of the host.
        pub(crate) fn without_disk(pages: u32) -> Self {
            Self {
                heritage: None,
                ram: sealed_memfd("ram", u64::from(pages) * PAGE_BYTES).unwrap(),
                store: StoreFiles::create("test", pages).unwrap(),
                journal: Journal::create("test", pages).unwrap(),
                spill: memfd_create("spill", MemfdFlags::CLOEXEC).unwrap().into(),
                key: create_key().unwrap(),
            }
        }
    }
}
