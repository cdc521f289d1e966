//! One block's pages and what happens to them.
//!
//! A page comes in through `faults`: fault, look up, decode, install. It goes out through `aging`
//! and `eviction`: age, protect, test for pins, encode, punch. One thread owns all of this state;
//! the worker only tests, reads and encodes.
//!
//! Two rules make a kill at any instruction harmless:
//! - A page enters the store before it leaves RAM, and leaves the store after it enters RAM.
//! - So a page that is in both, as a lent one is, is current in RAM. A new pager drops the copy.

mod aging;
mod cooler;
mod cooling;
mod discards;
mod eviction;
mod faults;
mod guest;
mod offload;
mod pins;
mod prefetch;
mod scans;
mod spilling;
mod status;
mod surveying;
mod visit;
mod worker;

use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bellows_compressor::ClusterEncoder;
use bellows_policy::{
    ControlBlock, GraceClock, Objectives, PAGE_BYTES, PageId, Place, Predictor, Recency, Rung,
    Step, Supply,
};

use self::aging::Picks;
use self::cooler::Cooler;
use self::cooling::Motive;
pub(crate) use self::guest::Guest;
use self::visit::{RING_TIMEOUT, Visit};
use self::worker::{Batch, Pipeline};
use crate::error::During;
use crate::sys::buffer::PageBuffer;
use crate::sys::nodes::{self, Nodes};
use crate::sys::pins::PinTest;
use crate::{Error, Result, Work};

pub(crate) const STAGING_BYTES: u64 =
    (Pipeline::BYTES + PageBuffer::BYTES + ClusterEncoder::STAGING_BYTES) as u64;
/// The longest sleep, and so the pace of retries after a spill error.
const TICK: Duration = Duration::from_millis(250);
/// The first and the longest wait for a VMM whose remove event makes every ioctl fail.
const BUSY_WAITS: Range<Duration> = Duration::from_micros(20)..Duration::from_millis(5);
/// How long remove events may keep background work waiting, and the silence that ends a stream.
const DISCARD_SLICE: Duration = Duration::from_millis(8);
const DISCARD_GAP: Duration = Duration::from_micros(150);
const COMPACTION_MOVES: usize = 512;

/// What came of a piece of work, most urgent last.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    /// Nothing can be done until an event comes.
    Idle,
    /// The kernel said to try again, and no event will say when.
    Busy,
    /// Something changed, so there may be more to do.
    Made,
}

pub(crate) struct Engine {
    block: ControlBlock,
    peak_used: u64,
    recency: Recency<Nodes>,
    /// In order of their page ids.
    guests: Vec<Guest>,
    pipeline: Pipeline,
    /// The means to tell pinned pages, or why the host has none.
    pin_test: std::result::Result<Arc<PinTest>, String>,
    pins_reviewed_at: Instant,
    /// The worker has cores of its own.
    offloading: bool,
    /// A window that the worker has decoded, while it is being installed.
    decoded: Option<Batch>,
    predictor: Predictor,
    work: Work,
    cooler: Cooler,
    started: Instant,
    buffer: PageBuffer,
    /// Scratch lists, kept so that paging never allocates.
    picks: Picks,
    busy_wait: Duration,
    /// Counts passes, so that guests take turns at being served first.
    turn: usize,
    spill_batches: u32,
    /// Pages have been faulted in from a spill file since the store was last spilled from.
    spill_refaulted: bool,
    /// The ladder asked for a spill, and nothing could be spilled.
    cornered: bool,
    /// A remove event has come since the last pass.
    discarding: bool,
    worked_at: Instant,
    grace_clock: GraceClock,
    /// A block is being taken over, and not all of its VMs are on the books yet.
    holding: bool,
    /// The DRAM that those others have.
    unattached_bytes: u64,
    visit: Visit,
    /// Until then, an overdraft is left to the ring.
    paced_until: Instant,
    recheck_at: Instant,
    audit_at: Instant,
}

