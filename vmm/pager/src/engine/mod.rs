//! What is done to one block's pages, and in which order.
//!
//! A page comes in through `faults` and `install`: fault, look up, decode, install. It goes out
//! through `aging` and `eviction`: age, protect, test for pins, encode, punch. Those steps work on a
//! [`Block`], and do not know the [`Engine`] that calls them. One thread owns all of this state, and
//! the one budget. The worker tests, reads and encodes. Couriers decode, install, make huge pages and
//! wait for the disk, each with DRAM that was set aside before it was sent.

mod aging;
mod arrivals;
mod baling;
mod bloat;
mod block;
mod capture;
mod capturing;
mod cluster_encoder;
mod cold_tier;
mod cooling;
mod couriers;
mod errand;
mod eviction;
mod faults;
mod fetching;
mod first_aid;
mod frames;
mod framing;
pub(crate) mod guest;
mod guests;
mod inheriting;
mod install;
mod kits;
mod loading;
pub(crate) mod newcomer;
mod news;
mod pins;
mod prefetch;
mod prefetcher;
mod progress;
mod recoding;
mod returns;
mod sample;
mod spilling;
mod status;
mod survey;
mod sweep;
mod ticket;
mod visit;
mod waits;
mod worker;

use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use bellows_policy::tuning::{
    AUDIT_EVERY, BUSY_WAITS, DISCARD_GAP, DISCARD_SLICE, RING_TIMEOUT, TICK,
};
use bellows_policy::{GraceClock, Objectives, PageId, Rung, Step, Supply, Survey};

use self::baling::Baling;
use self::block::Block;
use self::capture::{Capture, Stage};
use self::cold_tier::Motive;
use self::couriers::Couriers;
use self::eviction::Evictor;
use self::guest::Guest;
use self::newcomer::Newcomer;
use self::news::News;
use self::pins::PinReview;
use self::progress::Progress;
use self::spilling::Spiller;
use self::visit::Visit;
use self::worker::Worker;
use crate::error::{Error, Result};
use crate::protocol::BlockStatus;
use crate::sys::pins::PinTest;

pub(crate) struct Engine {
    block: Block,
    evictor: Evictor,
    spiller: Spiller,
    baling: Baling,
    pin_review: PinReview,
    visit: Visit,
    news: News,
    grace_clock: GraceClock,
    /// While a block is being taken over, the DRAM of its VMs that are not on the books yet.
    unattached_bytes: Option<u64>,
    /// The ladder asked for a spill, and nothing could be spilled.
    out_of_room: bool,
    /// A remove event has come since the last pass.
    discarding: bool,
    busy_wait: Duration,
    /// Until then, an overdraft is left to the ring.
    paced_until: Instant,
    audit_at: Instant,
}

impl Engine {
    pub fn new(pin_test: Result<PinTest>) -> Result<Self> {
        let block = Block::new(Worker::start(pin_test)?)?;
        Ok(Self {
            evictor: Evictor::new(),
            spiller: Spiller::default(),
            baling: Baling::start(&block)?,
            pin_review: PinReview::new(),
            visit: Visit::default(),
            news: News::new(),
            grace_clock: GraceClock::default(),
            unattached_bytes: None,
            out_of_room: false,
            discarding: false,
            busy_wait: BUSY_WAITS.start,
            paced_until: block.now(),
            audit_at: block.now(),
            block,
        })
    }

