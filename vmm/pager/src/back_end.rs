//! A process beside the VMM that maps guest RAM, such as a vhost-user back end.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use bellows_policy::PAGE_BYTES;

use crate::address_space::{AddressSpace, mapped_regions};
use crate::error::{During, Result};
use crate::region::Region;
use crate::sys::uffd::{HostRange, Uffd};

/// What a pager needs to reach into a back end, for one RAM file.
#[derive(Debug)]
pub struct BackEnd(pub(crate) AddressSpace);

impl BackEnd {
    /// Takes a new userfaultfd that was created by process `pid`. Its discards are not the guest's, so
    /// they raise no events.
    pub fn new(pid: u32, uffd: OwnedFd) -> Result<Self> {
        let uffd = Uffd::from(uffd);
        (uffd.handshake_without_events()).during("enable a back end's userfaultfd")?;
        Self::adopt(pid, uffd.0)
    }

    /// Takes a copy of the [`Self::userfaultfd`] that an earlier supervisor had for process `pid`.
    pub fn adopt(pid: u32, uffd: OwnedFd) -> Result<Self> {
        AddressSpace::adopt(pid, uffd).map(Self)
    }

    /// Its process id.
    pub fn pid(&self) -> u32 {
        self.0.pid()
    }

    /// Its userfaultfd.
    pub fn userfaultfd(&self) -> BorrowedFd<'_> {
        self.0.userfaultfd()
    }

    /// Its process.
    pub fn process(&self) -> &bellows_process::PidFd {
        &self.0.pidfd
    }

    /// Makes a new mapping safe before any pager knows of it: a write to it waits, and so does a read
    /// of a page that is not in RAM. The back end must not have been able to touch it yet.
    pub fn hold(&self, address: u64, bytes: u64) -> Result<()> {
        let (start, len) = (address, bytes.next_multiple_of(PAGE_BYTES));
        let (uffd, range) = (&self.0.uffd, HostRange { start, len });
        (uffd.register(range)).during("register a back end's mapping with userfaultfd")?;
        (uffd.protect_or_errno(range)).during("write-protect a back end's mapping")
    }

    /// Where it maps `ram` now.
    pub(crate) fn regions(&self, ram: &File) -> Result<Vec<Region>> {
        let regions = mapped_regions(self.pid(), &ram.metadata().during("identify guest RAM")?);
        // After that, its id may be another's.
        match self.process().has_exited(Duration::ZERO) {
            true => Ok(Vec::new()),
            false => regions,
        }
    }

    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.userfaultfd(), self.0.pagemap.as_fd()]
    }
}
