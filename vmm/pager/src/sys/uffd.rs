//! The userfaultfd interface.
//!
//! The `userfaultfd` crate (0.9) cannot stand in. It has no flag for write protection or minor faults
//! on shared memory, and cannot install a page write-protected. It reports a copy that did nothing
//! as a partial one of nearly 2^64 bytes. And it reads events into a buffer of its own, where a kill
//! would lose them.

use std::io;
use std::marker::PhantomData;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use bellows_compressor::Page;
use bellows_policy::PAGE_BYTES;
use bytemuck::{Pod, Zeroable};
use fail::fail_point;
use linux_raw_sys::{general as kernel, ioctl};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::mm::{UserfaultfdFlags, userfaultfd};

use crate::units::narrow;

/// `linux-raw-sys` lacks these.
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1;
const UFFDIO_WRITEPROTECT_MODE_DONTWAKE: u64 = 2;

/// Addresses in the VMM. Also laid out as an `iovec`.
pub(crate) type HostRange = kernel::uffdio_range;

/// An argument structure, and the ioctl that takes it.
struct Ioctl<T>(u32, PhantomData<T>);

impl<T> Ioctl<T> {
    /// The number is checked at compile time against the size of `T`.
    const fn new(number: u32) -> Self {
        assert!((number >> 16 & 0x3fff) as usize == size_of::<T>());
        Self(number, PhantomData)
    }
}

const API: Ioctl<kernel::uffdio_api> = Ioctl::new(ioctl::UFFDIO_API);
const REGISTER: Ioctl<kernel::uffdio_register> = Ioctl::new(ioctl::UFFDIO_REGISTER);
const UNREGISTER: Ioctl<HostRange> = Ioctl::new(ioctl::UFFDIO_UNREGISTER);
const WAKE: Ioctl<HostRange> = Ioctl::new(ioctl::UFFDIO_WAKE);
const COPY: Ioctl<kernel::uffdio_copy> = Ioctl::new(ioctl::UFFDIO_COPY);
const ZEROPAGE: Ioctl<kernel::uffdio_zeropage> = Ioctl::new(ioctl::UFFDIO_ZEROPAGE);
const PROTECT: Ioctl<kernel::uffdio_writeprotect> = Ioctl::new(ioctl::UFFDIO_WRITEPROTECT);
const CONTINUE: Ioctl<kernel::uffdio_continue> = Ioctl::new(ioctl::UFFDIO_CONTINUE);

/// The ioctls that a pager makes. The handshake is its supervisor's.
pub(super) const PAGER_IOCTLS: [u32; 7] = [
    REGISTER.0,
    UNREGISTER.0,
    WAKE.0,
    COPY.0,
    ZEROPAGE.0,
    PROTECT.0,
    CONTINUE.0,
];