impl Engine {
    pub fn new(objectives: Objectives, pin_test: Result<PinTest>) -> Result<Self> {
        let mut block = ControlBlock::new(objectives);
        block.charge(STAGING_BYTES);
        let pin_test = pin_test.map(Arc::new).map_err(|why| why.to_string());
        let pipeline = Pipeline::start(pin_test.clone().ok())?;
        Ok(Self {
            block,
            peak_used: 0,
            recency: Recency::new(Nodes::new().during("allocate recency nodes")?),
            guests: Vec::new(),
            cooler: Cooler::start(Arc::clone(pipeline.event()))?,
            pipeline,
            pin_test,
            pins_reviewed_at: Instant::now(),
            offloading: false,
            decoded: None,
            predictor: Predictor::default(),
            work: Work::default(),
            started: Instant::now(),
            buffer: PageBuffer::new().during("allocate a staging buffer")?,
            picks: Picks::default(),
            busy_wait: BUSY_WAITS.start,
            turn: 0,
            spill_batches: 0,
            spill_refaulted: false,
            cornered: false,
            discarding: false,
            worked_at: Instant::now(),
            grace_clock: GraceClock::default(),
            holding: false,
            unattached_bytes: 0,
            visit: Visit::default(),
            paced_until: Instant::now(),
            recheck_at: Instant::now(),
            audit_at: Instant::now(),
        })
    }

