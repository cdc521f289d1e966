//! The VMs of a block, and which of them has a page.

use std::ops::{Deref, DerefMut, Range};

use arrayvec::ArrayVec;
use bellows_policy::{PageId, STRETCH_PAGES};

use super::guest::Guest;
use crate::error::{Error, Result};
use crate::pages::states::PageStates;
use crate::units::narrow;

/// In order of their page ids. No two share an id or a name.
#[derive(Default)]
pub(super) struct Guests {
    list: Vec<Guest>,
    /// Counts passes, so that guests take turns at being served first.
    turn: usize,
}

/// Neighbouring pages in one region of one guest, which one system call can cover.
pub(super) struct Run {
    pub guest: usize,
    pub pages: Range<u32>,
    /// Where they are in the list that it was found in.
    pub slots: Range<usize>,
}

impl Run {
    /// The pages in some of its slots.
    pub fn part(&self, slots: Range<usize>) -> Range<u32> {
        let page = |slot: usize| self.pages.start + narrow::<u32>(slot - self.slots.start);
        page(slots.start)..page(slots.end)
    }
}

impl Deref for Guests {
    type Target = [Guest];

    fn deref(&self) -> &[Guest] {
        &self.list
    }
}

impl DerefMut for Guests {
    fn deref_mut(&mut self) -> &mut [Guest] {
        &mut self.list
    }
}

impl Guests {
    /// The start of the lowest free range of ids for a guest of `pages` pages.
    pub fn free_ids(&self, pages: u32) -> Result<u32> {
        let (span, mut base) = (u64::from(pages.next_multiple_of(STRETCH_PAGES)), 0);
        for next in self.iter().map(|guest| guest.pages.ids()) {
            if u64::from(next.start) < base + span {
                base = next.end.next_multiple_of(STRETCH_PAGES).into();
            }
        }
        if base + span > u64::from(u32::MAX) {
            let reason = "the VMs of one block must have under 16 TiB of memory together";
            return Err(Error::Refused(reason.to_owned()));
        }
        Ok(narrow(base))
    }

    /// Takes a guest that has its ids, and says where it went.
    pub fn insert(&mut self, guest: Guest) -> usize {
        let index = self.partition_point(|other| other.pages.id(0) < guest.pages.id(0));
        self.list.insert(index, guest);
        index
    }

    pub fn remove(&mut self, index: usize, states: &mut PageStates) -> Result<Guest> {
        let guest = self.list.remove(index);
        states.detach(&guest.pages).map(|()| guest)
    }

    pub fn named(&self, name: &str) -> Result<usize> {
        let index = self.iter().position(|guest| guest.name == name);
        index.ok_or_else(|| Error::Refused(format!("no VM named {name:?} is attached")))
    }

    /// Which of the guests has a page.
    pub fn owner(&self, id: PageId) -> usize {
        self.partition_point(|guest| guest.pages.id(0) <= id) - 1
    }

    pub fn next_turn(&mut self) {
        self.turn = self.turn.wrapping_add(1);
    }

    /// All of the guests, from the one whose turn it is.
    pub fn in_turn(&self) -> impl Iterator<Item = usize> + use<> {
        let (turn, count) = (self.turn, self.len());
        (0..count).map(move |offset| turn.wrapping_add(offset) % count)
    }

    pub fn live_with_most(&self, amount: impl Fn(&Guest) -> u64) -> Option<usize> {
        let live = self.iter().zip(0..).filter(|(guest, _)| guest.is_live());
        let (most, index) = live.map(|(guest, index)| (amount(guest), index)).max()?;
        (most > 0).then_some(index)
    }

    /// Whether any guest is waiting for us.
    pub fn are_waiting(&self) -> bool {
        (self.iter()).any(|guest| guest.is_live() && !guest.faults.waiting.is_empty())
    }

    /// Whether a fault waits for this thread, and not for a courier or for room.
    pub fn have_faults_to_try(&self) -> bool {
        let mut faults = self.iter().flat_map(|guest| &guest.faults.waiting);
        faults.any(|fault| fault.window.is_none())
    }

    /// Cuts a sorted list of pages into runs.
    pub fn runs<const N: usize>(&self, ids: &ArrayVec<PageId, N>) -> ArrayVec<Run, N> {
        let (mut runs, mut at) = (ArrayVec::new(), 0);
        while let Some(&first) = ids.get(at) {
            let guest = self.owner(first);
            let Guest { pages, mapping, .. } = &self[guest];
            let start = first.0 - pages.id(0).0;
            let in_line = (start..mapping.region(start).end).map(|page| pages.id(page));
            let len = in_line.zip(&ids[at..]).take_while(|(a, b)| a == *b).count();
            let (pages, slots) = (start..start + narrow::<u32>(len), at..at + len);
            runs.push(Run {
                guest,
                pages,
                slots,
            });
            at += len;
        }
        runs
    }
}

/// Groups runs by their guest.
pub(super) fn by_guest(runs: &[Run]) -> impl Iterator<Item = (usize, &[Run])> {
    (runs.chunk_by(|a, b| a.guest == b.guest)).map(|runs| (runs[0].guest, runs))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::guest_memory::GuestMemory;
    use crate::mapping::Mapping;
    use crate::pages::table::PageTable;
    use crate::protocol::VmOptions;
    use crate::region::Region;
    use crate::sys::journal::EventLog;

    /// Two regions of half the pages each. The VMM's descriptors are stand-ins.
    fn guest(states: &mut PageStates, base: u32) -> Guest {
        let memory = GuestMemory::without_disk(STRETCH_PAGES);
        let fds = [(); 3].map(|()| memory.ram.try_clone().unwrap().into());
        let regions = [0..STRETCH_PAGES / 2, STRETCH_PAGES / 2..STRETCH_PAGES]
            .map(|pages| Region { address: 0, pages });
        let options = VmOptions {
            swap_shielded: true,
            ..VmOptions::default()
        };
        let events = EventLog::open(&memory.journal).unwrap();
        let mapping = Mapping::new(fds, regions.into(), events, &options);
        let mut pages = PageTable::open(memory, &options).unwrap();
        states.attach(&mut pages, base).unwrap();
        Guest::new(base.to_string(), pages, mapping, options.format)
    }

    #[test]
    fn a_run_ends_at_a_gap_a_region_or_a_guest() {
        let mut states = PageStates::new(0).unwrap();
        let list = [0, STRETCH_PAGES]
            .map(|base| guest(&mut states, base))
            .into();
        let ids = ArrayVec::from([5, 6, 1023, 1024, 2047, 2048, 2049].map(PageId));
        let runs = Guests { list, turn: 0 }.runs(&ids);
        assert_eq!(runs[4].part(6..7), 1..2);
        assert!(
            runs.into_iter()
                .map(|run| (run.guest, run.pages, run.slots))
                .eq([
                    (0, 5..7, 0..2),
                    (0, 1023..1024, 2..3),
                    (0, 1024..1025, 3..4),
                    (0, 2047..2048, 4..5),
                    (1, 0..2, 5..7),
                ])
        );
    }
}
