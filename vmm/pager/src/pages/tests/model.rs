//! A plain model of one VM's pages, moved in step with the real states. A write to the RAM file
//! stands in for userfaultfd.

use std::collections::VecDeque;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::time::Duration;

use bellows_compressor::{Codec, Decoder, Encoded, Encoder, PAGE_SIZE, Page};
use bellows_policy::tuning::WORKER_BATCHES;
use bellows_policy::{PageId, Place, STRETCH_PAGES};
use fastrand::Rng;

use crate::guest_memory::GuestMemory;
use crate::pages::states::State::{self, *};
use crate::pages::states::{Destination, OldCopy, PageStates, Picks, Seeking};
use crate::pages::table::{Location, PageTable};
use crate::protocol::VmOptions;
use crate::sys::nodes;
use crate::units::{bytes, narrow};

const PAGES: u32 = 48;
/// Small enough to be reached.
const SPILL_PAGES: u32 = 8;
pub(super) const FIXED_BYTES: u64 = 12345;
pub(super) const ZEROS: Page = [0; PAGE_SIZE];

/// What one page should be.
#[derive(Clone)]
struct Expected {
    state: State,
    contents: Page,
    /// The number of the batch whose copy of it is good.
    copied_in: Option<u32>,
}

pub(super) struct Rig {
    memory: GuestMemory,
    pub states: PageStates,
    pub table: PageTable,
    model: Vec<Expected>,
    /// Each batch in flight: its number, its pages and their copies.
    batches: VecDeque<(u32, Vec<u32>, Vec<Encoded>)>,
    batch_count: u32,
    restarts: u32,
    encoder: Encoder,
    decoder: Decoder,
    rng: Rng,
}

/// Does what a new pager does with `memory`.
fn take_over(memory: &GuestMemory) -> (PageStates, PageTable) {
    let copies = (memory.descriptors()).map(|fd| fd.try_clone_to_owned().unwrap());
    let options = VmOptions {
        swap_shielded: true,
        spill_quota_bytes: Some(bytes(SPILL_PAGES)),
        ..VmOptions::default()
    };
    let mut table = PageTable::open(GuestMemory::adopt(copies).unwrap(), &options).unwrap();
    let mut states = PageStates::new(FIXED_BYTES).unwrap();
    states.attach(&mut table, STRETCH_PAGES).unwrap();
    states.adopt(&mut table, 0..PAGES, Place::Fresh).unwrap();
    (states, table)
}

fn is_in_ram(state: State) -> bool {
    !matches!(state, Absent | Stored | Spilled)
}

impl Rig {
    pub fn new(seed: u64) -> Self {
        let memory = GuestMemory::without_disk(PAGES);
        let (states, table) = take_over(&memory);
        let absent = Expected {
            state: Absent,
            contents: ZEROS,
            copied_in: None,
        };
        Self {
            memory,
            states,
            table,
            model: vec![absent; PAGES as usize],
            batches: VecDeque::new(),
            batch_count: 0,
            restarts: 0,
            encoder: Encoder::new().unwrap(),
            decoder: Decoder::new().unwrap(),
            rng: Rng::with_seed(seed),
        }
    }

    fn id(&self, page: u32) -> PageId {
        self.table.id(page)
    }

    fn state(&self, page: u32) -> State {
        self.model[page as usize].state
    }

    /// Expects a move from one of `from`. Any move makes a copy in flight void.
    #[track_caller]
    fn moved(&mut self, page: u32, from: &[State], to: State) {
        let expected = &mut self.model[page as usize];
        assert!(
            from.contains(&expected.state),
            "page {page} was {:?}",
            expected.state
        );
        (expected.state, expected.copied_in) = (to, None);
    }

    fn ram(&self, page: u32) -> Page {
        let mut contents = [ZEROS];
        self.table.ram().read(page, &mut contents).unwrap();
        contents[0]
    }

    /// What the guest would read.
    fn contents(&mut self, page: u32) -> Page {
        if !self.states.is_away(self.id(page)) {
            return self.ram(page);
        }
        let mut out = [ZEROS];
        match self.table.location(page) {
            Location::Absent => {}
            Location::Spilled(slot) => {
                let mut transfer = self.table.spill.begin_read([slot].into_iter());
                transfer.read(&mut out);
                self.table.spill.end_read(&transfer);
                self.table.unseal(page, slot, &mut out[0]).unwrap();
            }
            _ => self.table.read_stored(page, &mut out[0]).unwrap(),
        }
        out[0]
    }