    /// Becomes readable when a batch or a cluster has been encoded.
    pub fn worker_event(&self) -> BorrowedFd<'_> {
        self.pipeline.event().as_fd()
    }

    pub fn set_objectives(&mut self, objectives: Objectives) {
        if self.block.overdraft() == 0 {
            self.paced_until = Instant::now() + RING_TIMEOUT;
        }
        self.block.set_objectives(objectives);
    }

    /// Stops all paging until [`Self::resume`], and puts the block on `rung`.
    pub fn take_over(&mut self, rung: Rung) {
        self.holding = true;
        self.block.resume_at(rung);
    }

    pub fn resume(&mut self) {
        (self.holding, self.unattached_bytes) = (false, 0);
    }

    /// Resumes without a supervisor, and leaves the VMs that it never attached their DRAM.
    pub fn end_take_over(&mut self) {
        if self.holding {
            let mut objectives = self.block.objectives();
            objectives.dram_bytes = objectives.dram_bytes.saturating_sub(self.unattached_bytes);
            self.block.set_objectives(objectives);
            self.resume();
        }
    }

    /// The name of a guest whose VMM has exited.
    pub fn find_ended(&self) -> Option<String> {
        let ended = |guest: &&Guest| guest.tracker.pidfd.has_exited(Duration::ZERO);
        Some(self.guests.iter().find(ended)?.name.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.guests.is_empty()
    }

    /// Takes a guest in whatever state its files are, and serves it from now on.
    pub fn attach(&mut self, mut guest: Guest) -> Result<&Guest> {
        if self.guests.iter().any(|other| other.name == guest.name) {
            return Err(Error::Refused(format!(
                "a VM named {:?} is already attached",
                guest.name
            )));
        }
        let index = self.find_ids(&mut guest)?;
        guest.register()?;
        self.recency
            .storage()
            .allocate(guest.ids())
            .during("allocate recency nodes")?;
        if self.holding {
            self.unattached_bytes = guest.options.unattached_bytes;
        }
        self.guests.insert(index, guest);
        self.finish_discards(index);
        let guest = &mut self.guests[index];
        guest.charged = guest.used_bytes();
        self.block.charge(guest.charged);
        // What a spilling block kept in RAM did not compress, or was hot and will prove so again.
        // Trying it all once more would hold up the first spill, and every fault behind that.
        let spilling = self.holding && self.block.rung() == Rung::Spilling;
        self.resync(
            index,
            if spilling {
                Place::Incompressible
            } else {
                Place::Fresh
            },
            Guest::left_in_ram,
        )?;
        // A pager before this one may have read faults that it never answered.
        self.guests[index].wake_all();
        Ok(&self.guests[index])
    }

    /// Gives the guest the lowest free range of page ids, and says where it goes among the guests.
    fn find_ids(&self, guest: &mut Guest) -> Result<usize> {
        let (mut index, mut base) = (0, 0);
        let span = u64::from(guest.pages().next_multiple_of(nodes::ALIGNMENT));
        while let Some(next) = self
            .guests
            .get(index)
            .filter(|next| u64::from(next.base) < base + span)
        {
            (index, base) = (
                index + 1,
                u64::from(next.ids().end.next_multiple_of(nodes::ALIGNMENT)),
            );
        }
        if base + span > u64::from(u32::MAX) {
            return Err(Error::Refused(
                "the VMs of one block must have under 16 TiB of memory together".to_owned(),
            ));
        }
        guest.base = base as u32;
        Ok(index)
    }

    fn position(&self, name: &str) -> Result<usize> {
        let index = self.guests.iter().position(|guest| guest.name == name);
        index.ok_or_else(|| Error::Refused(format!("no VM named {name:?} is attached")))
    }

    pub fn detach(&mut self, name: &str) -> Result<Guest> {
        let index = self.position(name)?;
        self.drain_batches()?;
        let guest = self.guests.remove(index);
        self.cooler.job.take_if(|job| job.owner == guest.base);
        guest.ids().for_each(|id| self.recency.forget(PageId(id)));
        self.recency
            .storage()
            .release(guest.ids())
            .during("release recency nodes")?;
        self.block.credit(guest.charged);
        Ok(guest)
    }

    /// Serves waiting faults and does one step of background work. Returns how long to sleep.
    pub fn work(&mut self) -> Result<Duration> {
        if self.guests.is_empty() || self.holding {
            self.visit = Visit::default();
            return Ok(TICK);
        }
        // The VMM waits for us to read each of a balloon's many remove events, and what it frees
        // need not be compressed or spilled. So background work makes way while they stream in.
        if std::mem::take(&mut self.discarding) && self.worked_at.elapsed() < DISCARD_SLICE {
            // Faults can be served only between two of the balloon's requests, so look for that gap.
            return Ok(match self.serve_faults() {
                Progress::Busy => BUSY_WAITS.start,
                _ => DISCARD_GAP,
            });
        }
        self.collect_batches()?;
        let served = self
            .serve_faults()
            .max(self.lead())
            .max(self.follow_scans()?)
            .max(self.review_pins()?);
        let supply = self.supply();
        let progress = served
            .max(self.climb(&supply)?)
            .max(self.continue_visit()?)
            .max(self.continue_survey()?)
            .max(self.age())
            .max(self.cool(&supply));
        self.worked_at = Instant::now();
        let cold_pages = self.guests.iter().map(|g| g.store.usage().cold_pages).sum();
        self.grace_clock
            .observe(self.clock(), &self.block, cold_pages);
        self.forget_spill_troubles();
        self.audit()?;
        if progress == Progress::Busy {
            let longer = (self.busy_wait * 2).min(BUSY_WAITS.end);
            return Ok(std::mem::replace(&mut self.busy_wait, longer));
        }
        self.busy_wait = BUSY_WAITS.start;
        Ok(if progress == Progress::Made {
            Duration::ZERO
        } else {
            TICK.min(self.until_pin_review())
        })
    }

    /// Carries out the ladder's next step.
    fn climb(&mut self, supply: &Supply) -> Result<Progress> {
        let rung = self.block.rung();
        let step = self.block.next_step(supply);
        let progress = match step {
            Step::Rest => Progress::Idle,
            Step::Compact => self.compact(),
            Step::Compress => self.compress(supply)?,
            Step::Recall => self.recall_loans()?,
            Step::Recheck => self.recheck(supply)?,
            Step::Densify => self.start_cluster(Motive::Cornered),
            Step::Spill => self.spill()?,
            Step::Unspill => self.unspill(),
        };
        if step != Step::Recheck {
            self.cornered = step == Step::Spill && progress == Progress::Idle;
        }
        Ok(if self.block.rung() == rung {
            progress
        } else {
            Progress::Made
        })
    }

    /// The time of the latest pass, as the recency list counts it.
    fn clock(&self) -> Duration {
        self.worked_at - self.started
    }

    fn supply(&self) -> Supply {
        let mut supply = Supply {
            fixed: STAGING_BYTES + u64::from(self.recency.pinned_count()) * PAGE_BYTES,
            listed: u64::from(self.recency.listed()) * PAGE_BYTES,
            lent: u64::from(self.recency.count(Place::Lent)) * PAGE_BYTES,
            in_flight: self.pipeline.pages_in_flight() * PAGE_BYTES,
            recheck_due: self.recency.count(Place::Incompressible) > 0
                && Instant::now() >= self.recheck_at,
            can_densify: self.can_densify(),
            paced: self.worked_at < self.paced_until,
            overdrawn_for: self.grace_clock.read(self.clock()),
            ..Supply::default()
        };
        for guest in &self.guests {
            supply.fixed += guest.metadata_bytes();
            if guest.is_live() {
                let usage = guest.store.usage();
                supply.arena += usage.arena_bytes;
                supply.reclaimable += usage.reclaimable_bytes;
                supply.spilled += usage.spilled_pages * PAGE_BYTES;
            }
        }
        supply
    }

    fn compact(&mut self) -> Progress {
        let Some(index) = self.live_guest_with_most(|guest| guest.store.usage().reclaimable_bytes)
        else {
            return Progress::Idle;
        };
        let guest = &mut self.guests[index];
        if let Err(error) = guest.store.compact(COMPACTION_MOVES) {
            guest.fail(error);
        }
        self.settle(index);
        Progress::Made
    }

    fn live_guest_with_most(&self, amount: impl Fn(&Guest) -> u64) -> Option<usize> {
        let amounts = self
            .guests
            .iter()
            .enumerate()
            .filter(|(_, guest)| guest.is_live())
            .map(|(index, guest)| (amount(guest), index));
        amounts
            .max()
            .filter(|&(amount, _)| amount > 0)
            .map(|(_, index)| index)
    }

    /// Books the change in a guest's use against the block. Call it at every peak.
    fn settle(&mut self, index: usize) {
        let guest = &mut self.guests[index];
        let used = guest.used_bytes();
        match used.checked_sub(guest.charged) {
            Some(more) if guest.resident > guest.charged_resident => self.block.charge(more),
            Some(more) => self.block.charge_for_move(more),
            None => self.block.credit(guest.charged - used),
        }
        (guest.charged, guest.charged_resident) = (used, guest.resident);
        guest.peak_used = guest.peak_used.max(used);
        self.peak_used = self.peak_used.max(self.block.used());
    }
}