/// A `uffd_msg`, without the union that would keep it from being plain bytes.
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
    pub fn is_discard(&self) -> bool {
        matches!(self.event(), Some(Event::Removed(_)))
    }

    pub fn event(&self) -> Option<Event> {
        let [first, second, _] = self.arguments;
        let protected = first & u64::from(kernel::UFFD_PAGEFAULT_FLAG_WP) != 0;
        match self.event.into() {
            kernel::UFFD_EVENT_PAGEFAULT if protected => Some(Event::Protected(second)),
            kernel::UFFD_EVENT_PAGEFAULT => Some(Event::Missing(second)),
            kernel::UFFD_EVENT_REMOVE => Some(Event::Removed(first..second)),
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
    fn ioctl<T>(&self, Ioctl(number, _): Ioctl<T>, argument: &mut T) -> nix::Result<()> {
        fail_point!(
            "uffd.busy",
            [COPY.0, ZEROPAGE.0, PROTECT.0].contains(&number),
            |_| Err(Errno::EAGAIN)
        );
        let argument = std::ptr::from_mut(argument);
        // SAFETY: `Ioctl<T>` ties each number to the structure that the kernel reads and writes for
        // it. The one pointer inside any of them is a copy's source, which `copy` borrows.
        Errno::result(unsafe { libc::ioctl(self.0.as_raw_fd(), number.into(), argument) }).map(drop)
    }

    /// Needed once in a userfaultfd's life, before anything else.
    pub fn handshake(&self) -> nix::Result<()> {
        fcntl(&self.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        self.enable(kernel::UFFD_FEATURE_EVENT_REMOVE)
    }

    /// Like [`Self::handshake`], for one that raises nothing but faults.
    pub fn handshake_without_events(&self) -> nix::Result<()> {
        fcntl(&self.0, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        self.enable(0)
    }

    /// One for this process, which raises no events. Any user may create it.
    pub fn for_own_mappings() -> io::Result<Self> {
        let user_mode = UserfaultfdFlags::from_bits_retain(kernel::UFFD_USER_MODE_ONLY);
        // SAFETY: only mappings made for tests of the kernel are registered with it, and nothing borrows them.
        let uffd = Self(unsafe { userfaultfd(UserfaultfdFlags::CLOEXEC | user_mode) }?);
        uffd.enable(kernel::UFFD_FEATURE_MINOR_SHMEM)?;
        Ok(uffd)
    }

    fn enable(&self, more: u32) -> nix::Result<()> {
        let shared = kernel::UFFD_FEATURE_MISSING_SHMEM | kernel::UFFD_FEATURE_WP_HUGETLBFS_SHMEM;
        let mut request = kernel::uffdio_api {
            api: kernel::UFFD_API.into(),
            features: (shared | more).into(),
            ioctls: 0,
        };
        self.ioctl(API, &mut request)
    }

    pub fn register(&self, range: HostRange) -> nix::Result<()> {
        let mode = kernel::UFFDIO_REGISTER_MODE_MISSING | kernel::UFFDIO_REGISTER_MODE_WP;
        self.register_for(range, mode)
    }

    /// Prepares a range for [`Self::map_existing`].
    pub fn register_minor(&self, range: HostRange) -> nix::Result<()> {
        self.register_for(range, kernel::UFFDIO_REGISTER_MODE_MINOR)
    }

    /// Wakes the range's waiters, and leaves its faults to the kernel, which fills holes with zeros.
    pub fn unregister(&self, mut range: HostRange) -> nix::Result<()> {
        self.ioctl(UNREGISTER, &mut range)?;
        self.ioctl(WAKE, &mut range)
    }

    fn register_for(&self, range: HostRange, mode: u32) -> nix::Result<()> {
        let mut request = kernel::uffdio_register {
            range,
            mode: mode.into(),
            ioctls: 0,
        };
        self.ioctl(REGISTER, &mut request)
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
        let mut request = kernel::uffdio_copy {
            dst: address,
            src: pages.as_ptr() as u64,
            len: size_of_val(pages) as u64,
            mode: match access {
                Access::ReadOnly => kernel::UFFDIO_COPY_MODE_WP.into(),
                Access::ReadWrite => 0,
            },
            copy: 0,
        };
        pages_done(self.ioctl(COPY, &mut request), request.copy)
    }

    /// Like [`Self::copy`], with zeros.
    pub fn zero(&self, range: HostRange) -> Result<u32, Refusal> {
        self.zero_in_mode(range, 0)
    }

    /// The same, but the range's waiters sleep on.
    pub fn zero_quietly(&self, range: HostRange) -> Result<u32, Refusal> {
        self.zero_in_mode(range, kernel::UFFDIO_ZEROPAGE_MODE_DONTWAKE.into())
    }

    fn zero_in_mode(&self, range: HostRange, mode: u64) -> Result<u32, Refusal> {
        let mut request = kernel::uffdio_zeropage {
            range,
            mode,
            zeropage: 0,
        };
        pages_done(self.ioctl(ZEROPAGE, &mut request), request.zeropage)
    }

    /// Like [`Self::copy`], with the pages that the file has. A hole is `EFAULT`.
    pub fn map_existing(&self, range: HostRange) -> Result<u32, Refusal> {
        let mut request = kernel::uffdio_continue {
            range,
            mode: 0,
            mapped: 0,
        };
        pages_done(self.ioctl(CONTINUE, &mut request), request.mapped)
    }

    /// On return no thread can write to the range, whether or not its pages are mapped.
    pub fn protect(&self, range: HostRange) -> Result<(), Refusal> {
        Ok(self.protect_or_errno(range)?)
    }

    pub fn protect_or_errno(&self, range: HostRange) -> nix::Result<()> {
        let mode = UFFDIO_WRITEPROTECT_MODE_WP;
        self.ioctl(PROTECT, &mut kernel::uffdio_writeprotect { range, mode })
    }

    /// Also wakes the range's waiters.
    pub fn unprotect(&self, range: HostRange) -> Result<(), Refusal> {
        Ok(self.ioctl(PROTECT, &mut kernel::uffdio_writeprotect { range, mode: 0 })?)
    }

    /// The same, but they sleep on.
    pub fn unprotect_quietly(&self, range: HostRange) -> Result<(), Refusal> {
        let mode = UFFDIO_WRITEPROTECT_MODE_DONTWAKE;
        Ok(self.ioctl(PROTECT, &mut kernel::uffdio_writeprotect { range, mode })?)
    }

    /// Has the range's waiters try their access again.
    pub fn wake(&self, mut range: HostRange) -> Result<(), Refusal> {
        Ok(self.ioctl(WAKE, &mut range)?)
    }
}

/// A partial install fails with `EAGAIN` and a positive count; one that did nothing has an errno,
/// or nothing at all, in the count.
fn pages_done(outcome: nix::Result<()>, count: i64) -> Result<u32, Refusal> {
    match (outcome, u64::try_from(count)) {
        (_, Ok(bytes @ 1..)) => Ok(narrow(bytes / PAGE_BYTES)),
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
