//! One VM's pages: its RAM file, its store and its spill file, and the counts that go with them.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bellows_compressor::{
    self as store, Baler, Cluster, Codec, Encoded, Page, PageIndex, SpillSlot, Store,
};
use bellows_policy::tuning::SPILL_SEARCH_PAGES;
use bellows_policy::{PageId, STRETCH_PAGES};

use super::budget::Budget;
use super::origin::Origin;
use super::page_set::PageSet;
use super::spill::Spill;
use super::stretches::Stretches;
use crate::error::{Error, Result};
use crate::guest_memory::GuestMemory;
use crate::protocol::VmOptions;
use crate::sys::nodes;
use crate::sys::ram::Ram;
use crate::sys::unclaimed::Unclaimed;
use crate::units::bytes;

/// Where the copy of a page is: as [`store::Location`] says, or in its guest's snapshot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Location {
    Absent,
    Filled,
    Compressed,
    Spilled(SpillSlot),
    Inherited,
}

impl Location {
    pub fn slot(self) -> Option<SpillSlot> {
        match self {
            Self::Spilled(slot) => Some(slot),
            _ => None,
        }
    }
}

/// What a restored guest has of its snapshot.
pub(super) struct Heritage {
    pub origin: Rc<RefCell<Origin>>,
    pub unclaimed: Unclaimed,
}

/// From outside this folder its pages can be read and repacked, but their states not changed.
pub(crate) struct PageTable {
    /// The page id of its first page.
    pub(super) base: u32,
    pub(super) store: Store,
    pub(super) counts: Counts,
    pub spill: Spill,
    pub stretches: Stretches,
    pub(super) heritage: Option<Heritage>,
    /// While its memory is being copied, the pages that the copy lacks as they are now.
    pub(super) owed: Option<PageSet>,
    ram: Arc<Ram>,
    /// Where the search for pages to spill or bring back goes on.
    cursor: u32,
}

#[derive(Default)]
pub(crate) struct Counts {
    /// Pages that we take to be in RAM. The file may hold fewer, until a remove event is read.
    pub resident: u32,
    /// Those of them whose old copies are kept.
    pub kept: u32,
    /// What the budget has been charged for the VM, and what `resident` was then.
    pub charged_bytes: u64,
    charged_resident: u32,
    pub peak_bytes: u64,
    pub peak_spilled_pages: u64,
    pub promoted_pages: u64,
}

impl PageTable {
    /// The caller holds the store's lock.
    pub fn open(memory: GuestMemory, options: &VmOptions) -> Result<Self> {
        let store = Store::open(memory.store)?;
        let inherit = |[snapshot, unclaimed]: [std::fs::File; 2]| {
            Ok::<_, Error>(Heritage {
                origin: Rc::new(Origin::open(snapshot)?.into()),
                unclaimed: Unclaimed::open(unclaimed, store.pages())?,
            })
        };
        Ok(Self {
            heritage: memory.heritage.map(inherit).transpose()?,
            owed: None,
            base: 0,
            spill: Spill::open(memory.spill, &memory.key, memory.journal, &store, options)?,
            stretches: Stretches::new(store.pages()),
            store,
            counts: Counts::default(),
            ram: Arc::new(Ram(memory.ram)),
            cursor: 0,
        })
    }

    pub fn len(&self) -> u32 {
        self.store.pages()
    }

    pub fn ids(&self) -> Range<u32> {
        self.base..self.base + self.len()
    }

    pub fn id(&self, page: u32) -> PageId {
        PageId(self.base + page)
    }

