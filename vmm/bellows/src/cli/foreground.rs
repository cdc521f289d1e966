//! One VM in a block of its own, watched until it ends: what `run` and `demo` have in common.

use std::io::Write;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bellows_policy::{Objectives, PAGE_BYTES};

use super::say;
use super::signals::{self, Interrupted};
use crate::block::{Afterlife, Block, Nursery};
use crate::driver::Driver;
use crate::size::{MIB, Size};
use crate::spec::{self, VmSpec};
use crate::status::{State, VmStatus};
use crate::vm::{Backing, Vm};

const WATCH_INTERVAL: Duration = Duration::from_millis(20);

/// The sizes on a command line, checked against each other.
pub(super) struct Purchase {
    pub(super) memory_bytes: u64,
    pub(super) objectives: Objectives,
}

impl Purchase {
    pub(super) fn new(memory: Size, dram: Size, min_uncompressed: Option<Size>) -> Result<Self> {
        spec::check_memory_range(memory.0)?;
        let memory_bytes = memory.0 / MIB * MIB;
        let minimum = Size(bellows_pager::minimum_dram(memory_bytes));
        ensure!(
            dram.0 >= minimum.0,
            "--dram {dram} is below the minimum of {minimum} for {memory} of memory"
        );
        let most = Size(spec::MAX_MEMORY);
        ensure!(
            dram.0 <= most.0,
            "--dram {dram} is above the maximum of {most}"
        );
        let uncompressed = min_uncompressed.unwrap_or(Size(0));
        ensure!(
            uncompressed.0 <= dram.0,
            "--min-uncompressed {uncompressed} is more than --dram {dram}"
        );
        let objectives = Objectives {
            min_uncompressed_bytes: uncompressed.0,
            ..Objectives::new(dram.0 / PAGE_BYTES * PAGE_BYTES)
        };
        Ok(Self {
            memory_bytes,
            objectives,
        })
    }
}

/// Stands in for the daemon's log. It counts the restarts that have been told.
#[derive(Default)]
pub(super) struct PagerDeaths(u64);

impl PagerDeaths {
    pub(super) fn tell(&mut self, status: &VmStatus) {
        let told = std::mem::replace(&mut self.0, status.pager_restarts);
        if let Some(death) = status.pager_death.as_ref().filter(|_| self.0 > told) {
            say(format_args!("a pager died, and is replaced: {death}"));
        }
    }
}

pub(super) struct Foreground {
    pub(super) vm: Vm,
}

impl Foreground {
    pub(super) fn start(
        driver: &dyn Driver,
        spec: &VmSpec,
        backing: Backing,
        purchase: &Purchase,
        console: impl Write + Send + 'static,
    ) -> Result<Self> {
        signals::check()?;
        let block = Arc::new(Block::start(
            Nursery::new(Afterlife::None, None)?,
            purchase.objectives,
        )?);
        Ok(Self {
            vm: Vm::start(driver, spec, backing, block, Box::new(console), None)?,
        })
    }

    /// Shows `observe` the status until the VM ends, `observe` fails or a signal arrives. Leaves
    /// no process behind and the last status in `status`, and succeeds only after a power-off.
    pub(super) fn watch(
        mut self,
        status: &mut VmStatus,
        mut observe: impl FnMut(&VmStatus) -> Result<()>,
    ) -> Result<()> {
        let reader = self.vm.status_reader();
        let mut deaths = PagerDeaths::default();
        let result = (|| loop {
            signals::check()?;
            let status = reader.read();
            deaths.tell(&status);
            match status.state {
                State::Stopped => return Ok(()),
                State::Failed => bail!(status.reason.unwrap_or_default()),
                State::Starting | State::Running | State::Paused => observe(&status)?,
            }
            thread::sleep(WATCH_INTERVAL);
        })();
        self.vm.stop();
        *status = reader.read();
        // A slow reader gets all of the guest's output, unless the user has lost patience.
        while !self.vm.console_is_drained() && signals::check().is_ok() {
            thread::sleep(WATCH_INTERVAL / 10);
        }
        result
    }
}

/// Records in `status` how a command ended, and then has the report written.
pub(super) fn conclude(
    result: Result<()>,
    status: &mut VmStatus,
    write_report: impl FnOnce(&VmStatus) -> Result<()>,
) -> Result<()> {
    // Ctrl-C also reaches the image builder's tools, whose failure is then not the news.
    let result = result.map_err(|error| signals::check().err().map_or(error, Into::into));
    if let Err(error) = &result {
        status.state = if error.is::<Interrupted>() {
            State::Stopped
        } else {
            State::Failed
        };
        status.reason = Some(format!("{error:#}"));
    }
    match (write_report(status), &result) {
        (Err(error), Ok(())) => return Err(error),
        (Err(error), Err(_)) => say(format_args!("error: {error:#}")),
        (Ok(()), _) => {}
    }
    result
}
