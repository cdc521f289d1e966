//! Watches a VM that has no daemon, until it ends.

use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use bellows_api::{State, VmStatus};
use bellows_runtime::{StatusReader, Vm};

use super::output::{complain, say};
use super::signals::{self, Interrupted};

const WATCH_INTERVAL: Duration = Duration::from_millis(20);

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

/// Shows `observe` the status until the VM ends, `observe` fails or a signal arrives. Leaves no
/// process behind and the last status in `status`, and succeeds only after a power-off. `boot_again`
/// launches the VM once more, if its VMM does not outlive a reboot.
pub(super) fn watch(
    mut vm: Vm,
    status: &mut VmStatus,
    mut boot_again: impl FnMut(StatusReader) -> Result<Vm>,
    mut observe: impl FnMut(&VmStatus) -> Result<()>,
) -> Result<()> {
    let reader = vm.status_reader();
    let mut deaths = PagerDeaths::default();
    let result = (|| loop {
        signals::check()?;
        let status = reader.read();
        deaths.tell(&status);
        match status.state {
            _ if vm.is_between_boots() => vm = boot_again(reader.clone())?,
            State::Stopped => return Ok(()),
            State::Failed => bail!(status.reason.unwrap_or_default()),
            State::Starting | State::Running | State::Paused => observe(&status)?,
        }
        thread::sleep(WATCH_INTERVAL);
    })();
    vm.stop();
    *status = reader.read();
    // A slow reader gets all of the guest's output, unless the user has lost patience.
    while !vm.console_is_drained() && signals::check().is_ok() {
        thread::sleep(WATCH_INTERVAL / 10);
    }
    result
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
        (Err(error), Err(_)) => complain(error),
        (Ok(()), _) => {}
    }
    result
}
