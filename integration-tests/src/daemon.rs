//! One metered `bellows serve`, and the checks that hold when it ends.

use std::cell::RefCell;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_workload::Event;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::meter::{self, HostMeter};
use crate::vm::{Guest, linux_cmdline};
use crate::{Client, Host, Status, Tenant, Vm, files, mib, note, programs, scratch};

const POLL: Duration = Duration::from_millis(20);
const METER_INTERVAL: Duration = Duration::from_millis(10);
const TAIL_LINES: usize = 8;
const LOG: &str = "log";
const STATE: &str = "state";

/// A running daemon. Dropping it stops it, and prints its state unless it reached
/// [`Daemon::finish`].
pub struct Daemon<'a> {
    host: &'a Host,
    child: Child,
    dir: TempDir,
    api: Client,
    dram: u64,
    started: Instant,
    meter: HostMeter,
    /// Each VM's status when it was created, which names its processes and its cgroup.
    created: RefCell<Vec<Status>>,
}

impl<'a> Daemon<'a> {
    /// Starts a daemon that sells `dram` bytes, with `config` as the text of its config file.
    pub fn start(host: &'a Host, dram: u64, config: &str) -> Result<Self> {
        let dir = scratch()?;
        let path = |name| dir.path().join(name);
        fs::write(path("config.toml"), config)?;
        let mut command = Command::new(host.binary());
        command.args(["serve", "--dram", &format!("{}K", dram >> 10)]);
        command.arg("--socket").arg(path("api.sock"));
        command.arg("--state-dir").arg(path(STATE));
        command.arg("--config").arg(path("config.toml"));
        let log = File::create(path(LOG))?;
        command
            .stdin(Stdio::null())
            .stdout(log.try_clone()?)
            .stderr(log);
        let mut daemon = Self {
            host,
            child: programs::spawn_tied(&mut command)?,
            api: Client::new(path("api.sock")),
            dir,
            dram,
            started: Instant::now(),
            meter: HostMeter::start(METER_INTERVAL),
            created: RefCell::default(),
        };
        while daemon.api.get("/v1/host").is_err() {
            if let Some(exit) = daemon.child.try_wait()? {
                let log = fs::read_to_string(daemon.dir.path().join(LOG))?;
                bail!("the daemon ended ({exit}): {log}");
            }
            daemon.check_deadline("the daemon to listen")?;
            thread::sleep(POLL);
        }
        Ok(daemon)
    }

    /// Its API.
    pub fn api(&self) -> &Client {
        &self.api
    }

    pub(crate) fn check_deadline(&self, awaited: &str) -> Result<()> {
        let timeout = self.host.timeout();
        ensure!(
            self.started.elapsed() < timeout,
            "timed out after {timeout:?}, waiting for {awaited}"
        );
        Ok(())
    }

    /// Polls until what `awaited` describes has happened.
    pub fn wait_for(&self, awaited: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        while !done()? {
            self.check_deadline(awaited)?;
            thread::sleep(POLL);
        }
        Ok(())
    }

    /// Completes a body of `POST /v1/vms` so that it runs `steps` in the bare guest.
    pub fn bare_request(&self, mut request: Value, steps: &str) -> Result<Value> {
        self.host.require_vmm()?;
        request["kernel"] = json!(bellows_images::bare_image()?);
        request["cmdline"] = json!(steps);
        request["vmm"] = json!(self.host.vmm.name());
        Ok(request)
    }

