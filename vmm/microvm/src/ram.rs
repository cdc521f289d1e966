//! Guest RAM: mapped once for the life of the process, and served by a pager.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use vm_memory::{FileOffset, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use crate::x86;

const USERFAULTFD_IOC_NEW: libc::Ioctl = 0xaa00;

pub(crate) struct Ram {
    file: Arc<File>,
    bytes: u64,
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
            (GuestAddress(range.start), length as usize, Some(backing))
        });
        let memory =
            GuestMemoryMmap::from_ranges_with_files(regions).context("cannot map guest RAM")?;
        let ram = Self {
            file,
            bytes,
            memory,
        };
        match ram.advise(libc::MADV_NOHUGEPAGE) {
            // A kernel without transparent huge pages does not know the advice.
            Ok(()) | Err(Errno::EINVAL) => ram.advise(libc::MADV_DONTDUMP),
            failed => failed,
        }
        .context("cannot configure guest RAM")?;
        Ok(ram)
    }

    /// Makes all of it read as zeros. The `madvise` is what tells the pager to drop its copies,
    /// and the second punch removes any that it installed before it knew.
    pub fn discard(&self) -> Result<()> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        let punch = || fallocate(&self.file, mode, 0, self.bytes.cast_signed());
        punch()
            .and_then(|()| self.advise(libc::MADV_DONTNEED))
            .and_then(|()| punch())
            .context("cannot discard guest RAM")
    }

    fn advise(&self, advice: libc::c_int) -> nix::Result<()> {
        self.memory.iter().try_for_each(|region| {
            // SAFETY: this is a mapping of ours, and all access to its contents is volatile.
            let result = unsafe { libc::madvise(region.as_ptr().cast(), region.size(), advice) };
            Errno::result(result).map(drop)
        })
    }
}

/// Creates a userfaultfd that also catches the faults of KVM and of disk reads, in kernel mode.
pub(crate) fn create_userfaultfd() -> Result<OwnedFd> {
    let flags = libc::O_NONBLOCK | libc::O_CLOEXEC;
    // SAFETY: the call takes no pointers.
    let created = Errno::result(unsafe { libc::syscall(libc::SYS_userfaultfd, flags) } as RawFd);
    let number = created.or_else(|errno| {
        let mut access = File::options();
        let device = access.read(true).write(true).open("/dev/userfaultfd").ok();
        // SAFETY: this ioctl takes the flags by value.
        let create = |it: File| unsafe { libc::ioctl(it.as_raw_fd(), USERFAULTFD_IOC_NEW, flags) };
        device.map(create).filter(|&fd| fd >= 0).ok_or_else(|| {
            anyhow!(
                "userfaultfd is denied ({errno}); give this user read and write access to \
                 /dev/userfaultfd, or set the sysctl vm.unprivileged_userfaultfd=1; in a \
                 container, pass in /dev/userfaultfd; the kernel needs CONFIG_USERFAULTFD"
            )
        })
    })?;
    // SAFETY: the call succeeded, so this is a new descriptor that nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(number) })
}