/// Neighbouring pages in one mapping of one guest, which one system call can cover.
struct Run {
    guest: usize,
    pages: Range<u32>,
    /// Where its first page is in the list that it was found in.
    at: usize,
}

/// Which of the guests has a page.
fn owner(guests: &[Guest], id: PageId) -> usize {
    guests.partition_point(|guest| guest.base <= id.0) - 1
}

/// The run that starts at `ids[at]`, in a sorted list.
fn run_at(guests: &[Guest], ids: &[PageId], at: usize) -> Option<Run> {
    let first = ids.get(at)?.0;
    let guest = owner(guests, PageId(first));
    let start = first - guests[guest].base;
    let room = (guests[guest].region(start).pages.end - start) as usize;
    let len = ids[at..]
        .iter()
        .zip(first..)
        .take(room)
        .take_while(|(id, expected)| id.0 == *expected)
        .count();
    Some(Run {
        guest,
        pages: start..start + len as u32,
        at,
    })
}

impl Run {
    /// Where its pages are in the list that it was found in.
    fn slots(&self) -> Range<usize> {
        self.at..self.at + self.pages.len()
    }
}

/// Walks a sorted list of pages run by run, without borrowing the engine in between.
#[derive(Default)]
struct Runs(usize);

impl Runs {
    fn next(&mut self, guests: &[Guest], ids: &[PageId]) -> Option<Run> {
        run_at(guests, ids, self.0).inspect(|run| self.0 = run.slots().end)
    }
}