    pub fn fill_ram(&self, page: u32, contents: &Page) {
        self.memory.ram.write_all_at(contents, bytes(page)).unwrap();
    }

    fn fault(&mut self, page: u32, old_copy: OldCopy) {
        let contents = self.contents(page);
        self.states.add_stretch(&mut self.table, page);
        self.fill_ram(page, &contents);
        self.states
            .install(&mut self.table, page..page + 1, old_copy);
        match old_copy {
            OldCopy::Dropped | OldCopy::Kept => {
                self.moved(page, &[Absent, Stored, Spilled], Resident)
            }
            OldCopy::Lent => self.moved(page, &[Stored], Lent),
        }
    }

    fn write(&mut self, page: u32) {
        if is_in_ram(self.state(page)) {
            self.states.touch(self.id(page));
            self.states.end_loans(&mut self.table, page..page + 1);
            self.moved(page, &[self.state(page)], Resident);
        } else {
            self.fault(page, OldCopy::Dropped);
        }
        // A page that is filled, one that compresses, or noise.
        let mut contents = [self.rng.u8(..); PAGE_SIZE];
        let random = [0, 200, 1500, PAGE_SIZE][self.rng.usize(..4)];
        self.rng.fill(&mut contents[..random]);
        self.fill_ram(page, &contents);
        self.model[page as usize].contents = contents;
    }

    fn pick_oldest(&mut self, place: Place, from: State) -> Option<u32> {
        let page = self.states.pick_oldest(place)?.0 - STRETCH_PAGES;
        self.moved(page, &[from], Leaving);
        Some(page)
    }

    fn evict(&mut self, page: u32, to: State) {
        (self
            .states
            .evict(&mut self.table, page..page + 1, Duration::ZERO))
        .unwrap();
        self.moved(page, &[Leaving], to);
    }

    fn pin(&mut self, page: u32) {
        self.states.pin(&mut self.table, page);
        self.moved(page, &[Leaving, Resident], Pinned);
    }

    fn reject(&mut self, page: u32) {
        self.states.reject(self.id(page));
        self.moved(page, &[Leaving], Incompressible);
    }

    /// Looks at the oldest candidate. One that the search wants is set aside all the same.
    fn search(&mut self) {
        let touched = self.rng.bool();
        let (seeking, place, from, stays_as) = match self.rng.u8(..3) {
            0 => (Seeking::Cold, Place::Watched, Resident, Resident),
            1 => (
                Seeking::Changed,
                Place::Incompressible,
                Incompressible,
                Incompressible,
            ),
            _ => (
                Seeking::ColdIncompressible,
                Place::Incompressible,
                Incompressible,
                Resident,
            ),
        };
        self.states.watch_next();
        self.states.renew_rechecks();
        let Some(id) = self.states.pick_candidate(seeking) else {
            return assert!(from == Resident || self.count(from) == 0);
        };
        let page = id.0 - STRETCH_PAGES;
        self.moved(page, &[from], Leaving);
        let wanted = self.states.judge(self.id(page), seeking, touched);
        assert!(!touched || wanted == (seeking == Seeking::Changed));
        if !wanted {
            self.moved(page, &[Leaving], stays_as);
        } else if self.rng.bool() {
            self.states.put_back(self.id(page), place);
            self.moved(page, &[Leaving], from);
        } else if seeking == Seeking::Changed {
            self.states.reject_again(id);
            self.moved(page, &[Leaving], Incompressible);
        } else {
            self.states.pass_over(self.id(page));
            self.moved(page, &[Leaving], Incompressible);
        }
    }

    fn begin_batch(&mut self, first: u32) {
        let (mut pages, mut copies) = (Vec::new(), Vec::new());
        self.batch_count += 1;
        for page in first..PAGES.min(first + 12) {
            assert_eq!(
                self.states.pick(self.id(page)),
                self.state(page) == Resident
            );
            if self.state(page) == Resident {
                self.moved(page, &[Resident], Leaving);
                self.model[page as usize].copied_in = Some(self.batch_count);
                let (contents, mut copy) = (self.ram(page), Encoded::default());
                let kept = self.table.take_kept(page, &mut copy);
                if !(kept && self.decoder.matches(&copy, &contents)) {
                    let codec = [Codec::Lz4, Codec::Zstd][self.rng.usize(..2)];
                    self.encoder.encode(codec, &contents, &mut copy);
                }
                pages.push(page);
                copies.push(copy);
            }
        }
        let ids: Picks = pages.iter().map(|&page| self.id(page)).collect();
        self.states.begin_copying(&ids, Destination::Store);
        self.batches.push_back((self.batch_count, pages, copies));
    }