    pub fn ram(&self) -> &Arc<Ram> {
        &self.ram
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn counts(&self) -> &Counts {
        &self.counts
    }

    /// Where the copy of a page is, if it has one.
    pub fn location(&self, page: u32) -> Location {
        match self.store.location(PageIndex(page)) {
            store::Location::Absent if self.is_inherited(page) => Location::Inherited,
            store::Location::Absent => Location::Absent,
            store::Location::Filled => Location::Filled,
            store::Location::Compressed => Location::Compressed,
            store::Location::Spilled(slot) => Location::Spilled(slot),
        }
    }

    pub(super) fn is_inherited(&self, page: u32) -> bool {
        (self.heritage.as_ref()).is_some_and(|it| it.unclaimed.has(page))
    }

    pub fn metadata_bytes(&self) -> u64 {
        let nodes = nodes::bytes_for(self.stretches.count() * STRETCH_PAGES);
        let unclaimed = self.heritage.as_ref().map_or(0, |it| it.unclaimed.bytes());
        self.store.usage().table_bytes + nodes + self.spill.bytes() + unclaimed
    }

    /// Whether a page has its metadata. One that has not is absent, and cannot be installed.
    pub fn has_stretch(&self, page: u32) -> bool {
        self.stretches.has(page)
    }

    /// The pages of the stretch that has `page`.
    pub fn stretch_around(&self, page: u32) -> Range<u32> {
        let start = page - page % STRETCH_PAGES;
        start..self.len().min(start + STRETCH_PAGES)
    }

    /// How many pages have their metadata.
    pub fn described_pages(&self) -> u32 {
        self.len().min(self.stretches.count() * STRETCH_PAGES)
    }

    /// The next page from the cursor on that is `wanted`, if there is one nearby.
    pub fn search(&mut self, wanted: impl Fn(Location) -> bool) -> Option<u32> {
        let start = self.store.skip_to_stretch(self.cursor % self.len());
        let end = self.len().min(start + SPILL_SEARCH_PAGES);
        let found = (start..end).find(|&page| wanted(self.location(page)));
        self.cursor = found.map_or(end, |page| page + 1);
        found
    }

    /// Decodes and checks a page that is in the store, or inherited and ready.
    pub fn read_stored(&mut self, page: u32, out: &mut Page) -> store::Result<()> {
        match self.heritage.as_ref().filter(|it| it.unclaimed.has(page)) {
            Some(heritage) => heritage.origin.borrow_mut().read(page, out),
            None => self.store.read(PageIndex(page), out),
        }
    }

    /// Checks and decrypts what was read from the slot that a spilled page is in.
    pub fn unseal(&self, page: u32, slot: SpillSlot, contents: &mut Page) -> store::Result<()> {
        (self.spill).unseal(&self.store, PageIndex(page), slot, contents)
    }

    /// Closes some of the arena's holes.
    pub fn compact(&mut self, moves: usize, budget: &mut Budget) -> store::Result<()> {
        let compacted = self.store.compact(moves);
        self.settle(budget);
        compacted.map(drop)
    }

    /// Does [`Store::gather`], and books what it cost.
    pub fn gather(
        &mut self,
        cluster: &mut Cluster,
        mut candidates: impl Iterator<Item = PageIndex>,
        repack: bool,
        budget: &mut Budget,
    ) -> store::Result<()> {
        let gathered = self.store.gather(cluster, &mut candidates, repack);
        self.settle(budget);
        gathered
    }

    /// Does [`Store::commit`] within the budget. False if the cold tier refused the cluster.
    pub fn commit(&mut self, cluster: &mut Cluster, budget: &mut Budget) -> bool {
        let committed = self.store.commit(cluster, budget.cold_room());
        self.settle(budget);
        committed
    }

    /// Does [`Store::gather_bale`].
    pub fn gather_bale(&mut self, baler: &mut Baler, candidates: impl Iterator<Item = PageIndex>) {
        self.store.gather_bale(baler, candidates);
    }

    /// Does [`Store::commit_bale`], and books what it cost.
    pub fn commit_bale(&mut self, baler: &Baler, budget: &mut Budget) -> bool {
        let committed = self.store.commit_bale(baler);
        self.settle(budget);
        committed
    }

    /// Keeps the copy of a page that is back in RAM, if making it again would take much longer than
    /// comparing it. Otherwise drops it.
    pub(super) fn keep_copy(&mut self, page: u32) {
        match self.store.codec(PageIndex(page)) {
            None | Some(Codec::Lz4) => self.drop_copy(page),
            Some(_) => self.counts.kept += u32::from(self.stretches.set_kept(page, true)),
        }
    }

    /// Whether a page is writable in RAM, and its old copy still in the store. That copy may be stale.
    pub fn is_kept(&self, page: u32) -> bool {
        self.stretches.is_kept(page)
    }

    /// Moves a page's kept copy to `out`, and says whether there was one.
    pub fn take_kept(&mut self, page: u32, out: &mut Encoded) -> bool {
        let taken = self.is_kept(page) && self.store.export(PageIndex(page), out);
        self.drop_kept(page);
        taken
    }

    /// Drops a page's copy if it is a kept one. Compaction then returns its DRAM.
    pub fn drop_kept(&mut self, page: u32) {
        if self.is_kept(page) {
            self.drop_copy(page);
        }
    }

    /// Drops every kept copy, and says whether there was any.
    pub fn drop_all_kept(&mut self) -> bool {
        let any = self.counts.kept > 0;
        if any {
            let pages: Vec<_> = self.stretches.kept().collect();
            pages.into_iter().for_each(|page| self.drop_copy(page));
        }
        any
    }

    /// Drops the copy of a page that is in the store, the spill file or the snapshot, if there is one.
    pub(super) fn drop_copy(&mut self, page: u32) {
        self.counts.kept -= u32::from(self.stretches.set_kept(page, false));
        (self.heritage.iter_mut()).for_each(|it| it.unclaimed.set(page, false));
        if let store::Location::Spilled(slot) = self.store.remove(PageIndex(page)) {
            self.spill.free(slot);
        }
    }

    /// Counts a page that has come into RAM.
    pub(super) fn entered(&mut self, page: u32) {
        self.counts.resident += 1;
        self.stretches.entered(page);
    }

    /// Counts one that has gone.
    pub(super) fn left(&mut self, page: u32) {
        self.counts.resident -= 1;
        self.stretches.left(page);
    }

    pub(super) fn used_bytes(&self) -> u64 {
        bytes(self.counts.resident) + self.store.usage().arena_bytes + self.metadata_bytes()
    }

    /// Books the change in the VM's use against the budget. Call it at every peak.
    pub(super) fn settle(&mut self, budget: &mut Budget) {
        let (used, counts) = (self.used_bytes(), &mut self.counts);
        budget.book(|block| match used.checked_sub(counts.charged_bytes) {
            Some(more) if counts.resident > counts.charged_resident => block.charge(more),
            Some(more) => block.charge_for_move(more),
            None => block.credit(counts.charged_bytes - used),
        });
        (counts.charged_bytes, counts.charged_resident) = (used, counts.resident);
        counts.peak_bytes = counts.peak_bytes.max(used);
    }
}
