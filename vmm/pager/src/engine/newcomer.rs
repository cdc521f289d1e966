//! Takes a VM's memory onto a block's books, in whatever state its files are.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bellows_compressor::Reader;
use bellows_policy::{Place, Rung};
use bellows_process::lock;

use super::block::Block;
use super::couriers::Couriers;
use super::errand::Errand;
use super::first_aid::FirstAid;
use super::guest::Guest;
use super::kits::Kit;
use super::{faults, returns};
use crate::discard_gate::DiscardGate;
use crate::error::{During, Error, Result};
use crate::guest_memory::GuestMemory;
use crate::mapping::Mapping;
use crate::pages::table::PageTable;
use crate::protocol::VmOptions;
use crate::region::Region;
use crate::sys::journal::EventLog;
use crate::sys::uffd::Message;

const LOCKING: &str = "lock the VM's store, which one pager may use";

/// A VM that is yet to be attached.
pub(crate) struct Newcomer {
    name: String,
    pub memory: GuestMemory,
    pub mapping: Mapping,
    pub options: VmOptions,
    /// Its host and its VMM allow them.
    pub wants_huge_pages: bool,
}

impl Newcomer {
    /// `fds` are those that come with a request to attach.
    pub fn open(
        name: String,
        regions: Vec<Region>,
        options: VmOptions,
        mut fds: Vec<OwnedFd>,
    ) -> Result<Self> {
        let mut space = fds.split_off(GuestMemory::DESCRIPTORS.min(fds.len()));
        let gate = space.split_off(space.len().min(3)).pop();
        let (Ok(memory), Ok(space)) = (fds.try_into(), space.try_into()) else {
            let reason = "the pager did not get the VM's files";
            return Err(Error::Refused(reason.to_owned()));
        };
        let memory = GuestMemory::adopt(memory)?;
        let events = EventLog::open(&memory.journal).during("open the pager's notes")?;
        let mut mapping = Mapping::new(space, regions, events, &options);
        let gate = gate.map(|listener| DiscardGate::open(listener, &memory.journal));
        mapping.discard_gate = gate.transpose().during("open the pager's notes")?;
        Ok(Self {
            name,
            memory,
            mapping,
            options,
            wants_huge_pages: false,
        })
    }

    /// Says where among the guests it went. One that is `running` is served meanwhile.
    pub(super) fn attach(mut self, block: &mut Block, running: bool) -> Result<usize> {
        if block.guests.named(&self.name).is_ok() {
            let reason = format!("a VM named {:?} is already attached", self.name);
            return Err(Error::Refused(reason));
        }
        lock::take(&self.memory.store.table).during(LOCKING)?;
        (self.mapping.register()).during("register guest RAM with userfaultfd")?;
        // What a spilling block kept in RAM did not compress, or was hot and will prove so again.
        // Trying it all once more would hold up the first spill, and every fault behind that.
        let place = match block.states.budget.rung() {
            Rung::Spilling if running => Place::Incompressible,
            _ => Place::Fresh,
        };
        let has_discard = self.mapping.unapplied().iter().any(Message::is_discard);
        // First aid knows only the store, and would take an inherited page for zeros.
        let can_aid = running && !has_discard && self.memory.heritage.is_none();
        let (mut pages, mapping) = match can_aid {
            true => rebuild_behind(block, self.memory, self.mapping, &self.options, place)?,
            false => (
                rebuild(block, self.memory, &self.options, place)?,
                self.mapping,
            ),
        };
        if let Some(origin) = pages.share_origin(&block.origins) {
            origin.borrow_mut().settle(&mut block.states.budget);
            block.origins.push(origin);
        }
        let mut guest = Guest::new(self.name, pages, mapping, self.options.format);
        guest.warmed_to = (self.options.installs_working_set && !running).then_some(0);
        if self.wants_huge_pages && block.worker.sees_huge_pages() {
            guest.pages.spill.journal.tell_of_huge_pages();
            guest.framing.is_on = true;
        }
        let index = block.guests.insert(guest);
        faults::finish_discards(&mut block.guests[index], &mut block.states)?;
        // Faults may have been read and never answered.
        block.guests[index].mapping.wake_all();
        Ok(index)
    }
}

/// Opens the store, and puts the pages that are in RAM in `place`.
fn rebuild(
    block: &mut Block,
    memory: GuestMemory,
    options: &VmOptions,
    place: Place,
) -> Result<PageTable> {
    let mut table = PageTable::open(memory, options)?;
    if table.spill.journal.tells_of_huge_pages() && !block.worker.sees_huge_pages() {
        let reason = "its RAM may be on huge pages, and a pager needs the pin test and \
                      /proc/kpageflags to evict from those";
        return Err(Error::Refused(reason.to_owned()));
    }
    let (base, all) = (block.guests.free_ids(table.len())?, 0..table.len());
    block.states.attach(&mut table, base)?;
    if let Err(error) = block.states.adopt(&mut table, all, place) {
        return block.states.detach(&table).and(Err(error));
    }
    Ok(table)
}

/// The same, while a courier gives first aid.
fn rebuild_behind(
    block: &mut Block,
    memory: GuestMemory,
    mapping: Mapping,
    options: &VmOptions,
    place: Place,
) -> Result<(PageTable, Mapping)> {
    returns::collect(block, Couriers::wait)?;
    let (reader, stop) = (Reader::open(&memory.store)?, Arc::<AtomicBool>::default());
    let taken = memory.attached_bytes()? + options.unattached_bytes;
    // Of this it touches one page and one cluster.
    let kit = Kit::new()?;
    block.couriers.send(Errand::FirstAid(FirstAid {
        mapping,
        reader,
        kit,
        room: block.states.budget.room().saturating_sub(taken),
        stop: Arc::clone(&stop),
        installed: Vec::new(),
    }));
    fail::fail_point!("aid.started");
    let table = rebuild(block, memory, options, place);
    stop.store(true, Ordering::Relaxed);
    let Some(Errand::FirstAid(aid)) = block.couriers.wait() else {
        unreachable!("no other errand is under way");
    };
    let mut table = table?;
    // Closing the reader's copy of the table ends the lock.
    drop(aid.reader);
    lock::take(&table.store().files().table).during(LOCKING)?;
    for page in aid.installed {
        (block.states).adopt(&mut table, page..page + 1, Place::Fresh)?;
    }
    Ok((table, aid.mapping))
}
