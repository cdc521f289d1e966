//! A VMM's address space: the handles on it, and where guest RAM lies in it.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use bellows_policy::PAGE_BYTES;
use bellows_process::{PidFd, memory_maps};
use bytemuck::Zeroable;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use rustix::fs::{major, minor};

use crate::error::{During, Error, Result};
use crate::guest_memory::GuestMemory;
use crate::region::Region;
use crate::sys::journal::EVENTS;
use crate::sys::uffd::{Event, HostRange, Message, Uffd};

/// What a pager needs to reach into one VMM process.
#[derive(Debug)]
pub struct AddressSpace {
    pid: u32,
    pub(crate) uffd: Uffd,
    pub(crate) pidfd: PidFd,
    pub(crate) pagemap: File,
    pub(crate) discard_gate: Option<OwnedFd>,
}

impl AddressSpace {
    /// Takes a new userfaultfd that was created by process `pid`, and enables what a pager needs.
    pub fn new(pid: u32, uffd: OwnedFd) -> Result<Self> {
        let uffd = Uffd::from(uffd);
        uffd.handshake().during(
            "enable userfaultfd write protection of shared memory (Linux 6.1 or later has it)",
        )?;
        Self::adopt(pid, uffd.0)
    }

    /// Takes a copy of the [`Self::userfaultfd`] that an earlier supervisor had for process `pid`.
    pub fn adopt(pid: u32, uffd: OwnedFd) -> Result<Self> {
        let pidfd = PidFd::open(pid).during("open the VMM's pidfd")?;
        let pagemap =
            File::open(format!("/proc/{pid}/pagemap")).during("open the VMM's pagemap")?;
        Ok(Self {
            pid,
            uffd: uffd.into(),
            pidfd,
            pagemap,
            discard_gate: None,
        })
    }

    /// For a VMM that punches no holes itself. `listener` is that of a firm gate, which holds each
    /// `madvise` and `mmap` by which it frees guest RAM.
    pub fn set_discard_gate(&mut self, listener: OwnedFd) {
        self.discard_gate = Some(listener);
    }

    /// The VMM's process id.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The VMM's userfaultfd.
    pub fn userfaultfd(&self) -> BorrowedFd<'_> {
        self.uffd.as_fd()
    }

    /// Where the process maps `ram`, in page order. Each page must be mapped exactly once.
    pub(crate) fn regions(&self, ram: &File) -> Result<Vec<Region>> {
        find_regions(self.pid, &ram.metadata().during("identify guest RAM")?)
    }

    /// Has every touch of an empty `ram` wait, until a pager is attached to it. One that waits already
    /// shows again in [`Self::is_waiting`].
    pub fn hold(&self, ram: &File) -> Result<()> {
        for region in self.regions(ram)? {
            (self.uffd.register(region.whole())).during("register guest RAM with userfaultfd")?;
            // Waking fails only when there is no process left to wake.
            let _ = self.uffd.wake(region.whole());
        }
        Ok(())
    }

    /// Whether the VMM has touched RAM that is held, since this was last asked. It also lets the VMM's
    /// discards go on, which have nothing to discard. Never ask while a pager has the userfaultfd.
    pub fn is_waiting(&self) -> Result<bool> {
        let mut buffer = [Message::zeroed(); EVENTS];
        let messages = self.uffd.read(&mut buffer).during("read a userfaultfd")?;
        let mut events = messages.iter().filter_map(Message::event);
        Ok(events.any(|event| !matches!(event, Event::Removed(_))))
    }

    /// Whether the VMM is without `memory`, as it is when it has ended or is between two boots.
    pub fn has_let_go_of(&self, memory: &GuestMemory) -> bool {
        matches!(self.regions(memory.ram()), Err(Error::Mapping(_)))
            || self.pidfd.has_exited(Duration::ZERO)
    }
}

/// Where a VMM had guest RAM, for ending one whose faults nobody answers.
#[derive(Debug)]
pub struct RamMapping {
    /// One for each RAM file, in no order.
    uffds: Vec<Uffd>,
    ranges: Vec<HostRange>,
}

impl RamMapping {
    /// Finds the userfaultfds and the RAM of a process, unless it has none or has begun to exit.
    pub fn of(pid: u32, process: &PidFd) -> Option<Self> {
        let copy = |entry: fs::DirEntry| {
            let target = fs::read_link(entry.path()).ok()?;
            let number = entry.file_name().to_str()?.parse().ok()?;
            (target.as_os_str() == "anon_inode:[userfaultfd]").then_some(())?;
            process.copy_descriptor(number).ok().map(Uffd::from)
        };
        let entries = fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten();
        let uffds: Vec<_> = entries.filter_map(copy).collect();
        let is_ram = |map: &&MemoryMap| {
            matches!(&map.pathname, MMapPath::Path(path)
                if path.to_string_lossy().starts_with("/memfd:bellows-ram:"))
        };
        let maps = memory_maps(pid).ok()?;
        let ranges: Vec<_> = (maps.iter().filter(is_ram))
            .map(|map| HostRange {
                start: map.address.0,
                len: map.address.1 - map.address.0,
            })
            .collect();
        (!uffds.is_empty() && !ranges.is_empty()).then_some(Self { uffds, ranges })
    }

