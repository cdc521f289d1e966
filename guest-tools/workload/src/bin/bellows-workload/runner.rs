//! Carries out the steps of a plan.

use std::fs::File;
use std::time::Duration;
use std::{io, thread};

use bellows_workload::{Event, Plan, Step, StepKind, Task};

use crate::file;
use crate::memory::Memory;
use crate::meter::{Failure, Meter};

const BARE_ONLY: &str = "only the bare guest can do this";

/// Why a step cannot run on Linux.
pub fn refusal(step: Step<'_>) -> Option<&'static str> {
    match step {
        Step::Load(_) | Step::Reboot => Some(BARE_ONLY),
        Step::Run(pattern, _) if pattern.timed => Some("only the bare guest measures latency"),
        _ => None,
    }
}

pub fn run<'a>(plan: &Plan<impl Iterator<Item = &'a str> + Clone>) -> Result<(), Failure> {
    let mut runner = Runner {
        plan,
        memory: Memory::reserve(plan.peak_pages)?,
        files: Vec::new(),
    };
    let total = Meter::start(StepKind::All, plan.steps().count(), 0);
    for (index, step) in plan.steps().enumerate() {
        let meter = Meter::start(step.kind(), index, runner.memory.held_bytes());
        let result = runner.step(step, index, &meter);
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

struct Runner<'a, Words> {
    plan: &'a Plan<Words>,
    memory: Memory,
    /// Kept open, because Linux drops a block device's page cache at its last close.
    files: Vec<File>,
}

impl<Words> Runner<'_, Words> {
    fn step(&mut self, step: Step<'_>, index: usize, meter: &Meter) -> Result<(), Failure> {
        let seed = self.plan.seed;
        match step {
            Step::Fill(pages, data) => {
                self.memory.grow(pages, data);
                self.visit(step, index, meter)?;
            }
            Step::Verify | Step::Rewrite(_) | Step::Run(..) => self.visit(step, index, meter)?,
            Step::Load(_) | Step::Reboot => return Err(BARE_ONLY.to_owned().into()),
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

    fn visit(&mut self, step: Step<'_>, index: usize, meter: &Meter) -> Result<(), Failure> {
        let held = self.memory.span(self.plan.seed);
        meter.in_threads(
            Task::divide(step, index, held, self.plan.threads),
            |mut task| {
                meter.repeat(task.length(), task.visits_per_pass(), |count| {
                    Ok(task.visit(count)?)
                })
            },
        )
    }
}