    /// Becomes readable when a batch, a cluster or an errand is done.
    pub fn worker_event(&self) -> BorrowedFd<'_> {
        self.block.worker.event().as_fd()
    }

    pub fn offload(&mut self) {
        self.block.worker.note_own_cores();
        self.block.couriers.have_cores = true;
    }

    pub fn set_objectives(&mut self, objectives: Objectives) {
        if self.block.states.budget.overdraft() == 0 {
            self.paced_until = Instant::now() + RING_TIMEOUT;
        }
        self.block.states.budget.set_objectives(objectives);
    }

    /// Stops all paging until [`Self::resume`], and puts the block on `rung`.
    pub fn take_over(&mut self, rung: Rung) {
        self.unattached_bytes.get_or_insert(0);
        self.block.states.budget.resume_at(rung);
    }

    pub fn resume(&mut self) {
        self.unattached_bytes = None;
    }

    /// Resumes without a supervisor, and leaves the VMs that it never attached their DRAM.
    pub fn end_take_over(&mut self) {
        if let Some(bytes) = self.unattached_bytes.take() {
            let mut objectives = self.block.states.budget.objectives();
            objectives.dram_bytes = objectives.dram_bytes.saturating_sub(bytes);
            self.block.states.budget.set_objectives(objectives);
        }
    }

    /// The name of a guest whose VMM has exited.
    pub fn find_ended(&self) -> Option<String> {
        let ended = |guest: &&Guest| guest.mapping.has_exited();
        Some(self.block.guests.iter().find(ended)?.name.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.block.guests.is_empty()
    }

    /// Takes a guest in whatever state its files are, and serves it from now on.
    pub fn attach(&mut self, new: Newcomer) -> Result<&Guest> {
        let unattached_bytes = new.options.unattached_bytes;
        let index = new.attach(&mut self.block, self.unattached_bytes.is_some())?;
        self.unattached_bytes = self.unattached_bytes.and(Some(unattached_bytes));
        Ok(&self.block.guests[index])
    }

    pub fn guest(&mut self, name: &str) -> Result<&mut Guest> {
        let index = self.block.guests.named(name)?;
        Ok(&mut self.block.guests[index])
    }

    /// Readies a guest for back ends.
    pub fn split_huge_pages(&mut self, name: &str) -> Result<()> {
        let (index, block) = (self.block.guests.named(name)?, &mut self.block);
        returns::collect(block, Couriers::wait)?;
        frames::split_all(block, index)
    }

    pub fn detach(&mut self, name: &str) -> Result<Guest> {
        let (index, block) = (self.block.guests.named(name)?, &mut self.block);
        self.evictor.collect_all(block)?;
        returns::collect(block, Couriers::wait)?;
        loading::abandon(block, index);
        (block.cluster_encoder).end_job_of(block.guests[index].pages.id(0));
        self.baling.forget(block.guests[index].pages.id(0));
        let capture = block.guests[index].capture.take();
        block
            .states
            .budget
            .release(capture.map_or(0, |it| it.bytes));
        let guest = block.guests.remove(index, &mut block.states);
        block.close_origins();
        guest
    }

    /// Has a guest's memory copied to `socket`, as soon as no other guest's is.
    pub fn start_copy(&mut self, name: &str, socket: UnixStream, may_pin: bool) -> Result<()> {
        let index = self.block.guests.named(name)?;
        // The reader of the last copy may have only just hung up.
        if self.block.guests[index]
            .capture
            .as_ref()
            .is_some_and(|it| it.stage != Stage::Waiting)
        {
            returns::collect(&mut self.block, Couriers::wait)?;
        }
        let guest = &mut self.block.guests[index];
        if guest.capture.as_mut().is_some_and(Capture::has_reader) {
            return Err(Error::Refused(
                "its memory is being copied already".to_owned(),
            ));
        }
        guest.pages.stop_owing();
        let last = guest.capture.replace(Capture::new(socket, may_pin));
        self.block
            .states
            .budget
            .release(last.map_or(0, |it| it.bytes));
        Ok(())
    }

    /// Reads what the kernel has for the guest whose first page is `first`.
    pub fn read_events(&mut self, first: PageId) -> Result<()> {
        let Block { guests, states, .. } = &mut self.block;
        if let Some(guest) = guests.iter_mut().find(|guest| guest.pages.id(0) == first) {
            self.discarding |= faults::read_events(guest, states)?;
        }
        Ok(())
    }

    pub fn start_visit(&mut self, pages: u32) {
        self.visit = Visit::start(&mut self.block, pages);
        self.paced_until = Instant::now() + RING_TIMEOUT;
    }

    pub fn is_visiting(&self) -> bool {
        !self.visit.is_over()
    }

    pub fn start_survey(&mut self, name: &str) -> Result<()> {
        survey::start(&mut self.block, name)
    }

    pub fn end_survey(&mut self, name: &str) -> Result<Survey> {
        survey::end(&mut self.block, name)
    }

    /// Whether the status has changed since this was last asked.
    pub fn take_news(&mut self) -> bool {
        self.news.take()
    }

    pub fn status(&self) -> BlockStatus {
        let (block, supply) = (&self.block, self.supply());
        BlockStatus {
            wants_visit: block.states.budget.wants_visit(&supply)
                || cold_tier::wants_allowance(block, &supply),
            visit_cpu: self.visit.cpu(),
            ..status::of(block, &supply, self.out_of_room)
        }
    }

    /// Serves waiting faults and does one step of background work. Returns how long to sleep.
    pub fn work(&mut self) -> Result<Duration> {
        let block = &mut self.block;
        returns::collect(block, Couriers::finished)?;
        if block.guests.is_empty() || self.unattached_bytes.is_some() {
            self.visit = Visit::default();
            block.worker.take_unbilled();
            return Ok(TICK);
        }
        // The VMM waits for us to read each of a balloon's many remove events, and what it frees
        // need not be compressed or spilled. So background work makes way while they stream in.
        if std::mem::take(&mut self.discarding) && block.now().elapsed() < DISCARD_SLICE {
            // Faults can be served only between two of the balloon's requests, so look for that gap.
            let loaded = loading::install_loaded(block);
            return Ok(
                match loaded.max(faults::serve_all(block, &mut self.spiller)) {
                    Progress::Busy => BUSY_WAITS.start,
                    _ => DISCARD_GAP,
                },
            );
        }
        let served = loading::install_loaded(block)
            .max(frames::step(block))
            .max(faults::serve_all(block, &mut self.spiller))
            .max(self.evictor.collect(block)?)
            .max(prefetch::lead(block))
            .max(eviction::recall_due_loans(block)?)
            .max(self.pin_review.step(block)?);
        let supply = self.supply();
        let progress = served
            .max(self.climb(supply)?)
            .max(self.continue_visit()?)
            .max(survey::step(&mut self.block, &mut self.evictor)?)
            .max(aging::age(&mut self.block))
            .max(recoding::step(&mut self.block, &supply))
            .max(cold_tier::step(&mut self.block, &supply))
            .max(self.baling.step(&mut self.block))
            .max(inheriting::step(&mut self.block))
            .max(capturing::step(&mut self.block));
        self.end_pass()?;
        self.news.observe(&self.block);
        let wait = std::mem::replace(&mut self.busy_wait, BUSY_WAITS.start);
        Ok(match progress {
            Progress::Made => Duration::ZERO,
            Progress::Idle => {
                let now = self.block.now();
                let join = frames::due_at(&self.block).map_or(Duration::MAX, |at| at - now);
                (self.news.tick(now).min(join))
                    .min(self.pin_review.due_in(&self.block))
                    .min(cold_tier::due_in(&self.block))
                    .min(self.baling.due_in(now))
            }
            Progress::Busy => {
                self.busy_wait = (wait * 2).min(BUSY_WAITS.end);
                wait
            }
        })
    }

    fn supply(&self) -> Supply {
        Supply {
            recheck_due: self.evictor.is_recheck_due(&self.block),
            can_densify: cold_tier::can_densify(&self.block),
            paced: self.block.now() < self.paced_until,
            overdrawn_for: self.grace_clock.read(self.block.clock()),
            ..self.block.sizes()
        }
    }

    /// Carries out the ladder's next step.
    fn climb(&mut self, mut supply: Supply) -> Result<Progress> {
        let block = &mut self.block;
        if inheriting::make_way(block, &supply)? {
            return Ok(Progress::Made);
        }
        if block.is_hurried() && block.states.budget.spare() > 0 {
            // Compaction would hold up the next fault, for DRAM that nothing needs yet.
            supply.reclaimable = 0;
        }
        let rung = block.states.budget.rung();
        let step = block.states.budget.next_step(&supply);
        let mut is_stuck = false;
        let progress = match step {
            Step::Rest => Progress::Idle,
            Step::Compact => block.compact(),
            Step::Compress => self.evictor.compress(block)?,
            Step::Recall => eviction::recall_loans(block)?,
            Step::Recheck => self.evictor.recheck(block)?,
            Step::Densify | Step::Spill if block.drop_kept_copies() => Progress::Made,
            Step::Densify => cold_tier::start_cluster(block, Motive::OutOfRoom),
            Step::Spill => {
                let progress = self.spiller.spill(block)?;
                is_stuck = progress == Some(Progress::Idle);
                progress.unwrap_or(Progress::Idle)
            }
            Step::Unspill => loading::unspill(block),
        };
        if step != Step::Recheck {
            self.out_of_room = is_stuck;
        }
        let climbed = block.states.budget.rung() != rung;
        Ok(if climbed { Progress::Made } else { progress })
    }

    fn continue_visit(&mut self) -> Result<Progress> {
        if self.visit.is_over() {
            return Ok(Progress::Idle);
        }
        let supply = self.supply();
        self.visit.step(&mut self.block, &mut self.evictor, &supply)
    }

    fn end_pass(&mut self) -> Result<()> {
        let block = &mut self.block;
        block.end_pass();
        let cold_pages = |guest: &Guest| guest.pages.store().usage().cold_pages;
        let cold_pages = block.guests.iter().map(cold_pages).sum();
        (self.grace_clock).observe(block.clock(), &block.states.budget, cold_pages);
        spilling::forget_troubles(block);
        let now = block.now();
        block.kits.trim(&mut block.states.budget, now);
        block.is_audit_due = now >= self.audit_at;
        if block.is_audit_due && !block.guests.iter().any(Guest::is_ahead_of_books) {
            block.is_audit_due = false;
            self.audit_at = block.now() + AUDIT_EVERY;
            for guest in block.guests.iter_mut() {
                if let Some(page) = block.states.audit(&mut guest.pages)? {
                    guest.fail_for_replaced(page);
                }
            }
        }
        Ok(())
    }
}
