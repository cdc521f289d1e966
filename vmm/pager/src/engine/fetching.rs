//! Has a courier decode and install a window, so that this thread can go on to the next fault.

use std::sync::Arc;

use bellows_compressor::PageIndex;
use bellows_policy::{PAGE_BYTES, Window};

use super::block::Block;
use super::errand::{Errand, Fetch, Pages, first_run};
use super::install::{self, Wanted};
use super::ticket::Ticket;
use crate::pages::table::Location;
use crate::sys::uffd::Access;

/// Sends off the wanted pages of a window that there is room for, and says whether it could.
pub(super) fn start(
    block: &mut Block,
    index: usize,
    window: &Window,
    wanted: Wanted,
    access: Access,
) -> bool {
    if !block.couriers.have_cores || !block.guests[index].mapping.views().is_empty() {
        return false;
    }
    let pages: Pages = (window
        .pages()
        .filter(|&page| wanted.has(block, index, page)))
    .collect();
    let bytes = pages.len() as u64 * PAGE_BYTES;
    if pages.is_empty() || block.is_audit_due {
        return false;
    }
    block.states.budget.reserve_for(bytes);
    let kit = (block.couriers.has_idle()).then(|| block.kits.take(&mut block.states.budget));
    let guest = &mut block.guests[index];
    if let Some(mut kit) = kit.flatten() {
        let store = guest.pages.store();
        let mut pack = |page| {
            guest.pages.location(page) != Location::Inherited
                && store.pack(PageIndex(page), &mut kit.parcel)
        };
        if pages.iter().all(|&page| pack(page)) {
            let ticket = Arc::new(Ticket::new());
            (guest.arrivals).begin(pages.clone(), Some(Arc::clone(&ticket)));
            let fetch = Fetch {
                access: install::access_for(guest, pages.iter().copied(), access),
                pages,
                kit,
                reach: Arc::clone(guest.mapping.reach()),
                ticket,
                installed: 0,
            };
            block.couriers.send(Errand::Fetch(guest.pages.id(0), fetch));
            block.work.offloaded_batches += 1;
            return true;
        }
        block.kits.put_back(kit);
    }
    block.states.budget.release(bytes);
    block.work.offload_fallbacks += 1;
    false
}

/// Books what a courier has installed. No event of its guest has been read since it began to.
pub(super) fn finish(block: &mut Block, index: usize, fetch: Fetch) {
    (block.states.budget).release(fetch.pages.len() as u64 * PAGE_BYTES);
    block.guests[index].arrivals.end(&fetch.pages);
    let mut installed = &fetch.pages[..fetch.installed];
    while let Some(run) = first_run(installed) {
        installed = &installed[run.len()..];
        // A page that was to be lent may have been spilled meanwhile.
        let access = install::access_for(&block.guests[index], run.clone(), fetch.access);
        install::book(block, index, run, access);
    }
    if fetch.installed < fetch.pages.len() {
        block.guests[index].prefetcher.read_ahead.stop_leading();
    }
    block.kits.put_back(fetch.kit);
}
