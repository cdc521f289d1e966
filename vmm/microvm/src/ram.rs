//! Guest RAM: mapped once for the life of the process, and served by a pager.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::ptr::null_mut;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::mm::{
    Advice, MapFlags, ProtFlags, UserfaultfdFlags, madvise, mmap, mmap_anonymous, userfaultfd,
};
use vm_memory::mmap::MmapRegionBuilder;
use vm_memory::{
    FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap, GuestRegionMmap, MmapRegion,
};

use crate::x86;

const HUGE_PAGE_BYTES: usize = 2 << 20;
const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xaa00;

pub(crate) struct Ram {
    file: Arc<File>,
    pub bytes: u64,
    pub memory: GuestMemoryMmap,
}

impl Ram {
    /// Maps the file without touching it.
    pub fn map(file: File) -> Result<Self> {
        let (bytes, file) = (file.metadata()?.len(), Arc::new(file));
        let mut offset = 0;
        let regions = x86::ram_ranges(bytes).map(|range| {
            let backing = FileOffset::from_arc(Arc::clone(&file), offset);
            let length = range.end - range.start;
            offset += length;
            let length = usize::try_from(length).expect("usize has 64 bits");
            let region = map_aligned(backing, length).context("cannot map guest RAM")?;
            GuestRegionMmap::new(region, GuestAddress(range.start)).context("RAM is too large")
        });
        let memory = GuestMemoryMmap::from_regions(regions.collect::<Result<_>>()?)?;
        let ram = Self {
            file,
            bytes,
            memory,
        };
        // Only the pager may make huge pages of it.
        if bellows_process::huge::shared_memory_override().is_some() {
            (ram.advise(Advice::LinuxNoHugepage)).context("cannot configure guest RAM")?;
        }
        (ram.advise(Advice::LinuxDontDump)).context("cannot configure guest RAM")?;
        Ok(ram)
    }

    /// Makes all of it read as zeros. The `madvise` is what tells the pager to drop its copies,
    /// and the second punch removes any that it installed before it knew.
    pub fn discard(&self) -> Result<()> {
        let mode = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let punch = || fallocate(&self.file, mode, 0, self.bytes);
        punch()
            .and_then(|()| self.advise(Advice::LinuxDontNeed))
            .and_then(|()| punch())
            .context("cannot discard guest RAM")
    }

    fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        self.memory.iter().try_for_each(|region| {
            // SAFETY: this is a mapping of ours, and all access to its contents is volatile.
            unsafe { madvise(region.as_ptr().cast(), region.size(), advice) }
        })
    }
}

/// Maps a part of the file for good, at an address where it can have huge pages.
fn map_aligned(backing: FileOffset, length: usize) -> Result<MmapRegion> {
    let access = ProtFlags::READ | ProtFlags::WRITE;
    let flags = MapFlags::SHARED | MapFlags::NORESERVE;
    // SAFETY: the first call makes a new mapping, and the second replaces a part of that alone. The
    // region describes the second, which is never unmapped.
    unsafe {
        let room = length + HUGE_PAGE_BYTES;
        let room = mmap_anonymous(null_mut(), room, ProtFlags::empty(), MapFlags::PRIVATE)?;
        let start = room.map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES));
        let (file, offset) = (backing.file(), backing.start());
        mmap(start, length, access, flags | MapFlags::FIXED, file, offset)?;
        let builder = MmapRegionBuilder::new(length)
            .with_mmap_prot(access.bits().cast_signed())
            .with_mmap_flags(flags.bits().cast_signed())
            .with_file_offset(backing);
        Ok(builder.with_raw_mmap_pointer(start.cast()).build()?)
    }
}

/// Creates a userfaultfd that also catches the faults of KVM and of disk reads, in kernel mode.
pub(crate) fn create_userfaultfd() -> Result<OwnedFd> {
    let flags = UserfaultfdFlags::NONBLOCK | UserfaultfdFlags::CLOEXEC;
    // SAFETY: the descriptor affects no memory until the pager registers guest RAM with it.
    unsafe { userfaultfd(flags) }.or_else(|errno| {
        let errno = nix::errno::Errno::from_raw(errno.raw_os_error());
        let mut access = File::options();
        let device = access.read(true).write(true).open("/dev/userfaultfd").ok();
        // SAFETY: this ioctl takes the flags by value, and returns a descriptor that nothing owns.
        let create = |device: File| unsafe {
            let number = libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags.bits());
            (number >= 0).then(|| OwnedFd::from_raw_fd(number))
        };
        device.and_then(create).ok_or_else(|| {
            anyhow!(
                "userfaultfd is denied ({errno}); give this user read and write access to \
                 /dev/userfaultfd, or set the sysctl vm.unprivileged_userfaultfd=1; in a \
                 container, pass in /dev/userfaultfd; the kernel needs CONFIG_USERFAULTFD"
            )
        })
    })
}