    fn end_batch(&mut self) {
        let Some((number, pages, copies)) = self.batches.pop_front() else {
            return;
        };
        let void = self.states.end_copying(Destination::Store);
        for (slot, &page) in pages.iter().enumerate() {
            let is_good = self.model[page as usize].copied_in == Some(number);
            assert_eq!(void >> slot & 1 == 0, is_good, "the copy of page {page}");
            if !is_good {
                continue;
            } else if self.rng.u8(..8) == 0 {
                self.pin(page);
            } else if copies[slot].is_incompressible() {
                self.reject(page);
            } else {
                (self
                    .states
                    .store(&mut self.table, page..page + 1, &copies[slot..]))
                .unwrap();
                if self.rng.u8(..100) == 0 {
                    // Killed with the page in both places.
                    return self.restart();
                }
                self.evict(page, Stored);
            }
        }
    }

    /// The page gets into the spill file, unless that is full or the page changes during the write.
    fn spill(&mut self, page: u32) {
        let (mut contents, full) = ([self.contents(page)], self.count(Spilled) == SPILL_PAGES);
        let mut writing = (self.states).begin_spill(&mut self.table, &[page], &mut contents);
        writing.transfer.write(&contents);
        match (self.rng.u8(..8), self.state(page)) {
            (0, _) => self.write(page),
            (1, _) => self.discard(page),
            (2, Stored) => self.fault(page, OldCopy::Kept),
            (_, Stored) if full => {}
            _ if full => self.moved(page, &[Leaving], Incompressible),
            _ => self.moved(page, &[Stored, Leaving], Spilled),
        }
        (self
            .states
            .end_spill(&mut self.table, &writing, &contents, Duration::ZERO))
        .unwrap();
        assert_eq!(self.table.spill.trouble().is_some(), full);
        let later = std::time::Instant::now() + Duration::from_secs(60);
        self.table.spill.forget_trouble(later);
    }

    /// A VMM punches a hole before it reports a discard, but a page may be back by then.
    fn discard(&mut self, first: u32) {
        let (pages, punched) = (first..PAGES.min(first + 3), self.rng.bool());
        if punched {
            self.table.ram().punch(pages.clone()).unwrap();
        }
        self.states.discard(&mut self.table, pages.clone()).unwrap();
        for page in pages {
            let was = self.state(page);
            if punched || !is_in_ram(was) || was == Lent {
                self.moved(page, &[was], Absent);
                self.model[page as usize].contents = ZEROS;
            } else {
                self.moved(page, &[was], Resident);
            }
        }
    }

    /// Encodes a stored page again, while anything else may happen to it.
    fn recode(&mut self, page: u32) {
        let (id, contents, mut copy) = (self.id(page), self.contents(page), Encoded::default());
        let (eviction, pagers) = (self.states.recency().eviction(id), self.restarts);
        self.encoder.encode(Codec::Zstd, &contents, &mut copy);
        if self.rng.bool() {
            self.write(page);
            while self.batches.len() == WORKER_BATCHES {
                self.end_batch();
            }
            self.begin_batch(page);
            (0..WORKER_BATCHES).for_each(|_| self.end_batch());
        }
        if self.restarts == pagers && !copy.is_incompressible() {
            (self.states.recode(&mut self.table, id, eviction, &copy)).unwrap();
        }
    }

    fn restart(&mut self) {
        self.restarts += 1;
        (self.states, self.table) = take_over(&self.memory);
        self.batches.clear();
        for page in 0..PAGES {
            if is_in_ram(self.state(page)) {
                self.moved(page, &[self.state(page)], Resident);
            }
        }
    }

