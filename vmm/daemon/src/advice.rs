//! Surveys a VM, and says how much DRAM it should buy.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bellows_api::{
    Advice, IMPLICIT_BLOCK, MIB, Point, Question, Refusal, State, conflict, invalid,
};
use bellows_pager::minimum_dram;
use bellows_policy::Estimate;
use bellows_runtime::Block;

use crate::daemon::Daemon;

const MAX_SECONDS: u32 = 3600;
const POLL: Duration = Duration::from_millis(100);

impl Daemon {
    /// Takes as long as the question says.
    pub fn advise(&self, name: &str, question: &Question) -> Result<Advice, Refusal> {
        if !(1..=MAX_SECONDS).contains(&question.seconds) {
            let detail = format!("seconds is 1 to {MAX_SECONDS}, not {}", question.seconds);
            return Err(invalid("seconds", detail));
        }
        if question.slowdown_percent < 0.0 {
            return Err(invalid("slowdown_percent", "a slowdown cannot be negative"));
        }
        if question.busy_cpus == 0 {
            return Err(invalid("busy_cpus", "busy_cpus is at least 1"));
        }
        let least = minimum_dram(self.vm(name)?.memory_bytes);
        if !self.surveyed.lock().insert(name.to_owned()) {
            let detail = format!("{name:?} is being surveyed already");
            return Err(conflict(None, detail));
        }
        let curve = self.survey(name, question);
        self.surveyed.lock().remove(name);
        let mut advice = advice(&curve?, least, question.slowdown_percent);
        advice.current_bytes = Some(self.current_size(name)?);
        Ok(advice)
    }

    fn current_size(&self, name: &str) -> Result<u64, Refusal> {
        let vm = self.vm(name)?;
        let block = self.block(vm.block.as_deref().unwrap_or(IMPLICIT_BLOCK))?;
        Ok(match block.name != IMPLICIT_BLOCK && block.vms.len() == 1 {
            true => block.dram_bytes,
            false => vm.used_bytes,
        })
    }

    fn survey(&self, name: &str, question: &Question) -> Result<Vec<Estimate>, Refusal> {
        let refused = |error| conflict(None, format!("cannot survey {name:?}: {error:#}"));
        (self.running_block(name)?.start_survey(name)).map_err(refused)?;
        let end = Instant::now() + Duration::from_secs(question.seconds.into());
        while Instant::now() < end {
            thread::sleep(POLL);
            self.running_block(name)?;
        }
        let survey = self.running_block(name)?.end_survey(name);
        Ok(survey.map_err(refused)?.curve(question.busy_cpus))
    }

    fn running_block(&self, name: &str) -> Result<Arc<Block>, Refusal> {
        let (vm, books) = (self.vm(name)?, self.books.lock());
        let block = vm.block.and_then(|block| books.active.get(&block).cloned());
        block
            .filter(|_| vm.state == State::Running && !books.closing)
            .ok_or_else(|| conflict(None, format!("{name:?} must run throughout its survey")))
    }
}

/// Rounds the curve to sizes that can be bought.
fn advice(curve: &[Estimate], least: u64, slowdown_percent: f64) -> Advice {
    let mut points: Vec<Point> = Vec::new();
    for estimate in curve {
        let dram_bytes = estimate.dram_bytes.max(least).next_multiple_of(MIB);
        points.pop_if(|last| last.dram_bytes == dram_bytes);
        points.push(Point {
            dram_bytes,
            slowdown_percent: 100.0 * estimate.slowdown,
        });
    }
    let enough = |point: &&Point| point.slowdown_percent <= slowdown_percent;
    let advised = points.iter().find(enough).expect("the last has no faults");
    Advice {
        advised_bytes: advised.dram_bytes,
        current_bytes: None,
        curve: points,
    }
}