    /// Ends every fault that waits. Evicted pages read as zeros from here on, so the VMM must have
    /// been killed.
    pub fn abandon(self) {
        for uffd in &self.uffds {
            for &range in &self.ranges {
                // This fails if the range is another's, or the address space has gone with its faults.
                let _ = uffd.unregister(range);
            }
        }
    }
}

const UNREADABLE: Error = Error::Mapping("has an unreadable memory map");

fn find_regions(pid: u32, ram: &fs::Metadata) -> Result<Vec<Region>> {
    each_page_once(mapped_regions(pid, ram)?, ram.len() / PAGE_BYTES)
}

/// Every mapping that a process has of `ram`.
pub(crate) fn mapped_regions(pid: u32, ram: &fs::Metadata) -> Result<Vec<Region>> {
    let device = (
        major(ram.dev()).cast_signed(),
        minor(ram.dev()).cast_signed(),
    );
    let maps = memory_maps(pid).during("read the VMM's mappings")?;
    regions_of(&maps, device, ram.ino())
}

fn regions_of(maps: &MemoryMaps, device: (i32, i32), inode: u64) -> Result<Vec<Region>> {
    let page = |offset: u64| u32::try_from(offset / PAGE_BYTES).map_err(|_| UNREADABLE);
    let mut regions = Vec::new();
    for map in (maps.iter()).filter(|map| (map.dev, map.inode) == (device, inode)) {
        if !map.perms.contains(MMPermissions::SHARED) {
            return Err(Error::Mapping("maps guest RAM privately"));
        }
        let (address, end) = map.address;
        let pages = page(map.offset)?..page(map.offset + (end - address))?;
        regions.push(Region { address, pages });
    }
    Ok(regions)
}

fn each_page_once(mut regions: Vec<Region>, pages: u64) -> Result<Vec<Region>> {
    regions.sort_by_key(|region| region.pages.start);
    let mut next = 0;
    for region in &regions {
        if region.pages.start < next {
            return Err(Error::Mapping("maps part of guest RAM twice"));
        }
        if region.pages.start == next {
            next = region.pages.end;
        }
    }
    if u64::from(next) != pages {
        return Err(Error::Mapping("has not mapped all of guest RAM"));
    }
    Ok(regions)
}

#[cfg(test)]
mod tests {
    use procfs_core::FromBufRead;

    use super::*;

    const LOW: &str =
        "7f0000000000-7f0000003000 rw-s 00000000 00:01 42    /memfd:bellows-ram:a b (deleted)\n";
    const HIGH: &str =
        "7e0000000000-7e0000001000 rw-s 00003000 00:01 42    /memfd:bellows-ram:a b (deleted)\n";
    const OTHER: &str = "550000000000-550000001000 r-xp 00000000 fe:00 42    /usr/bin/vmm\n";

    fn parse(lines: &[&str]) -> Result<Vec<Region>> {
        let maps = MemoryMaps::from_buf_read(lines.concat().as_bytes()).unwrap();
        each_page_once(regions_of(&maps, (0, 1), 42)?, 4)
    }

    #[test]
    fn split_ram_is_found_in_page_order() {
        let regions = parse(&[OTHER, HIGH, LOW]).unwrap();
        assert_eq!(
            regions,
            [
                Region {
                    address: 0x7f00_0000_0000,
                    pages: 0..3
                },
                Region {
                    address: 0x7e00_0000_0000,
                    pages: 3..4
                }
            ]
        );
        assert_eq!(regions[1].pages_at(0..u64::MAX), 3..4);
        assert!(
            regions[1]
                .pages_at(0x7f00_0000_0000..0x7f00_0000_1000)
                .is_empty()
        );
    }

    #[test]
    fn an_offset_of_16_tib_is_not_taken_for_zero() {
        assert!(parse(&[&LOW.replace(" 00000000 ", " 100000000000 "), HIGH]).is_err());
    }

    #[test]
    fn mappings_that_could_bypass_the_pager_are_refused() {
        let message = |lines: &[&str]| parse(lines).unwrap_err().to_string();
        assert_eq!(message(&[LOW]), "the VMM has not mapped all of guest RAM");
        assert_eq!(
            message(&[LOW, HIGH, HIGH]),
            "the VMM maps part of guest RAM twice"
        );
        assert_eq!(
            message(&[LOW, &HIGH.replace("rw-s", "rw-p")]),
            "the VMM maps guest RAM privately"
        );
    }
}
