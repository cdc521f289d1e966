//! A guest whose console is the standard input and output of any command, with nothing metering it.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::lines::Lines;
use crate::vm::Guest;
use crate::{Client, Host, Link, Status, Vm, programs};

const POLL: Duration = Duration::from_secs(1);

/// A VMM, or `bellows run`. Dropping it kills that process.
pub struct Piped {
    child: Child,
    console: Lines,
    client: Option<Client>,
    deadline: Instant,
}

impl Piped {
    /// Starts a command that boots Linux with [`linux_cmdline`](crate::linux_cmdline), and returns
    /// once that takes commands. Its status is asked for on `socket`.
    pub fn boot(host: &Host, command: &mut Command, socket: Option<PathBuf>) -> Result<Vm<Self>> {
        let mut vm = Self::start(host, command, socket)?;
        vm.await_boot().map(|()| vm)
    }

    /// Like [`Self::boot`], and returns at once.
    pub fn start(host: &Host, command: &mut Command, socket: Option<PathBuf>) -> Result<Vm<Self>> {
        let mut child = programs::spawn_tied(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let run = Self {
            console: Lines::follow(child.stdout.take().expect("it is piped")),
            child,
            client: socket.map(Client::new),
            deadline: Instant::now() + host.timeout(),
        };
        Ok(Vm::running(run, Guest::Linux))
    }
}

impl Link for Piped {
    fn keep_waiting(&mut self, awaited: &str) -> Result<()> {
        if let Some(exit) = self.child.try_wait()? {
            let last = &self.console.seen[self.console.seen.len().saturating_sub(60)..];
            bail!(
                "the VM ended ({exit}) before {awaited}:\n{}",
                last.join("\n")
            );
        }
        ensure!(
            Instant::now() < self.deadline,
            "timed out waiting for {awaited}"
        );
        Ok(())
    }

    fn next_line(&mut self, awaited: &str) -> Result<String> {
        loop {
            if let Some(line) = self.console.next(POLL) {
                return Ok(line);
            }
            self.keep_waiting(awaited)?;
        }
    }

    fn send(&mut self, line: &str) -> Result<()> {
        let keyboard = self.child.stdin.as_mut().expect("it is piped");
        writeln!(keyboard, "{line}").context("cannot write to the console")
    }

    fn status(&mut self) -> Result<Status> {
        let client = self
            .client
            .as_ref()
            .context("a VM without Bellows has no status")?;
        Ok(serde_json::from_value(client.get("/v1/vms/vm")?)?)
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