    pub fn step(&mut self) {
        let page = self.rng.u32(..PAGES);
        match (self.rng.u8(..100), self.state(page)) {
            (0..12, Stored) => self.fault(page, OldCopy::Lent),
            (0..17, Absent | Stored | Spilled) => self.fault(page, OldCopy::Kept),
            (0..20, Absent | Stored | Spilled) => self.fault(page, OldCopy::Dropped),
            (0..40, _) => self.write(page),
            (40..52, _) if self.batches.len() < WORKER_BATCHES => self.begin_batch(page),
            (40..60, _) => self.end_batch(),
            (60..64, Stored) => self.recode(page),
            (60..68, _) => self.search(),
            (68..72, _) => match self.pick_oldest(Place::Lent, Lent) {
                Some(page) if self.rng.u8(..4) == 0 => self.pin(page),
                Some(page) => self.evict(page, Stored),
                None => {}
            },
            (72..84, Stored) => self.spill(page),
            (72..84, _) => {
                let oldest = self.pick_oldest(Place::Incompressible, Incompressible);
                oldest.into_iter().for_each(|page| self.spill(page));
            }
            (84..87, _) => match self.states.unpin_oldest() {
                Some(id) => self.moved(id.0 - STRETCH_PAGES, &[Pinned], Resident),
                None => assert_eq!(self.count(Pinned), 0),
            },
            (87..94, _) => self.discard(page),
            (94, Resident) if self.contents(page) == ZEROS => {
                assert!(self.states.pick(self.id(page)));
                (self.states.drop_zeros(&mut self.table, page..page + 1)).unwrap();
                self.moved(page, &[Resident], Absent);
            }
            (94, _) => _ = self.table.drop_all_kept(),
            (94..97, _) => self.table.compact(512, &mut self.states.budget).unwrap(),
            (97..99, state) => {
                if state == Absent {
                    self.fill_ram(page, &ZEROS);
                    self.moved(page, &[Absent], Resident);
                }
                assert_eq!(self.states.audit(&mut self.table).unwrap(), None);
            }
            _ => self.restart(),
        }
    }

    pub fn count(&self, state: State) -> u32 {
        narrow(self.model.iter().filter(|it| it.state == state).count())
    }

    pub fn check(&mut self) {
        for page in 0..PAGES {
            assert_eq!(
                self.states.state(&self.table, page),
                self.state(page),
                "page {page}"
            );
            let is_whole = self.contents(page) == self.model[page as usize].contents;
            assert!(is_whole, "page {page} has the wrong bytes");
        }
        let (recency, usage) = (self.states.recency(), self.table.store().usage());
        let counted = [
            recency.listed(),
            recency.count(Place::Incompressible),
            recency.count(Place::Leaving),
            recency.pinned_count(),
            recency.count(Place::Lent),
        ];
        let in_ram = [Resident, Incompressible, Leaving, Pinned, Lent].map(|it| self.count(it));
        assert_eq!(counted, in_ram);
        assert_eq!(self.table.counts().resident, in_ram.iter().sum::<u32>());
        let has_old_copy = |&page: &u32| {
            let is_writable = is_in_ram(self.state(page)) && self.state(page) != Lent;
            is_writable && self.table.location(page) != Location::Absent
        };
        let kept = (0..PAGES).filter(|&page| self.table.is_kept(page));
        assert!(kept.clone().eq((0..PAGES).filter(has_old_copy)));
        assert_eq!(self.table.counts().kept as usize, kept.count());
        let stored = self.count(Stored) + self.count(Lent) + self.table.counts().kept;
        assert_eq!(
            usage.compressed_pages + usage.filled_pages,
            u64::from(stored)
        );
        assert_eq!(usage.spilled_pages, u64::from(self.count(Spilled)));
        let in_flight: usize = self.batches.iter().map(|batch| batch.1.len()).sum();
        assert_eq!(self.states.pages_in_flight(), in_flight as u64);

        let nodes = nodes::bytes_for(PAGES) * u64::from(self.table.has_stretch(0));
        let held = self.memory.kernel_bytes().unwrap() + nodes;
        assert_eq!(self.table.counts().charged_bytes, held);
        assert_eq!(self.states.budget.used(), FIXED_BYTES + held);
        assert!(self.states.budget.peak() >= self.states.budget.used());
        assert!(self.memory.spill.metadata().unwrap().size() <= bytes(SPILL_PAGES));
    }

    /// A rig whose page 0 is in `state`.
    pub fn with(state: State) -> Self {
        let mut rig = Self::new(0);
        while rig.state(0) != state {
            rig.step();
        }
        rig
    }
}
