//! Carries out the steps of a plan, and tends the console and the balloon between batches of pages.

use core::ops::Range;

use bellows_workload::{
    Corruption, Data, Event, Latency, Length, PAGE_BYTES, Plan, Record, Step, StepKind, Task,
};

use crate::balloon::Balloon;
use crate::clock::{Clock, ticks};
use crate::console::{Input, say};
use crate::convert::fit;
use crate::disk::Disk;
use crate::histogram::Histogram;
use crate::memory::Memory;
use crate::paging::Ram;
use crate::{idle, power};

const PROGRESS_INTERVAL_MS: u64 = 500;
/// Work between looks at the balloon, and the longest that one look goes on for.
const BALLOON_INTERVAL_MS: u64 = 20;
/// Pages between looks at the clock.
const BATCH_PAGES: u64 = 256;
const NO_FILES: &str = "the bare guest has no files";

/// Why a step cannot run here.
pub fn refusal(step: Step<'_>) -> Option<&'static str> {
    matches!(step, Step::WriteFile(_) | Step::VerifyFile(..)).then_some(NO_FILES)
}

pub fn run<'a>(
    plan: &Plan<impl Iterator<Item = &'a str> + Clone>,
    clock: Clock,
    mut memory: Memory,
    mut balloon: Option<Balloon>,
    mut disk: Option<Disk>,
) -> Result<(), Corruption> {
    let mut input = Input::open();
    let (mut visits, mut busy_ticks) = (0, 0);
    for (index, step) in plan.steps().enumerate() {
        let started = ticks();
        resize(step, &mut memory, balloon.as_mut());
        let (held, unused) = (memory.held_pages(), memory.unused());
        let (mut span, ram) = memory.span(plan.seed);
        let mut meter = Meter::new(clock, ram, &mut balloon, held, unused);
        (meter.step, meter.index) = (step.kind(), index);
        match step {
            Step::Fill(..) | Step::Verify | Step::Rewrite(_) | Step::Run(..) => {
                Task::divide(step, index, span, 1)
                    .try_for_each(|task| meter.work(step, task))
                    .inspect_err(|&at| meter.print(Event::Corrupt(at)))?;
            }
            Step::Load(pages) => {
                let disk = disk.as_mut().expect("a plan that loads has a disk");
                meter.repeat(Length::Passes(1), pages as u64, |count| {
                    let number = held - pages + fit::<usize, _>(count);
                    span.load(number, disk.page(number));
                    Ok(())
                })?;
            }
            Step::Free => meter.busy_ticks = ticks() - started,
            Step::Wait => {
                meter.print(Event::Waiting);
                meter.idle(|_| input.line_ended());
            }
            Step::Sleep(seconds) => {
                let length = clock.ticks_in_ms(u64::from(seconds) * 1000);
                meter.idle(|elapsed| elapsed >= length);
            }
            Step::Reboot => {
                meter.print(Event::Done);
                power::reset();
            }
            Step::WriteFile(_) | Step::VerifyFile(..) => power::refuse(NO_FILES),
        }
        meter.print(Event::Done);
        visits += meter.visits;
        busy_ticks += meter.busy_ticks;
    }
    let (held, unused) = (memory.held_pages(), memory.unused());
    let mut total = Meter::new(clock, memory.ram(), &mut balloon, held, unused);
    total.index = plan.steps().count();
    (total.visits, total.busy_ticks) = (visits, busy_ticks);
    total.print(Event::Intact);
    Ok(())
}

/// Takes from the balloon what a step is about to fill, or reports what it frees.
fn resize(step: Step<'_>, memory: &mut Memory, balloon: Option<&mut Balloon>) {
    let mut freed = 0..0;
    match step {
        Step::Fill(pages, data) => memory.grow(pages, data),
        // Loading a page replaces its state.
        Step::Load(pages) => memory.grow(pages, Data::Random),
        Step::Free => freed = memory.free(),
        _ => {}
    }
    if let Some(balloon) = balloon {
        balloon.shrink_to(memory.ram(), memory.unused().len());
        balloon.report_free(memory.ram(), freed);
    }
}

