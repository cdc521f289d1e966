//! The way in: look up, decode, install.

use std::ops::Range;

use bellows_policy::tuning::LEND_RECENT_PAGES;
use bellows_policy::{BATCH_PAGES, Window};
use fail::fail_point;

use super::block::Block;
use super::guest::Guest;
use super::progress::{Progress, Served};
use crate::pages::states::OldCopy;
use crate::pages::table::Location;
use crate::sys::uffd::{Access, Refusal};

/// Which away pages of a window to install.
#[derive(Clone, Copy)]
pub(super) enum Wanted {
    All,
    /// This one, and those that have no contents.
    EmptyAnd(u32),
    /// Those that were evicted at about this count.
    EvictedAround(u32),
    /// Those that were in RAM when the guest's snapshot was taken.
    WorkingSet,
}

impl Wanted {
    /// Whether a page is one of them, and no courier has it.
    pub fn matches(self, block: &Block, index: usize, page: u32) -> bool {
        let (states, guest) = (&block.states, &block.guests[index]);
        let (table, id) = (&guest.pages, guest.pages.id(page));
        let matches = match self {
            Self::All => states.is_away(id),
            Self::EmptyAnd(fault) => {
                states.is_away(id) && (page == fault || table.location(page) == Location::Absent)
            }
            Self::EvictedAround(eviction) => states.recency().left_around(id, eviction),
            Self::WorkingSet => states.is_away(id) && table.is_of_working_set(page),
        };
        matches && table.has_stretch(page) && !guest.is_with_courier(page)
    }

    /// The same, for a page that needs no disk.
    pub fn has(self, block: &Block, index: usize, page: u32) -> bool {
        let table = &block.guests[index].pages;
        self.matches(block, index, page)
            && table.location(page).slot().is_none()
            && !table.is_on_disk(page)
    }
}

/// Read-only if a window is part of a long run over pages that would not stay in RAM anyway. Lent to a
/// scan that only reads them, they cost no encoding and displace nothing.
pub(super) fn access_to(block: &mut Block, index: usize, window: &Window) -> Access {
    let (states, guest) = (&block.states, &mut block.guests[index]);
    let is_recent = |&page: &u32| states.recency().would_have_stayed(guest.pages.id(page));
    let lends = (window.step == 1 && window.span.len() >= BATCH_PAGES)
        && guest.prefetcher.may_lend()
        && window.pages().filter(is_recent).count() < LEND_RECENT_PAGES
        && states.budget.can_lend(&block.sizes());
    match lends {
        true => Access::ReadOnly,
        false => Access::ReadWrite,
    }
}

/// Only pages that are all in the store can be lent.
pub(super) fn access_for(
    guest: &Guest,
    mut pages: impl Iterator<Item = u32>,
    wanted: Access,
) -> Access {
    let is_stored = |page| {
        matches!(
            guest.pages.location(page),
            Location::Filled | Location::Compressed
        )
    };
    match wanted == Access::ReadOnly && pages.all(is_stored) {
        true => Access::ReadOnly,
        false => Access::ReadWrite,
    }
}

/// Installs windows of one guest on this thread, but for their spilled pages. Each lies in one region.
pub(super) struct Installer<'a> {
    block: &'a mut Block,
    guest: usize,
    wanted: Wanted,
}

impl<'a> Installer<'a> {
    pub fn new(block: &'a mut Block, guest: usize, wanted: Wanted) -> Self {
        Self {
            block,
            guest,
            wanted,
        }
    }

    fn wants(&self, page: u32) -> bool {
        self.wanted.has(self.block, self.guest, page)
    }

    /// Installs the window of a fault on `page`.
    pub fn install_around(&mut self, window: &Window, page: u32, access: Access) -> Served {
        if access == Access::ReadWrite {
            return self.install(window, access);
        }
        // KVM's asynchronous faults ask for write access, so the faulting page is not lent. It comes
        // last, or the guest would fault again at once.
        for span in [window.span.start..page, page + 1..window.span.end] {
            self.install(&window.clone().within(&span), Access::ReadOnly)?;
        }
        self.install(&Window::single(page), Access::ReadWrite)
    }

    /// Installs the wanted pages of a window. Read-only pages are lent.
    pub fn install(&mut self, window: &Window, access: Access) -> Served {
        let (mut next, end, step) = (window.span.start, window.span.end, window.step);
        while let Some(start) = (next..end)
            .step_by(step as usize)
            .find(|&page| self.wants(page))
        {
            let limit = if step == 1 { end } else { start + 1 };
            let stop = (start + 1..limit).find(|&page| !self.wants(page));
            next = start + self.install_run(start..stop.unwrap_or(limit), access)? * step;
        }
        Ok(())
    }

    /// Installs the first page of a run or more, and says how many.
    fn install_run(&mut self, run: Range<u32>, access: Access) -> Served<u32> {
        let guest = &mut self.block.guests[self.guest];
        let access = access_for(guest, run.clone(), access);
        if (run.clone()).all(|page| guest.pages.location(page) == Location::Absent) {
            let zeroed = guest.mapping.zero(run.clone());
            return settle(self.block, self.guest, run, zeroed, access);
        }
        for (page, out) in run.clone().zip(self.block.buffer.iter_mut()) {
            if guest.pages.location(page) == Location::Absent {
                out.fill(0);
            } else if let Err(error) = guest.pages.read_stored(page, out) {
                guest.fail(error);
                return Err(Progress::Idle);
            }
        }
        fail_point!("fault.decoded");
        let copied = guest.mapping.copy(run.clone(), &self.block.buffer, access);
        settle(self.block, self.guest, run, copied, access)
    }
}

/// Deals with the kernel's answer to an install of `run`, and says how many of its pages are now in RAM.
pub(super) fn settle(
    block: &mut Block,
    index: usize,
    run: Range<u32>,
    answer: Result<u32, Refusal>,
    mut access: Access,
) -> Served<u32> {
    let guest = &mut block.guests[index];
    let count = match answer {
        Err(Refusal::Present) => {
            if guest.pages.location(run.start) != Location::Absent {
                guest.fail_for_replaced(run.start);
            }
            if !guest.is_live() {
                return Err(Progress::Idle);
            }
            access = Access::ReadWrite;
            guest.mapping.wake(run.clone()).map(|()| 1)
        }
        other => other,
    };
    let count = count.map_err(|refusal| guest.refused(refusal))?;
    fail_point!("fault.installed");
    book(block, index, run.start..run.start + count, access);
    Ok(count)
}

/// Counts pages that have been installed.
pub(super) fn book(block: &mut Block, index: usize, pages: Range<u32>, access: Access) {
    let keeps = block.states.budget.keeps_copies(&block.sizes());
    let guest = &mut block.guests[index];
    let table = &mut guest.pages;
    let cold = table.store().usage().cold_pages;
    let promoted = table.counts().promoted_pages;
    if let Some(sample) = &mut guest.sample {
        pages.clone().for_each(|page| sample.installed(page));
    }
    let old_copy = match access {
        Access::ReadOnly => OldCopy::Lent,
        Access::ReadWrite if keeps => OldCopy::Kept,
        Access::ReadWrite => OldCopy::Dropped,
    };
    block.states.install(table, pages, old_copy);
    block.work.promoted_pages += table.counts().promoted_pages - promoted;
    (guest.cooling.age).returned(cold - table.store().usage().cold_pages);
}
