//! A VMM's disks as its descriptors show them, however and whenever it came by them.
//!
//! Each use opens the disk anew. A copy of the VMM's descriptor would share its place in the file's
//! record of write-back errors, and one that stayed open would keep an unplugged disk busy.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use bellows_api::MIB;
use bellows_policy::PAGE_BYTES;
use memmap2::MmapOptions;
use nix::errno::Errno;
use rustix::fs::{Advice, AtFlags, CWD, FileType, OFlags, Statx, StatxFlags, fadvise, statx};

/// How much is mapped at once to be counted.
const WINDOW_BYTES: u64 = 64 * MIB;

/// A device and an inode.
type Identity = (u32, u32, u64);

fn identity(stat: &Statx) -> Identity {
    (stat.stx_dev_major, stat.stx_dev_minor, stat.stx_ino)
}

pub struct Disk {
    /// The VMM's descriptor, in `/proc`.
    link: PathBuf,
    identity: Identity,
    bytes: u64,
}

impl Disk {
    /// The disks that a process reaches through the page cache, each once. Unless it `locks_disks`, any
    /// file that it reads is taken for one.
    pub fn all_cached(pid: u32, locks_disks: bool) -> Vec<Self> {
        let mut disks: Vec<Self> = Vec::new();
        let entries = fs::read_dir(format!("/proc/{pid}/fd"));
        for entry in entries.into_iter().flatten().flatten() {
            let info = format!("/proc/{pid}/fdinfo/{}", entry.file_name().display());
            let disk = Self::behind(entry.path(), &info, locks_disks);
            disks.extend(disk.filter(|new| disks.iter().all(|it| it.identity != new.identity)));
        }
        disks
    }

    fn behind(link: PathBuf, info: &str, locks_disks: bool) -> Option<Self> {
        let target = fs::read_link(&link).ok()?;
        // Guest RAM is a memfd.
        if target.is_relative() || target.as_os_str().as_bytes().starts_with(b"/memfd:") {
            return None;
        }
        let info = fs::read_to_string(info).ok()?;
        let flags = info.lines().find_map(|line| line.strip_prefix("flags:"))?;
        let flags = OFlags::from_bits_retain(u32::from_str_radix(flags.trim(), 8).ok()?);
        let wanted = StatxFlags::TYPE | StatxFlags::INO | StatxFlags::DIOALIGN;
        let stat = statx(CWD, &link, AtFlags::STATX_DONT_SYNC, wanted).ok()?;
        let is_disk = match FileType::from_raw_mode(stat.stx_mode.into()) {
            FileType::BlockDevice => true,
            FileType::RegularFile if !locks_disks => !flags.contains(OFlags::WRONLY),
            // Such a VMM locks a disk that it only reads, but not its kernel or its firmware.
            FileType::RegularFile => flags.contains(OFlags::RDWR) || info.contains("\nlock:"),
            _ => false,
        };
        // Some file systems take the flag and use the cache all the same.
        if !is_disk || flags.contains(OFlags::DIRECT) && stat.stx_dio_offset_align > 0 {
            return None;
        }
        let mut disk = Self {
            link,
            identity: identity(&stat),
            bytes: 0,
        };
        let end = disk.open().ok()?.seek(SeekFrom::End(0)).ok()?;
        disk.bytes = end.next_multiple_of(PAGE_BYTES);
        (end > 0).then_some(disk)
    }

    /// The descriptor's number may have gone to another file, which must not even be opened.
    fn open(&self) -> io::Result<File> {
        let mut options = File::options();
        let place = (options.read(true).custom_flags(libc::O_PATH)).open(&self.link)?;
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        match identity(&statx(&place, "", flags, StatxFlags::INO)?) == self.identity {
            true => File::open(format!("/proc/self/fd/{}", place.as_raw_fd())),
            false => Err(io::ErrorKind::NotFound.into()),
        }
    }

    /// Its size, in whole pages.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Drops the clean pages, and starts the write-back of the others.
    ///
    /// It does not wait for that, since whoever waits is told of an error in the VMM's stead.
    pub fn drop_cache(&self) {
        if let Ok(file) = self.open() {
            let _ = fadvise(&file, 0, None, Advice::DontNeed);
        }
    }

    /// How much of `range` is cached. That is nothing where the kernel does not tell.
    pub fn cached_bytes(&self, range: Range<u64>) -> u64 {
        let count = || {
            let file = self.open()?;
            // To one who neither owns the file nor may write it, every page is said to be cached.
            let beyond = self.bytes + 1024 * MIB;
            if cached_in(&file, beyond..beyond + PAGE_BYTES)? > 0 {
                return Ok(0);
            }
            let starts = range.clone().step_by(narrow(WINDOW_BYTES));
            let window = |start| cached_in(&file, start..range.end.min(start + WINDOW_BYTES));
            starts.map(window).sum::<io::Result<u64>>()
        };
        count().unwrap_or(0)
    }
}

fn cached_in(file: &File, window: Range<u64>) -> io::Result<u64> {
    let bytes = window.end - window.start;
    let mut options = MmapOptions::new();
    let map = (options.offset(window.start).len(narrow(bytes))).map_raw_read_only(file)?;
    let mut pages = vec![0_u8; narrow(bytes.div_ceil(PAGE_BYTES))];
    // SAFETY: `pages` has a byte for each page of the mapping, which is itself never touched.
    Errno::result(unsafe {
        libc::mincore(map.as_mut_ptr().cast(), map.len(), pages.as_mut_ptr())
    })?;
    // Nearly every window is empty, and a comparison finds that out much sooner than a count.
    if pages == vec![0; pages.len()] {
        return Ok(0);
    }
    Ok(pages.iter().filter(|&page| page & 1 == 1).count() as u64 * PAGE_BYTES)
}

fn narrow(number: u64) -> usize {
    number.try_into().expect("a window is small")
}
