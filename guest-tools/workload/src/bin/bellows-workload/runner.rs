//! Carries out the steps of a plan.

use std::fs::File;
use std::time::Duration;
use std::{io, thread};

use bellows_workload::{Corruption, Event, Length, Pattern, Span, Step, StepKind, Walk};

use crate::memory::Memory;
use crate::meter::Meter;
use crate::plan::Plan;
use crate::{Failure, file};

pub fn run(plan: &Plan<'_>) -> Result<(), Failure> {
    let mut runner = Runner {
        plan,
        memory: Memory::reserve(plan.peak_pages)?,
        files: Vec::new(),
        walks: 0,
    };
    let total = Meter::start(StepKind::All, plan.steps.len(), 0);
    for (index, &step) in plan.steps.iter().enumerate() {
        let meter = Meter::start(step.kind(), index, runner.memory.held_bytes());
        let result = runner.step(step, &meter);
        match result {
            Ok(()) => meter.print(Event::Done, runner.memory.held_bytes()),
            Err(Failure::Corrupt(at)) => {
                meter.print(Event::Corrupt(at), runner.memory.held_bytes())
            }
            Err(Failure::Error(_)) => {}
        }
        result?;
        total.count(meter.processed_bytes());
    }
    total.print(Event::Intact, runner.memory.held_bytes());
    Ok(())
}

struct Runner<'a> {
    plan: &'a Plan<'a>,
    memory: Memory,
    /// Kept open, because Linux drops a block device's page cache at its last close.
    files: Vec<File>,
    /// Walks started so far, so that each takes its own path.
    walks: u64,
}

impl Runner<'_> {
    fn step(&mut self, step: Step<'_>, meter: &Meter) -> Result<(), Failure> {
        let Plan { seed, threads, .. } = *self.plan;
        match step {
            Step::Fill(pages, data) => {
                each_page(
                    self.memory.grow(seed, pages, data),
                    threads,
                    meter,
                    |span, index| {
                        span.fill(index);
                        Ok(())
                    },
                )?;
            }
            Step::Verify => each_page(self.memory.span(seed), threads, meter, |span, index| {
                span.check(index)
            })?,
            Step::Rewrite(data) => {
                each_page(self.memory.span(seed), threads, meter, |span, index| {
                    span.rewrite(index, Some(data))
                })?;
            }
            Step::Run(pattern, length) => self.walk(pattern, length, meter)?,
            Step::Free => {
                // Unmap first: both reservations together might be more than the kernel grants.
                self.memory = Memory::reserve(0)?;
                self.memory = Memory::reserve(self.plan.peak_pages)?;
            }
            Step::Wait => {
                meter.print(Event::Waiting, self.memory.held_bytes());
                match io::stdin().read_line(&mut String::new()) {
                    Ok(0) => return Err("standard input ended during a wait".to_owned().into()),
                    Ok(_) => {}
                    Err(e) => return Err(format!("cannot read standard input: {e}").into()),
                }
            }
            Step::Sleep(seconds) => meter.in_threads([seconds], |seconds| {
                thread::sleep(Duration::from_secs(seconds.into()));
                Ok(())
            })?,
            Step::WriteFile(spec) => self.files.push(file::write(spec, seed, meter)?),
            Step::VerifyFile(spec, length) => {
                self.files.push(file::verify(spec, length, seed, meter)?)
            }
        }
        Ok(())
    }

    fn walk(&mut self, pattern: Pattern, length: Length, meter: &Meter) -> Result<(), Failure> {
        let Plan { seed, threads, .. } = *self.plan;
        let mut rest = self.memory.span(seed);
        let hot = rest.take_front(pattern.hot_pages);
        let walks = hot
            .shares(threads)
            .zip(rest.shares(threads))
            .map(|(hot, rest)| {
                self.walks += 1;
                Walk::new(pattern, seed ^ (self.walks << 32), hot, rest)
            });
        meter.in_threads(walks, |mut walk| {
            meter.repeat(length, walk.accesses_per_pass(), |_| Ok(walk.access()?))
        })
    }
}

fn each_page(
    span: Span<'_>,
    threads: usize,
    meter: &Meter,
    visit: impl Fn(&mut Span<'_>, usize) -> Result<(), Corruption> + Sync,
) -> Result<(), Failure> {
    meter.in_threads(span.shares(threads), |mut share| {
        meter.repeat(Length::Passes(1), share.pages() as u64, |index| {
            Ok(visit(&mut share, index as usize)?)
        })
    })
}
