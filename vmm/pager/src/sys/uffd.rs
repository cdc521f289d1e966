//! The userfaultfd interface.
//!
//! The `userfaultfd` crate lacks the shared-memory features, and misreads a copy that fails with
//! `EAGAIN`, so the few structures are declared here.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use bellows_compressor::Page;
use bellows_policy::PAGE_BYTES;
use bytemuck::{Pod, Zeroable};
use fail::fail_point;
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

const USER_MODE_ONLY: i32 = 1;
const API: u64 = 0xaa;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_MISSING_SHMEM: u64 = 1 << 5;
const FEATURE_MINOR_SHMEM: u64 = 1 << 10;
const FEATURE_WP_HUGETLBFS_SHMEM: u64 = 1 << 12;
const REGISTER_MODE_MISSING: u64 = 1;
const REGISTER_MODE_WP: u64 = 2;
const REGISTER_MODE_MINOR: u64 = 4;
const COPY_MODE_WP: u64 = 2;
const WRITEPROTECT_MODE_WP: u64 = 1;
const EVENT_PAGEFAULT: u8 = 0x12;
const EVENT_REMOVE: u8 = 0x15;
const PAGEFAULT_FLAG_WP: u64 = 2;

/// Addresses in the VMM. Laid out as both `uffdio_range` and `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct HostRange {
    pub start: u64,
    pub len: u64,
}

#[repr(C)]
struct Api {
    api: u64,
    features: u64,
    ioctls: u64,
}

/// `uffdio_register`, `uffdio_zeropage` and `uffdio_continue`.
#[repr(C)]
struct RangeWithResult {
    range: HostRange,
    mode: u64,
    result: i64,
}

#[repr(C)]
struct Copy {
    dst: u64,
    src: u64,
    len: u64,
    mode: u64,
    result: i64,
}

#[repr(C)]
struct WriteProtect {
    range: HostRange,
    mode: u64,
}

/// An argument structure, and the ioctl that takes it.
struct Ioctl<T>(libc::Ioctl, std::marker::PhantomData<T>);

impl<T> Ioctl<T> {
    /// The number is spelled out, and checked at compile time against the size of `T`.
    const fn new(number: libc::Ioctl) -> Self {
        assert!((number >> 16 & 0x3fff) as usize == size_of::<T>());
        Self(number, std::marker::PhantomData)
    }
}

const UFFDIO_API: Ioctl<Api> = Ioctl::new(0xc018_aa3f);
const UFFDIO_REGISTER: Ioctl<RangeWithResult> = Ioctl::new(0xc020_aa00);
const UFFDIO_UNREGISTER: Ioctl<HostRange> = Ioctl::new(0x8010_aa01);
const UFFDIO_WAKE: Ioctl<HostRange> = Ioctl::new(0x8010_aa02);
const UFFDIO_COPY: Ioctl<Copy> = Ioctl::new(0xc028_aa03);
const UFFDIO_ZEROPAGE: Ioctl<RangeWithResult> = Ioctl::new(0xc020_aa04);
const UFFDIO_WRITEPROTECT: Ioctl<WriteProtect> = Ioctl::new(0xc018_aa06);
const UFFDIO_CONTINUE: Ioctl<RangeWithResult> = Ioctl::new(0xc020_aa07);

/// The ioctls that a pager makes. The handshake is its supervisor's.
pub(super) const PAGER_IOCTLS: [u32; 6] = [
    UFFDIO_REGISTER.0 as u32,
    UFFDIO_WAKE.0 as u32,
    UFFDIO_COPY.0 as u32,
    UFFDIO_ZEROPAGE.0 as u32,
    UFFDIO_WRITEPROTECT.0 as u32,
    UFFDIO_CONTINUE.0 as u32,
];

/// A `uffd_msg`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Message {
    event: u8,
    reserved: [u8; 7],
    arguments: [u64; 3],
}

/// What a message says.
pub(crate) enum Event {
    /// A thread waits at an address that has no page.
    Missing(u64),
    /// A thread waits to write to a protected page.
    Protected(u64),
    /// The VMM has discarded these addresses.
    Removed(Range<u64>),
}

