//! A guest whose VMM has its console on a terminal, as with a wrapped one that has no daemon.

use std::fs::File;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use nix::pty::openpty;
use nix::sys::termios::{SetArg, cfmakeraw, tcgetattr, tcsetattr};

use crate::lines::Lines;
use crate::link::Link;
use crate::vm::Guest;
use crate::{Host, Status, Vm};

/// A terminal that passes bytes unchanged: the test's end, and the VMM's.
pub fn raw_terminal() -> Result<(File, File)> {
    let ends = openpty(None, None)?;
    let mut settings = tcgetattr(&ends.slave)?;
    cfmakeraw(&mut settings);
    tcsetattr(&ends.slave, SetArg::TCSANOW, &settings)?;
    // Unlike the originals, copies are closed in the programs that other tests start.
    Ok((
        ends.master.try_clone()?.into(),
        ends.slave.try_clone()?.into(),
    ))
}

/// A console, with nothing to ask for a status.
pub struct Terminal {
    keyboard: File,
    screen: Lines,
    deadline: Instant,
}

impl Terminal {
    /// Waits for the bare guest at the other end to boot.
    pub fn await_bare(host: &Host, ours: File) -> Result<Vm<Self>> {
        let mut vm = Self::running_bare(host, ours)?;
        vm.await_boot().map(|()| vm)
    }

    /// The same for one that has booted elsewhere.
    pub fn running_bare(host: &Host, ours: File) -> Result<Vm<Self>> {
        let terminal = Self {
            screen: Lines::follow(ours.try_clone()?),
            keyboard: ours,
            deadline: Instant::now() + host.timeout(),
        };
        Ok(Vm::running(terminal, Guest::Bare))
    }
}

impl Link for Terminal {
    fn keep_waiting(&mut self, awaited: &str) -> Result<()> {
        ensure!(
            Instant::now() < self.deadline,
            "timed out waiting for {awaited}"
        );
        Ok(())
    }

    fn next_line(&mut self, awaited: &str) -> Result<String> {
        let line = (self.screen).next(self.deadline.saturating_duration_since(Instant::now()));
        line.with_context(|| format!("no sign of {awaited}, after {:?}", self.screen.seen))
    }

    fn send(&mut self, line: &str) -> Result<()> {
        Ok(writeln!(self.keyboard, "{line}")?)
    }

    fn status(&mut self) -> Result<Status> {
        bail!("a VM with no daemon has no status")
    }
}