    /// Creates a bare guest, and returns at the first `wait` of its `steps`.
    pub fn boot_bare(&self, request: Value, steps: &str) -> Result<Vm<Tenant<'_>>> {
        let mut vm = self.boot(&self.bare_request(request, steps)?, Guest::Bare)?;
        vm.await_event(Event::Waiting)?;
        Ok(vm)
    }

    /// Creates a Linux guest, and returns once it takes commands.
    pub fn boot_linux(&self, mut request: Value) -> Result<Vm<Tenant<'_>>> {
        self.host.require_linux()?;
        request["cmdline"] = json!(linux_cmdline());
        request["vmm"] = json!(self.host.vmm.name());
        self.boot(&request, Guest::Linux)
    }

    fn boot(&self, request: &Value, guest: Guest) -> Result<Vm<Tenant<'_>>> {
        let name = request["name"].as_str().context("the VM has no name")?;
        self.api.post("/v1/vms", request)?;
        let mut vm = Vm::booted(Tenant::connect(self, name)?, guest)?;
        let status = vm.status()?;
        let pager = status.pager_pid.context("there is no pager")?;
        self.meter.peaks().pagers.entry(pager).or_default();
        self.created.borrow_mut().push(status);
        Ok(vm)
    }

    /// The most that a pager's block has taken since this was last called.
    pub(crate) fn take_peak(&self, pager: u32) -> Result<u64> {
        let mut peaks = self.meter.peaks();
        let peak = peaks.pagers.get_mut(&pager);
        Ok(std::mem::take(peak.context("the pager was replaced")?))
    }

    /// Meters only ten times a second from now on, and forgets the peaks so far. A benchmark of
    /// many guests would otherwise measure the meter.
    pub fn meter_slowly(&mut self) {
        self.meter = HostMeter::start(10 * METER_INTERVAL);
    }

    /// The processes, memfds, files and cgroups that VMs have, or have left behind.
    pub fn traces(&self) -> Result<Vec<String>> {
        let (pid, created) = (self.child.id(), self.created.borrow());
        let known = created.iter().flat_map(|vm| [vm.vmm_pid, vm.pager_pid]);
        let mut traces: Vec<_> = meter::children(pid)
            .chain(
                known
                    .flatten()
                    .filter(|&pid| meter::rss_anon(pid).is_some()),
            )
            .map(|pid| format!("process {pid}"))
            .collect();
        let memfds = files::memfds(pid).unwrap_or_default();
        traces.extend(memfds.into_iter().map(|(name, _)| format!("memfd {name}")));
        let mut paths: Vec<_> = created.iter().filter_map(|vm| vm.cgroup.clone()).collect();
        list_data(&self.dir.path().join(STATE), &mut paths)?;
        paths.retain(|path| path.exists());
        traces.extend(paths.iter().map(|path| path.display().to_string()));
        Ok(traces)
    }

    /// Stops the daemon, and checks that its blocks together never took more than its DRAM and that
    /// nothing is left.
    pub fn finish(mut self) -> Result<()> {
        let peak = self.meter.peaks().host;
        note!("host: peak {} of {}", mib(peak), mib(self.dram));
        ensure!(peak <= self.dram, "the blocks took more than the host has");
        self.stop()?;
        let exit = self.child.wait()?;
        ensure!(exit.success(), "the daemon ended with {exit}");
        let traces = self.traces()?;
        ensure!(traces.is_empty(), "the daemon left {traces:?}");
        Ok(())
    }

    fn stop(&mut self) -> Result<()> {
        ensure!(self.child.try_wait()?.is_none(), "the daemon has ended");
        kill(
            Pid::from_raw(self.child.id().cast_signed()),
            Signal::SIGTERM,
        )?;
        let deadline = Instant::now() + Duration::from_secs(30);
        while self.child.try_wait()?.is_none() {
            ensure!(Instant::now() < deadline, "the daemon ignored SIGTERM");
            thread::sleep(POLL);
        }
        Ok(())
    }

    fn dump(&self) -> Result<()> {
        note_tail("daemon", &fs::read_to_string(self.dir.path().join(LOG))?);
        note!("{}", self.api.get("/v1/host")?);
        for vm in self.api.get("/v1/vms")?.as_array().into_iter().flatten() {
            let name = vm["name"].as_str().unwrap_or_default();
            note_tail(name, &self.api.text(&format!("/v1/vms/{name}/log"))?);
            note!("{vm}");
        }
        Ok(())
    }
}

impl Drop for Daemon<'_> {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.dump();
            // Only an orderly end removes the VMs' cgroups.
            let _ = self.stop();
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn note_tail(title: &str, text: &str) {
    note!("--- {title}");
    for line in text
        .lines()
        .skip(text.lines().count().saturating_sub(TAIL_LINES))
    {
        note!("{}", line.replace(char::is_control, " "));
    }
}

/// Adds the files under `folder` that are not empty, which leaves out the daemon's lock.
fn list_data(folder: &Path, paths: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if metadata.is_dir() {
            list_data(&entry.path(), paths)?;
        } else if metadata.len() > 0 {
            paths.push(entry.path());
        }
    }
    Ok(())
}