impl Message {
    pub fn event(&self) -> Option<Event> {
        let [first, second, _] = self.arguments;
        match self.event {
            EVENT_PAGEFAULT if first & PAGEFAULT_FLAG_WP != 0 => Some(Event::Protected(second)),
            EVENT_PAGEFAULT => Some(Event::Missing(second)),
            EVENT_REMOVE => Some(Event::Removed(first..second)),
            _ => None,
        }
    }
}

/// What the VMM may do with pages that are installed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Access {
    ReadWrite,
    ReadOnly,
}

/// Why an operation on the VMM's memory did nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// A remove event is under way, or the host is short of memory. Read events and try again.
    Busy,
    /// The first page is there already.
    Present,
    /// The VMM has exited, or no longer has this mapping.
    Gone,
    /// Anything else.
    Failed(Errno),
}

impl From<Errno> for Refusal {
    fn from(errno: Errno) -> Self {
        match errno {
            Errno::EAGAIN | Errno::EINTR | Errno::ENOMEM => Self::Busy,
            Errno::EEXIST => Self::Present,
            Errno::ENOENT | Errno::ESRCH => Self::Gone,
            other => Self::Failed(other),
        }
    }
}

/// A VMM's userfaultfd, or the pager's own.
#[derive(Debug)]
pub(crate) struct Uffd(pub OwnedFd);

impl From<OwnedFd> for Uffd {
    fn from(fd: OwnedFd) -> Self {
        Self(fd)
    }
}

impl AsFd for Uffd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Uffd {
    fn ioctl<T>(&self, ioctl: Ioctl<T>, argument: &mut T) -> nix::Result<()> {
        fail_point!(
            "uffd.busy",
            [UFFDIO_COPY.0, UFFDIO_ZEROPAGE.0, UFFDIO_WRITEPROTECT.0].contains(&ioctl.0),
            |_| Err(Errno::EAGAIN)
        );
        // SAFETY: `Ioctl<T>` ties each number to the structure that the kernel reads and writes for
        // it. The one pointer inside any of them is a copy's source, which `copy` borrows.
        Errno::result(unsafe {
            libc::ioctl(self.0.as_raw_fd(), ioctl.0, std::ptr::from_mut(argument))
        })
        .map(drop)
    }

