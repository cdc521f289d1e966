//! One attached VM: its parts, and whether it can go on.

use std::collections::VecDeque;
use std::fmt::Display;
use std::os::fd::OwnedFd;
use std::time::Instant;

use bellows_policy::Window;

use super::prefetcher::Prefetcher;
use super::progress::Progress;
use super::sample::Sample;
use super::sweep::Sweep;
use super::waits::{Cause, Waits};
use crate::error::{During, Error, Result};
use crate::guest_memory::GuestMemory;
use crate::mapping::Mapping;
use crate::pages::table::PageTable;
use crate::protocol::{FaultLatency, Format, VmOptions};
use crate::region::Region;
use crate::sys::journal::EventLog;
use crate::sys::uffd::Refusal;

pub(crate) struct Guest {
    pub name: String,
    pub pages: PageTable,
    pub mapping: Mapping,
    pub(super) format: Format,
    pub(super) faults: Faults,
    pub(super) prefetcher: Prefetcher,
    pub(super) sweep: Sweep,
    /// How far its table has been searched for lz4 pages.
    pub(super) recoded_to: u32,
    pub(super) sample: Option<Sample>,
    /// The VMM has exited or dropped its mapping.
    gone: bool,
    failure: Option<String>,
}

#[derive(Default)]
pub(super) struct Faults {
    /// Those that have been read and not answered, oldest first. A thread has one at most.
    pub waiting: VecDeque<Fault>,
    pub latency: FaultLatency,
    pub waits: Waits,
    pub on_compressed_pages: u64,
}

/// A thread of the VMM or of a back end that waits for a page.
pub(super) struct Fault {
    pub page: u32,
    /// It ran into write protection, not a hole.
    pub protected: bool,
    /// The pages to install with it, once they have been chosen.
    pub window: Option<Window>,
    pub since: Instant,
    /// What it waited for when it was last tried.
    pub cause: Cause,
}

impl Fault {
    pub fn new(page: u32, protected: bool, since: Instant) -> Self {
        Self {
            page,
            protected,
            window: None,
            since,
            cause: Cause::Other,
        }
    }
}

impl Guest {
    /// `fds` are those that come with a request to attach.
    pub fn open(
        name: String,
        regions: Vec<Region>,
        options: &VmOptions,
        mut fds: Vec<OwnedFd>,
    ) -> Result<Self> {
        let space = fds.split_off(GuestMemory::DESCRIPTORS.min(fds.len()));
        let (Ok(memory), Ok(space)) = (fds.try_into(), space.try_into()) else {
            let reason = "the pager did not get the VM's files";
            return Err(Error::Refused(reason.to_owned()));
        };
        let memory = GuestMemory::adopt(memory)?;
        let events = EventLog::open(&memory.journal).during("open the pager's notes")?;
        let mut faults = Faults::default();
        faults.waiting.reserve(256);
        Ok(Self {
            name,
            pages: PageTable::open(memory, options)?,
            mapping: Mapping::new(space, regions, events, options),
            format: options.format,
            faults,
            prefetcher: Prefetcher::default(),
            sweep: Sweep::default(),
            recoded_to: 0,
            sample: None,
            gone: false,
            failure: None,
        })
    }

    /// Whether there is a point in moving its pages.
    pub(super) fn is_live(&self) -> bool {
        !self.gone && self.failure.is_none()
    }

    pub(super) fn failure(&self) -> Option<String> {
        self.failure.clone()
    }

    /// Stops serving the guest for good. Its faults wait until the supervisor stops it.
    pub(super) fn fail(&mut self, reason: impl Display) {
        self.failure.get_or_insert_with(|| reason.to_string());
    }

    /// An evicted page is in RAM although we never put it there, and the guest may have read it.
    pub(super) fn fail_for_replaced(&mut self, page: u32) {
        self.fail(format_args!(
            "something other than its VMM has reached into its RAM, and put a new page in the \
             place of evicted page {page}"
        ));
    }

    /// Takes note of a refusal that the caller has no answer to.
    pub(super) fn refused(&mut self, refusal: Refusal) -> Progress {
        match refusal {
            Refusal::Busy | Refusal::Present => return Progress::Busy,
            Refusal::Gone => self.gone = true,
            Refusal::Failed(errno) => self.fail(format!("userfaultfd failed: {}", errno.desc())),
        }
        Progress::Made
    }
}
