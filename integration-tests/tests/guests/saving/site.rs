//! Daemons that can reach each other, a folder that they share, and what tests do with both.

use std::fs::{self, File};
use std::process::Command;

use anyhow::{Result, ensure};
use bellows_integration_tests::{Daemon, Guest, Host, MIB, Tenant, Vm, output, scratch};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

pub const TOKEN: &str = "a-token-for-these-tests";
/// A guest that takes little time to boot, to save and to check.
pub const SMALL: &str = "fill:size=44M wait verify";

pub struct Site<'a> {
    host: &'a Host,
    dir: TempDir,
}

impl<'a> Site<'a> {
    pub fn new(host: &'a Host) -> Result<Self> {
        let site = Self {
            host,
            dir: scratch()?,
        };
        fs::write(site.path("token"), TOKEN)?;
        Ok(site)
    }

    pub fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.dir.path().display())
    }

    /// The names of its files that end so.
    pub fn files(&self, suffix: &str) -> Result<Vec<String>> {
        let names = fs::read_dir(&self.dir)?.flatten();
        let names = names.filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<_> = names.filter(|name| name.ends_with(suffix)).collect();
        names.sort();
        Ok(names)
    }

    pub fn disk(&self, name: &str) -> Result<String> {
        File::create(self.path(name))?.set_len(4 * MIB)?;
        Ok(self.path(name))
    }

    pub fn daemon(&self) -> Result<Daemon<'a>> {
        self.daemon_with(512 * MIB, "")
    }

    /// One that listens on loopback, and whose VMs outlive it.
    pub fn daemon_with(&self, dram: u64, config: &str) -> Result<Daemon<'a>> {
        let token = self.path("token");
        let config = format!("listen = \"127.0.0.1:0\"\ntoken_file = {token:?}\n{config}");
        Daemon::start_durable(self.host, dram, &config)
    }
}

/// What these tests do with a daemon.
pub trait Operate {
    /// Runs a command that must succeed. No word of `line` has a space in it.
    fn run(&self, line: &str) -> Result<String>;
    /// Runs one that must be refused in these words.
    fn refuses(&self, line: &str, words: &str) -> Result<()>;
    fn prepare(&self, line: &str) -> Command;
    /// A VM's status, or null if there is no such VM.
    fn status(&self, name: &str) -> Result<Value>;
    fn expect_state(&self, name: &str, state: &str) -> Result<Value>;
    /// Replaces it with one that has these fail points, as its new pagers have too.
    fn restart_failing(&self, points: &str) -> Result<()>;
    fn kill_and_restart(&self) -> Result<()>;
    fn transfers(&self) -> Result<Vec<Value>>;
    /// Boots a VM named `vm` whose memory is partly compressed.
    fn boot_small(&self, disks: &[&str], steps: &str) -> Result<Vm<Tenant<'_>>>;
    /// Lets a bare guest past its last `wait`, and expects its data to be intact.
    fn expect_intact(&self, name: &str) -> Result<()>;
}

impl Operate for Daemon<'_> {
    fn run(&self, line: &str) -> Result<String> {
        output(&mut self.prepare(line))
    }

    fn refuses(&self, line: &str, words: &str) -> Result<()> {
        let ending = self.prepare(line).output()?;
        let said = String::from_utf8_lossy(&ending.stderr);
        ensure!(
            ending.status.code() == Some(1) && said.contains(words),
            "`{line}` was not refused with {words:?}: {ending:?}"
        );
        Ok(())
    }

    fn prepare(&self, line: &str) -> Command {
        let mut words = line.split_whitespace();
        let mut command = self.command(words.next().unwrap_or_default());
        command.args(words);
        command
    }

    fn status(&self, name: &str) -> Result<Value> {
        let vms: Vec<Value> = serde_json::from_value(self.api().get("/v1/vms")?)?;
        Ok((vms.into_iter().find(|vm| vm["name"] == name)).unwrap_or_default())
    }

    fn expect_state(&self, name: &str, state: &str) -> Result<Value> {
        let status = self.status(name)?;
        let (is, reason) = (&status["state"], &status["reason"]);
        ensure!(is == state, "{name} is {is} and not {state}: {reason}");
        Ok(status)
    }

    fn restart_failing(&self, points: &str) -> Result<()> {
        self.end(Signal::SIGKILL)?;
        let mut command = self.serve_command();
        command.env("FAILPOINTS", points);
        self.restart_with(command)
    }

    fn kill_and_restart(&self) -> Result<()> {
        self.restart_failing("")
    }

    fn transfers(&self) -> Result<Vec<Value>> {
        Ok(serde_json::from_value(self.api().get("/v1/transfers")?)?)
    }

    fn boot_small(&self, disks: &[&str], steps: &str) -> Result<Vm<Tenant<'_>>> {
        let request = json!({"name": "vm", "memory": "64M", "dram": "36M", "disks": disks});
        self.boot_bare(request, steps)
    }

    fn expect_intact(&self, name: &str) -> Result<()> {
        self.resumed(name, Guest::Bare)?.finish_workload()
    }
}