    /// Needed once in a userfaultfd's life, before anything else.
    pub fn handshake(&self) -> nix::Result<()> {
        fcntl(&self.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        self.enable(FEATURE_EVENT_REMOVE)
    }

    /// One for this process, which raises no events. Any user may create it.
    pub fn for_own_mappings() -> nix::Result<Self> {
        // SAFETY: the call takes only flags.
        let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, libc::O_CLOEXEC | USER_MODE_ONLY) };
        // SAFETY: the call has just made this descriptor.
        let uffd = Self(unsafe { OwnedFd::from_raw_fd(Errno::result(fd)? as RawFd) });
        uffd.enable(FEATURE_MINOR_SHMEM).map(|()| uffd)
    }

    fn enable(&self, more: u64) -> nix::Result<()> {
        let features = more | FEATURE_MISSING_SHMEM | FEATURE_WP_HUGETLBFS_SHMEM;
        self.ioctl(
            UFFDIO_API,
            &mut Api {
                api: API,
                features,
                ioctls: 0,
            },
        )
    }

    pub fn register(&self, range: HostRange) -> nix::Result<()> {
        self.register_for(range, REGISTER_MODE_MISSING | REGISTER_MODE_WP)
    }

    /// Prepares a range for [`Self::map_existing`].
    pub fn register_minor(&self, range: HostRange) -> nix::Result<()> {
        self.register_for(range, REGISTER_MODE_MINOR)
    }

    /// Wakes the range's waiters, and leaves its faults to the kernel, which fills holes with zeros.
    pub fn unregister(&self, mut range: HostRange) -> nix::Result<()> {
        self.ioctl(UFFDIO_UNREGISTER, &mut range)?;
        self.ioctl(UFFDIO_WAKE, &mut range)
    }

    fn register_for(&self, range: HostRange, mode: u64) -> nix::Result<()> {
        self.ioctl(
            UFFDIO_REGISTER,
            &mut RangeWithResult {
                range,
                mode,
                result: 0,
            },
        )
    }

    /// The messages that are waiting, as many as fit. Reading a remove event lets the VMM go on.
    pub fn read<'a>(&self, buffer: &'a mut [Message]) -> io::Result<&'a [Message]> {
        match nix::unistd::read(&self.0, bytemuck::cast_slice_mut(buffer)) {
            Ok(bytes) => Ok(&buffer[..bytes / size_of::<Message>()]),
            Err(Errno::EAGAIN | Errno::EINTR) => Ok(&[]),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Installs the first of `pages` or more at `address`, wakes their waiters, and says how many.
    pub fn copy(&self, address: u64, pages: &[Page], access: Access) -> Result<u32, Refusal> {
        fail_point!("uffd.partial", pages.len() > 1, |_| {
            self.copy(address, &pages[..pages.len() / 2], access)
        });
        let mut copy = Copy {
            dst: address,
            src: pages.as_ptr() as u64,
            len: size_of_val(pages) as u64,
            mode: if access == Access::ReadOnly {
                COPY_MODE_WP
            } else {
                0
            },
            result: 0,
        };
        let outcome = self.ioctl(UFFDIO_COPY, &mut copy);
        pages_done(outcome, copy.result)
    }

    /// Like [`Self::copy`], with zeros.
    pub fn zero(&self, range: HostRange) -> Result<u32, Refusal> {
        self.fill(UFFDIO_ZEROPAGE, range)
    }

    /// Like [`Self::copy`], with the pages that the file has. A hole is `EFAULT`.
    pub fn map_existing(&self, range: HostRange) -> Result<u32, Refusal> {
        self.fill(UFFDIO_CONTINUE, range)
    }

    fn fill(&self, ioctl: Ioctl<RangeWithResult>, range: HostRange) -> Result<u32, Refusal> {
        let mut request = RangeWithResult {
            range,
            mode: 0,
            result: 0,
        };
        let outcome = self.ioctl(ioctl, &mut request);
        pages_done(outcome, request.result)
    }

    /// On return no thread can write to the range, whether or not its pages are mapped.
    pub fn protect(&self, range: HostRange) -> Result<(), Refusal> {
        Ok(self.ioctl(
            UFFDIO_WRITEPROTECT,
            &mut WriteProtect {
                range,
                mode: WRITEPROTECT_MODE_WP,
            },
        )?)
    }

    /// Also wakes the range's waiters.
    pub fn unprotect(&self, range: HostRange) -> Result<(), Refusal> {
        Ok(self.ioctl(UFFDIO_WRITEPROTECT, &mut WriteProtect { range, mode: 0 })?)
    }

    /// Has the range's waiters try their access again.
    pub fn wake(&self, mut range: HostRange) -> Result<(), Refusal> {
        Ok(self.ioctl(UFFDIO_WAKE, &mut range)?)
    }
}

/// A partial install fails with `EAGAIN` and a positive count; one that did nothing has an errno,
/// or nothing at all, in the count.
fn pages_done(outcome: nix::Result<()>, count: i64) -> Result<u32, Refusal> {
    match (outcome, u64::try_from(count)) {
        (_, Ok(bytes @ 1..)) => Ok((bytes / PAGE_BYTES) as u32),
        (Ok(()), _) => Err(Refusal::Busy),
        (Err(errno), _) => Err(errno.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partial_and_empty_installs_are_told_apart() {
        assert_eq!(pages_done(Err(Errno::EAGAIN), 8192), Ok(2));
        assert_eq!(pages_done(Err(Errno::EAGAIN), -11), Err(Refusal::Busy));
        assert_eq!(pages_done(Err(Errno::EAGAIN), 0), Err(Refusal::Busy));
        assert_eq!(pages_done(Err(Errno::EEXIST), -17), Err(Refusal::Present));
    }
}
