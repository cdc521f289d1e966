//! The way in: look up, decode, install.

use std::ops::Range;

use bellows_compressor::Location;
use bellows_policy::tuning::LEND_RECENT_PAGES;
use bellows_policy::{BATCH_PAGES, Window};
use fail::fail_point;

use super::block::Block;
use super::progress::{Progress, Served};
use super::worker::Batch;
use crate::pages::spill::Unreadable;
use crate::pages::states::OldCopy;
use crate::sys::uffd::{Access, Refusal};
use crate::units::narrow;

/// Which away pages of a window to install.
#[derive(Clone, Copy)]
pub(super) enum Wanted {
    All,
    Spilled,
    /// This one, and those that have no contents.
    EmptyAnd(u32),
    /// Those that were evicted at about this count.
    EvictedAround(u32),
}

/// Installs windows of one guest. Each lies in one region.
pub(super) struct Installer<'a> {
    block: &'a mut Block,
    guest: usize,
    wanted: Wanted,
    /// Pages that the worker has decoded already.
    pub decoded: Option<&'a Batch>,
}

impl<'a> Installer<'a> {
    pub fn new(block: &'a mut Block, guest: usize, wanted: Wanted) -> Self {
        Self {
            block,
            guest,
            wanted,
            decoded: None,
        }
    }

    pub fn wants(&self, page: u32) -> bool {
        let (states, table) = (&self.block.states, &self.block.guests[self.guest].pages);
        let id = table.id(page);
        match self.wanted {
            Wanted::All => states.is_away(id),
            Wanted::EmptyAnd(fault) => {
                states.is_away(id) && (page == fault || table.location(page) == Location::Absent)
            }
            Wanted::Spilled => matches!(table.location(page), Location::Spilled(_)),
            Wanted::EvictedAround(eviction) => states.recency().left_around(id, eviction),
        }
    }

    /// Installs a window that read-ahead has chosen, for `fault` or ahead of any.
    pub fn install_guess(&mut self, window: &Window, fault: Option<u32>) -> Served {
        if !self.should_lend(window) {
            return self.install(window, Access::ReadWrite);
        }
        let Some(page) = fault else {
            return self.install(window, Access::ReadOnly);
        };
        // KVM's asynchronous faults ask for write access, so the faulting page is not lent. It comes
        // last, or the guest would fault again at once.
        for span in [window.span.start..page, page + 1..window.span.end] {
            self.install(&window.clone().within(&span), Access::ReadOnly)?;
        }
        self.install(&Window::single(page), Access::ReadWrite)
    }

    /// Whether a window is part of a long run over pages that would not stay in RAM anyway. Lent to
    /// a scan that only reads them, they cost no encoding and displace nothing.
    fn should_lend(&mut self, window: &Window) -> bool {
        let (states, guest) = (&self.block.states, &mut self.block.guests[self.guest]);
        let is_recent = |&page: &u32| states.recency().would_have_stayed(guest.pages.id(page));
        (window.step == 1 && window.span.len() >= BATCH_PAGES)
            && guest.prefetcher.may_lend()
            && window.pages().filter(is_recent).count() < LEND_RECENT_PAGES
            && states.budget.can_lend(&self.block.sizes())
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
    fn install_run(&mut self, run: Range<u32>, mut access: Access) -> Served<u32> {
        let guest = &self.block.guests[self.guest];
        let locations = || run.clone().map(|page| guest.pages.location(page));
        if !locations().all(|at| matches!(at, Location::Filled | Location::Compressed)) {
            access = Access::ReadWrite;
        }
        let installed = if locations().all(|at| at == Location::Absent) {
            guest.mapping.zero(run.clone())
        } else {
            self.decode(run.clone())?;
            fail_point!("fault.decoded");
            (self.block.guests[self.guest].mapping).copy(run.clone(), &self.block.buffer, access)
        };
        let keeps = self.block.states.budget.keeps_copies(&self.block.sizes());
        let guest = &mut self.block.guests[self.guest];
        let count = match installed {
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
        let (pages, table) = (run.start..run.start + count, &mut guest.pages);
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
        self.block.states.install(table, pages, old_copy);
        self.block.work.promoted_pages += table.counts().promoted_pages - promoted;
        (guest.sweep.age).returned(cold - table.store().usage().cold_pages);
        Ok(count)
    }

    /// Fills the staging buffer with a run's contents, each page checked.
    fn decode(&mut self, run: Range<u32>) -> Served {
        let guest = &mut self.block.guests[self.guest];
        let mut page = run.start;
        while page < run.end {
            let out = &mut self.block.buffer[(page - run.start) as usize..run.len()];
            let id = guest.pages.id(page);
            if let Some(batch) = self.decoded
                && let Location::Filled | Location::Compressed = guest.pages.location(page)
                && let Some(contents) = batch.decoded(id, self.block.states.recency().eviction(id))
            {
                out[0] = *contents;
                page += 1;
                continue;
            }
            match guest.pages.read(page, out) {
                Ok(count) => page += narrow::<u32>(count),
                Err(Unreadable::ForNow) => return Err(Progress::Idle),
                Err(Unreadable::Damaged(error)) => {
                    guest.fail(error);
                    return Err(Progress::Idle);
                }
            }
        }
        Ok(())
    }
}
