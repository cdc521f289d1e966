//! One attached VM.

use std::collections::VecDeque;
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use bellows_compressor::{Location, PageIndex, Store};
use bellows_policy::{PAGE_BYTES, PageId, ReadAhead};
use bellows_process::lock;

use super::Progress;
use super::cooling::Sweep;
use super::faults::Fault;
use super::prefetch::Probe;
use super::surveying::Watch;
use crate::address_space::Region;
use crate::error::During;
use crate::guest_memory::metadata_bytes;
use crate::sys::cipher::Cipher;
use crate::sys::notes::Notes;
use crate::sys::ram::Ram;
use crate::sys::spill::SpillFile;
use crate::sys::tracker::{Tracker, host_has_swap};
use crate::sys::uffd::{HostRange, Refusal, Uffd};
use crate::{Error, FaultLatency, GuestMemory, Result, Tracking, VmOptions};

pub(crate) struct Guest {
    pub name: String,
    /// The page id of its first page.
    pub base: u32,
    pub uffd: Uffd,
    pub(super) options: VmOptions,
    pub(super) regions: Vec<Region>,
    pub(super) ram: Arc<Ram>,
    pub(super) store: Store,
    pub(super) notes: Notes,
    pub(super) spill: SpillFile,
    pub(super) cipher: Cipher,
    pub(super) tracker: Tracker,
    pub(super) tracking: Tracking,
    /// The kernel refuses to unmap the VMM's pages for us.
    pub(super) unmap_denied: bool,
    pub(super) read_ahead: ReadAhead,
    pub(super) probe: Option<Probe>,
    /// What `promoted_pages` must reach before the next probe.
    pub(super) next_probe: u64,
    /// How many more windows of its scans are not to be lent.
    pub(super) lending_ban: u32,
    pub(super) sweep: Sweep,
    pub(super) watch: Option<Watch>,
    /// Faults that have been read and not answered, oldest first. A thread has one at most.
    pub(super) faults: VecDeque<Fault>,
    /// Pages that we take to be in RAM. The file may hold fewer, until a remove event is read.
    pub(super) resident: u32,
    /// When its VMM last discarded pages, if that may have been just now.
    pub(super) discarded_at: Option<Instant>,
    /// What the block has been charged for this guest.
    pub(super) charged: u64,
    /// What `resident` was then.
    pub(super) charged_resident: u32,
    pub(super) peak_used: u64,
    pub(super) peak_spilled_pages: u64,
    pub(super) compressed_page_accesses: u64,
    pub(super) promoted_pages: u64,
    pub(super) fault_latency: FaultLatency,
    /// Where the search of the table for pages to spill or bring back goes on.
    pub(super) cursor: u32,
    /// The latest spill error, until the file works again or nothing waits for it.
    pub(super) spill_trouble: Option<SpillTrouble>,
    /// The VMM has exited or dropped its mapping.
    gone: bool,
    pub(super) failure: Option<String>,
}

pub(super) struct SpillTrouble {
    pub reason: String,
    pub retry_at: Instant,
}