/// Counts and times one step.
struct Meter<'a> {
    clock: Clock,
    ram: &'a Ram,
    balloon: &'a mut Option<Balloon>,
    held_pages: usize,
    unused: Range<usize>,
    step: StepKind,
    index: usize,
    /// Pages that are set aside for a fill, which it has not reached.
    unfilled_pages: u64,
    visits: u64,
    /// The step's time, less what went to the console and the balloon between batches.
    busy_ticks: u64,
    next_progress: u64,
    next_balloon: u64,
}

impl<'a> Meter<'a> {
    fn new(
        clock: Clock,
        ram: &'a Ram,
        balloon: &'a mut Option<Balloon>,
        held_pages: usize,
        unused: Range<usize>,
    ) -> Self {
        Self {
            clock,
            ram,
            balloon,
            held_pages,
            unused,
            step: StepKind::All,
            index: 0,
            unfilled_pages: 0,
            visits: 0,
            busy_ticks: 0,
            next_progress: ticks() + clock.ticks_in_ms(PROGRESS_INTERVAL_MS),
            next_balloon: 0,
        }
    }

    fn work(&mut self, step: Step<'_>, mut task: Task<'_>) -> Result<(), Corruption> {
        let (length, per_pass) = (task.length(), task.visits_per_pass());
        if !matches!(step, Step::Run(pattern, _) if pattern.timed) {
            return self.repeat(length, per_pass, |count| task.visit(count));
        }
        let mut histogram = Histogram::new();
        self.repeat(length, per_pass, |count| {
            let started = ticks();
            let result = task.visit(count);
            histogram.add(ticks() - started);
            result
        })?;
        say(Latency {
            index: self.index as u64,
            accesses: histogram.total(),
            deciles_ns: [10, 20, 30, 40, 50, 60, 70, 80, 90]
                .map(|percent| self.clock.ns(histogram.percentile(percent))),
            p99_ns: self.clock.ns(histogram.percentile(99)),
        });
        Ok(())
    }

    fn repeat(
        &mut self,
        length: Length,
        per_pass: u64,
        mut visit: impl FnMut(u64) -> Result<(), Corruption>,
    ) -> Result<(), Corruption> {
        let (total, time) = match length {
            Length::Passes(passes) => (per_pass.saturating_mul(passes.into()), u64::MAX),
            Length::Seconds(seconds) => {
                (u64::MAX, self.clock.ticks_in_ms(u64::from(seconds) * 1000))
            }
        };
        while self.visits < total && self.busy_ticks < time {
            let end = total.min(self.visits + BATCH_PAGES);
            let started = ticks();
            (self.visits..end).try_for_each(&mut visit)?;
            self.busy_ticks += ticks() - started;
            self.visits = end;
            if matches!(self.step, StepKind::Fill | StepKind::Load) {
                self.unfilled_pages = total - end;
            }
            self.tend();
        }
        Ok(())
    }

    /// Does nothing until `over`, which is told the ticks so far, says so.
    fn idle(&mut self, mut over: impl FnMut(u64) -> bool) {
        let started = ticks();
        while !over(self.busy_ticks) {
            self.tend();
            if !self.balloon.as_ref().is_some_and(Balloon::is_moving) {
                idle::nap();
            }
            self.next_balloon = 0;
            self.busy_ticks = ticks() - started;
        }
    }

    fn tend(&mut self) {
        let now = ticks();
        if let Some(balloon) = self.balloon
            && now >= self.next_balloon
        {
            let interval = self.clock.ticks_in_ms(BALLOON_INTERVAL_MS);
            balloon.poll(self.ram, self.unused.len(), now + interval);
            self.next_balloon = ticks() + interval;
        }
        if now >= self.next_progress && self.step != StepKind::Wait {
            self.print(Event::Progress);
            self.next_progress = now + self.clock.ticks_in_ms(PROGRESS_INTERVAL_MS);
        }
    }

    fn print(&self, event: Event) {
        let bytes = |pages: usize| (pages as u64 - self.unfilled_pages) * PAGE_BYTES as u64;
        let ballooned = self.balloon.as_ref().map_or(0, Balloon::pages);
        say(Record {
            event,
            step: self.step,
            index: self.index as u64,
            held_bytes: bytes(self.held_pages),
            guest_used_bytes: self.ram.reserved_bytes + bytes(self.unused.start + ballooned),
            processed_bytes: self.visits * PAGE_BYTES as u64,
            elapsed_ms: self.clock.ns(self.busy_ticks) / 1_000_000,
        });
    }
}
