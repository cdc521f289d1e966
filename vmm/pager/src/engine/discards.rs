//! Keeps our picture of RAM true when the VMM changes the file: the balloon, free page reporting.

use std::ops::Range;
use std::time::Duration;

use bellows_compressor::Location;
use bellows_policy::Place;
use bytemuck::Zeroable;

use super::{Engine, Guest};
use crate::Result;
use crate::error::During;
use crate::sys::uffd::{Event, Message};

const AUDIT_EVERY: Duration = Duration::from_secs(1);
/// A file may be this many pages smaller than we think while a remove event is on its way.
const TOLERATED_SHORTFALL: u32 = 2048;

/// Remove events that are closer together than this are one stream.
const STREAM_GAP: Duration = Duration::from_millis(1);

impl Guest {
    /// Whether its VMM is likely to be between a punch and the event for it. A stored page that is
    /// installed then would outlive its discard, so none is installed on a guess.
    pub(super) fn is_discarding(&mut self) -> bool {
        self.discarded_at.take_if(|at| at.elapsed() > STREAM_GAP);
        self.discarded_at.is_some()
    }

    /// For a guest that is being attached: a page that the last pager left in both places is
    /// current in RAM.
    pub(super) fn left_in_ram(&mut self, page: u32) {
        if self.location(page) != Location::Absent {
            self.drop_stored(page);
        }
    }

    /// Takes note of a page that is in RAM although we never put it there. If we have a copy, that
    /// is the only good one, and the guest may have read the other already.
    pub(super) fn found_in_ram(&mut self, page: u32) {
        if self.location(page) != Location::Absent {
            self.fail(format_args!(
                "something other than its VMM has reached into its RAM, and put a new page in the \
                 place of evicted page {page}"
            ));
        }
    }
}

impl Engine {
    /// Applies a remove event.
    ///
    /// Stored copies go. A resident page is written off only if it really is a hole, and is not
    /// punched here: the VMM went on when the event was read, so the guest may be using it again.
    /// A lent page is the exception, since the guest cannot have written to it.
    pub(super) fn discard(&mut self, index: usize, addresses: Range<u64>) -> Result<()> {
        for region in 0..self.guests[index].regions.len() {
            let pages = self.guests[index].regions[region].pages_at(addresses.clone());
            // The first page that may be in the file. Looked up when it is needed.
            let mut present = None;
            for page in pages {
                let guest = &mut self.guests[index];
                if self.recency.place(guest.id(page)) == Place::Away {
                    guest.drop_stored(page);
                    self.recency.forget(guest.id(page));
                    continue;
                }
                if present.is_none_or(|present| present < page) {
                    present = Some(
                        guest
                            .ram
                            .next_resident(page)
                            .during("inspect guest RAM")?
                            .unwrap_or(u32::MAX),
                    );
                }
                let id = guest.id(page);
                if present == Some(page) && self.recency.place(id) == Place::Lent {
                    (guest.ram.punch(page..page + 1)).during("free guest pages")?;
                } else if present == Some(page) {
                    // The VMM may be about to punch it again, so it must not reach the store first.
                    self.pipeline.cancel(id);
                    self.recency.put(id, Place::Fresh);
                    continue;
                }
                self.write_off(index, page);
            }
        }
        self.settle(index);
        Ok(())
    }

    /// Applies the remove events that a pager was killed over, to a guest that is being attached.
    pub(super) fn finish_discards(&mut self, index: usize) {
        let guest = &mut self.guests[index];
        for message in guest.notes.events().to_vec() {
            let Some(Event::Removed(addresses)) = message.event() else {
                continue;
            };
            for region in guest.regions.clone() {
                for page in region.pages_at(addresses.clone()) {
                    guest.drop_stored(page);
                }
            }
        }
        guest.notes.events().fill(Message::zeroed());
    }

    /// Forgets a page that we took to be resident.
    fn write_off(&mut self, index: usize, page: u32) {
        self.end_loans(index, page..page + 1);
        let guest = &mut self.guests[index];
        let id = guest.id(page);
        if self.recency.place(id) == Place::Leaving {
            self.pipeline.cancel(id);
        }
        self.recency.forget(id);
        guest.resident -= 1;
    }

    /// Compares our count with the kernel's now and then, and believes the kernel.
    pub(super) fn audit(&mut self) -> Result<()> {
        let now = self.worked_at;
        if now < self.audit_at {
            return Ok(());
        }
        self.audit_at = now + AUDIT_EVERY;
        for index in 0..self.guests.len() {
            let guest = &mut self.guests[index];
            // A file that cannot shrink wastes disk and nothing else.
            let _ = guest.spill.trim();
            (guest.notes.shrink_to(guest.spill.end())).during("free the spill file's seals")?;
            let held = guest.ram.resident_pages().during("measure guest RAM")?;
            if held > guest.resident || held + TOLERATED_SHORTFALL < guest.resident {
                self.resync(index, Place::Fresh, Guest::found_in_ram)?;
            }
            self.settle(index);
        }
        Ok(())
    }

    /// Makes a guest's recency nodes match its RAM file, page for page. A page that is new to them
    /// is shown to `found`, and goes to `place`.
    pub(super) fn resync(
        &mut self,
        index: usize,
        place: Place,
        found: fn(&mut Guest, u32),
    ) -> Result<()> {
        let end = self.guests[index].pages();
        let mut next = 0;
        while next < end {
            let run = self.guests[index]
                .ram
                .next_resident_run(next)
                .during("inspect guest RAM")?
                .unwrap_or(end..end);
            for page in next..run.start {
                if self.recency.place(self.guests[index].id(page)) != Place::Away {
                    self.write_off(index, page);
                }
            }
            next = run.end;
            let guest = &mut self.guests[index];
            for page in run {
                if self.recency.place(guest.id(page)) == Place::Away {
                    found(guest, page);
                    self.recency.forget(guest.id(page));
                    self.recency.put(guest.id(page), place);
                    guest.resident += 1;
                }
            }
        }
        self.settle(index);
        Ok(())
    }
}