impl Guest {
    /// `fds` are those that come with a request to attach.
    pub fn open(
        name: String,
        regions: Vec<Region>,
        options: VmOptions,
        mut fds: Vec<OwnedFd>,
    ) -> Result<Self> {
        let space = fds.split_off(GuestMemory::DESCRIPTORS.min(fds.len()));
        let (Ok(memory), Ok([uffd, pidfd, pagemap])) = (fds.try_into(), <[_; 3]>::try_from(space))
        else {
            let reason = "the pager did not get the VM's files";
            return Err(Error::Refused(reason.to_owned()));
        };
        let memory = GuestMemory::adopt(memory)?;
        lock::take(&memory.store.table).during("lock the VM's store, which one pager may use")?;
        let store = Store::open(memory.store)?;
        let quota = options.spill_quota_bytes.unwrap_or(u64::MAX) / PAGE_BYTES;
        let mut spill = SpillFile::new(memory.spill, quota.min(store.pages().into()) as u32);
        for page in (0..store.pages()).map(PageIndex) {
            match store.location(page) {
                Location::Spilled(slot) if slot.0 >= store.pages() => {
                    let reason = "its entry names a slot that the spill file cannot have";
                    return Err(bellows_compressor::Error::Damaged { page, reason }.into());
                }
                Location::Spilled(slot) => spill.take(slot),
                _ => {}
            }
        }
        let cipher = Cipher::open(&memory.key).during("read the spill file's key")?;
        if let Err(cause) = cipher.lock_in_memory()
            && host_has_swap()
            && !options.swap_shielded
        {
            return Err(cause).during("keep the spill file's key out of swap (raise `ulimit -l`)");
        }
        Ok(Self {
            name,
            base: 0,
            uffd: uffd.into(),
            options,
            regions,
            notes: Notes::open(memory.notes, spill.end()).during("open the pager's notes")?,
            cipher,
            ram: Arc::new(Ram(memory.ram)),
            spill,
            tracker: Tracker {
                pidfd: pidfd.into(),
                pagemap: File::from(pagemap),
            },
            tracking: Tracking::ReadsAndWrites,
            unmap_denied: false,
            read_ahead: ReadAhead::default(),
            probe: None,
            next_probe: 0,
            lending_ban: 0,
            sweep: Sweep::default(),
            watch: None,
            faults: VecDeque::with_capacity(256),
            resident: 0,
            discarded_at: None,
            charged: 0,
            charged_resident: 0,
            peak_used: 0,
            peak_spilled_pages: 0,
            compressed_page_accesses: 0,
            promoted_pages: 0,
            fault_latency: FaultLatency::default(),
            cursor: 0,
            spill_trouble: None,
            gone: false,
            failure: None,
            store,
        })
    }

    /// From here on no page appears in RAM unless we put it there.
    pub(super) fn register(&self) -> Result<()> {
        self.whole_regions()
            .try_for_each(|range| self.uffd.register(range))
            .during("register guest RAM with userfaultfd")
    }

    pub(super) fn wake_all(&self) {
        for range in self.whole_regions() {
            // Waking fails only when there is no process left to wake.
            let _ = self.uffd.wake(range);
        }
    }

    fn whole_regions(&self) -> impl Iterator<Item = HostRange> {
        self.regions
            .iter()
            .map(|region| region.host_range(region.pages.clone()))
    }

    pub(super) fn pages(&self) -> u32 {
        self.store.pages()
    }

    pub(super) fn ids(&self) -> Range<u32> {
        self.base..self.base + self.pages()
    }

    pub(super) fn id(&self, page: u32) -> PageId {
        PageId(self.base + page)
    }

    pub(super) fn region(&self, page: u32) -> &Region {
        &self.regions[self
            .regions
            .partition_point(|region| region.pages.end <= page)]
    }

    /// Where the VMM sees `pages`, which lie in one region.
    pub(super) fn host_range(&self, pages: Range<u32>) -> HostRange {
        self.region(pages.start).host_range(pages)
    }

    pub(super) fn location(&self, page: u32) -> Location {
        self.store.location(PageIndex(page))
    }

    /// Drops the copy of a page that is in the store or the spill file, if there is one.
    pub(super) fn drop_stored(&mut self, page: u32) -> Location {
        let was = self.store.remove(PageIndex(page));
        if let Location::Spilled(slot) = was {
            self.spill.free(slot);
        }
        was
    }

    pub(super) fn metadata_bytes(&self) -> u64 {
        metadata_bytes(self.pages()) + self.notes.bytes()
    }

    pub(super) fn used_bytes(&self) -> u64 {
        u64::from(self.resident) * PAGE_BYTES
            + self.store.usage().arena_bytes
            + self.metadata_bytes()
    }

    /// Whether there is a point in moving its pages.
    pub(super) fn is_live(&self) -> bool {
        !self.gone && self.failure.is_none()
    }

    /// Stops serving the guest for good. Its faults wait until the supervisor stops it.
    pub(super) fn fail(&mut self, reason: impl Display) {
        self.failure.get_or_insert_with(|| reason.to_string());
    }

    /// Takes note of a refusal that the caller has no answer to.
    pub(super) fn refused(&mut self, refusal: Refusal) -> Progress {
        match refusal {
            Refusal::Busy | Refusal::Present => return Progress::Busy,
            Refusal::Gone => self.gone = true,
            Refusal::Failed(errno) => {
                self.fail(format_args!("userfaultfd failed: {}", errno.desc()))
            }
        }
        Progress::Made
    }
}
