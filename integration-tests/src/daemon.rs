//! One metered `bellows serve`, and the checks that hold when it ends.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::lab::poll_interval;
use crate::meter::{self, HostMeter};
use crate::{Client, GRACE, Host, Status, files, mib, note, programs, scratch};

const POLL: Duration = Duration::from_millis(20);
const METER_INTERVAL: Duration = Duration::from_millis(10);
const TAIL_LINES: usize = 8;
const LOG: &str = "log";
const CONFIG: &str = "config.toml";
const SOCKET: &str = "api.sock";
const STATE: &str = "state";

/// A running daemon. Dropping it stops it, and prints its state unless it reached
/// [`Daemon::finish`].
pub struct Daemon<'a> {
    pub(crate) host: &'a Host,
    program: PathBuf,
    child: RefCell<Child>,
    /// Its VMs outlive it.
    durable: bool,
    dir: TempDir,
    /// Where the present daemon's part of the log begins.
    log_start: Cell<usize>,
    api: Client,
    dram: u64,
    started: Instant,
    timeout: Duration,
    meter: HostMeter,
    /// Each VM's status when it was created, which names its processes and its cgroup.
    created: RefCell<Vec<Status>>,
    /// The pagers that the test has signalled.
    victims: RefCell<Vec<u32>>,
}

impl<'a> Daemon<'a> {
    /// Starts a daemon that sells `dram` bytes, with `config` as the text of its config file. Its
    /// VMs end with it.
    pub fn start(host: &'a Host, dram: u64, config: &str) -> Result<Self> {
        Self::new(host, host.binary(), dram, config, false)
    }

    /// Starts a daemon whose VMs outlive it, until this is dropped.
    pub fn start_durable(host: &'a Host, dram: u64, config: &str) -> Result<Self> {
        Self::new(host, host.binary(), dram, config, true)
    }

    /// Like [`Self::start_durable`], but each daemon and command is whatever is then at `program`.
    pub fn start_program(host: &'a Host, program: &Path, dram: u64) -> Result<Self> {
        Self::new(host, program, dram, "", true)
    }

    fn new(host: &'a Host, program: &Path, dram: u64, config: &str, durable: bool) -> Result<Self> {
        let dir = scratch()?;
        let config = format!("dram = {dram}\nstop_vms_on_exit = {}\n{config}", !durable);
        fs::write(dir.path().join(CONFIG), config)?;
        let daemon = Self {
            host,
            program: program.to_owned(),
            child: spawn(serve_command(program, dir.path()), dir.path())?.into(),
            durable,
            log_start: Cell::new(0),
            api: Client::new(dir.path().join(SOCKET)),
            dir,
            dram,
            started: Instant::now(),
            timeout: host.timeout(),
            meter: HostMeter::start(poll_interval(METER_INTERVAL)),
            created: RefCell::default(),
            victims: RefCell::default(),
        };
        daemon.await_start()?;
        Ok(daemon)
    }

    fn await_start(&self) -> Result<()> {
        self.wait_for("the daemon to listen", || {
            if let Some(exit) = self.child.borrow_mut().try_wait()? {
                bail!("the daemon ended ({exit}): {}", self.log()?);
            }
            Ok(self.api.get("/v1/host").is_ok())
        })
    }

    /// Starts another daemon in the place of one that has been [ended](Self::end).
    pub fn restart(&self) -> Result<()> {
        self.restart_with(self.serve_command())
    }

    /// The same, with a [`Self::serve_command`] that the test has changed.
    pub fn restart_with(&self, command: Command) -> Result<()> {
        self.log_start.set(self.log()?.len());
        *self.child.borrow_mut() = spawn(command, self.dir.path())?;
        self.await_start()
    }

    /// Sends the daemon a signal, and waits for it to exit.
    pub fn end(&self, signal: Signal) -> Result<ExitStatus> {
        let mut child = self.child.borrow_mut();
        ensure!(child.try_wait()?.is_none(), "the daemon has ended");
        kill(Pid::from_raw(child.id().cast_signed()), signal)?;
        let deadline = Instant::now() + Duration::from_secs(30);
        loop {
            if let Some(exit) = child.try_wait()? {
                return Ok(exit);
            }
            ensure!(Instant::now() < deadline, "the daemon ignored {signal}");
            thread::sleep(POLL / 10);
        }
    }

    /// Gives it longer than others have.
    pub fn extend_timeout(&mut self, more: Duration) {
        self.timeout += more;
    }

    /// The daemon's process.
    pub fn pid(&self) -> u32 {
        self.child.borrow().id()
    }

    /// Kills one of its pagers.
    pub fn kill(&self, pager: u32) -> Result<()> {
        self.signal(pager, Signal::SIGKILL)
    }

    /// Like [`Self::kill`], with any signal.
    pub fn signal(&self, pager: u32, signal: Signal) -> Result<()> {
        self.spill_file(pager)
            .context("that is no pager of this daemon's")?;
        self.victims.borrow_mut().push(pager);
        Ok(kill(Pid::from_raw(pager.cast_signed()), signal)?)
    }

    /// What it and the daemons before it have logged.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.dir.path().join(LOG))?)
    }

    /// The command that would start the next daemon.
    pub fn serve_command(&self) -> Command {
        serve_command(&self.program, self.dir.path())
    }

    fn expect_no_pager_died_by_itself(&self) -> Result<()> {
        let victims = self.victims.borrow();
        for line in self.log()?.lines() {
            let is_victim = victims
                .iter()
                .any(|pid| line.contains(&format!(" pid={pid} ")));
            ensure!(is_victim || !line.contains("a pager died"), "{line}");
            let is_upgrade =
                self.program != self.host.binary() && line.contains("the pager speaks protocol");
            // A daemon does not learn which pager died before it started.
            let has_cause = !victims.is_empty() || is_upgrade;
            ensure!(has_cause || !line.contains("replacing a pager"), "{line}");
        }
        Ok(())
    }

    /// A path to the first spill file that one of its pagers has.
    pub fn spill_file(&self, pager: u32) -> Result<PathBuf> {
        let is_spill = |fd: &PathBuf| {
            let on_disk = fd
                .metadata()
                .is_ok_and(|file| file.is_file() && file.nlink() == 0);
            on_disk
                && fs::read_link(fd).is_ok_and(|to| !to.to_string_lossy().starts_with("/memfd:"))
        };
        let fds = fs::read_dir(format!("/proc/{pager}/fd"))?.flatten();
        let found = fds.map(|fd| fd.path()).find(is_spill);
        found.context("the pager has no spill file")
    }

    /// The VMMs that hold a lease in its state directory, whether or not it knows of them.
    pub fn vmms(&self) -> Result<Vec<u64>> {
        let holds_lease = |pid: &u32| {
            let fds = fs::read_dir(format!("/proc/{pid}/fd"))
                .into_iter()
                .flatten();
            let mut files = fds.filter_map(|fd| fs::read_link(fd.ok()?.path()).ok());
            let is_lease = |file: &Path| file.to_string_lossy().contains(".lease");
            files.any(|file| file.starts_with(self.state_dir()) && is_lease(&file))
        };
        let others = meter::processes().filter(|&pid| pid != self.pid());
        Ok(others.filter(holds_lease).map(u64::from).collect())
    }

    /// A `bellows` command that talks to it.
    pub fn command(&self, name: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.arg(name).env("BELLOWS_SOCKET", self.socket());
        command
    }

    /// Its state directory.
    pub fn state_dir(&self) -> PathBuf {
        self.dir.path().join(STATE)
    }

    /// The pagers that it has started and that still run.
    pub fn pagers(&self) -> Vec<u32> {
        meter::children(self.pid())
            .filter(meter::is_pager)
            .collect()
    }

    /// The TCP address that it listens on.
    pub fn address(&self) -> Result<SocketAddr> {
        let mut address = None;
        // It answers a moment before it says where.
        self.wait_for("its address in the log", || {
            let log = self.log()?;
            let url = log[self.log_start.get()..].split_once("://");
            address = url.and_then(|(_, rest)| rest.split('"').next()?.parse().ok());
            Ok(address.is_some())
        })?;
        address.context("it has no address")
    }

    /// Where its API is.
    pub fn socket(&self) -> PathBuf {
        self.dir.path().join(SOCKET)
    }

    /// Its API.
    pub fn api(&self) -> &Client {
        &self.api
    }

    pub(crate) fn check_deadline(&self, awaited: &str) -> Result<()> {
        let timeout = self.timeout;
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
            thread::sleep(poll_interval(POLL));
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

    /// Meters a VM's present pager from now on, and expects its processes to go with the daemon.
    pub fn meter(&self, status: &Status) -> Result<()> {
        let pager = status.pager_pid.context("there is no pager")?;
        self.meter.peaks().pagers.entry(pager).or_default();
        self.created.borrow_mut().push(status.clone());
        Ok(())
    }

    /// Checks that a pager's block has stayed within `dram` and the grace since the last check.
    pub fn expect_peak_within(&self, pager: u32, dram: u64) -> Result<()> {
        // A check may come sooner after the last than the meter's next sample.
        self.meter.sample();
        let peak = self
            .meter
            .peaks()
            .pagers
            .get_mut(&pager)
            .map(std::mem::take);
        let peak = peak.context("the pager was replaced")?;
        note!("peak {} of {}", mib(peak), mib(dram));
        ensure!(peak > 0, "the meter never saw the block");
        ensure!(peak <= dram + GRACE, "the block went over its limit");
        Ok(())
    }

    /// Meters only ten times a second from now on, and forgets the peaks so far. A benchmark of
    /// many guests would otherwise measure the meter.
    pub fn meter_slowly(&mut self) {
        self.meter = HostMeter::start(10 * METER_INTERVAL);
    }

    /// The processes, memfds, files and cgroups that VMs have, or have left behind.
    pub fn traces(&self) -> Result<Vec<String>> {
        let (pid, created) = (self.pid(), self.created.borrow());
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

    /// Stops the daemon, and checks that its blocks together never took more than its DRAM, that no
    /// pager died unless it was killed, and that nothing is left.
    pub fn finish(self) -> Result<()> {
        let peak = self.meter.peaks().host;
        // A caller that boots no VM through this has to check their limits itself.
        if peak > 0 {
            note!("host: peak {} of {}", mib(peak), mib(self.dram));
        }
        ensure!(peak <= self.dram, "the blocks took more than the host has");
        let exit = self.stop()?;
        ensure!(exit.success(), "the daemon ended with {exit}");
        self.expect_no_pager_died_by_itself()?;
        let traces = self.traces()?;
        ensure!(traces.is_empty(), "the daemon left {traces:?}");
        Ok(())
    }

    fn stop(&self) -> Result<ExitStatus> {
        if self.durable {
            for vm in self.api.get("/v1/vms")?.as_array().into_iter().flatten() {
                let name = vm["name"].as_str().unwrap_or_default();
                let answer =
                    (self.api).request("DELETE", &format!("/v1/vms/{name}"), &Value::Null)?;
                // A wrapped VM whose VMM has ended leaves by itself.
                let has_left = answer.status == 404 && vm["wrapped"] == true;
                ensure!(answer.status < 300 || has_left, "{answer:?}");
            }
        }
        self.end(Signal::SIGTERM)
    }

    fn dump(&self) -> Result<()> {
        note_tail("daemon", &self.log()?);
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
        if matches!(self.child.get_mut().try_wait(), Ok(None)) {
            let _ = self.dump();
            // Only an orderly end removes the VMs' cgroups.
            let _ = self.stop();
        }
        let _ = self.child.get_mut().kill();
        let _ = self.child.get_mut().wait();
        // Their pagers then leave by themselves.
        let vmms = self.vmms().into_iter().flatten();
        for vmm in vmms.flat_map(i32::try_from) {
            let _ = kill(Pid::from_raw(vmm), Signal::SIGKILL);
        }
    }
}

fn serve_command(program: &Path, dir: &Path) -> Command {
    let mut command = Command::new(program);
    command.arg("serve");
    for (flag, name) in [
        ("--socket", SOCKET),
        ("--state-dir", STATE),
        ("--config", CONFIG),
    ] {
        command.arg(flag).arg(dir.join(name));
    }
    command
}

fn spawn(mut command: Command, dir: &Path) -> Result<Child> {
    let log = File::options()
        .create(true)
        .append(true)
        .open(dir.join(LOG))?;
    command
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log);
    programs::spawn_tied(&mut command)
}

pub(crate) fn note_tail(title: &str, text: &str) {
    note!("--- {title}");
    for line in text
        .lines()
        .skip(text.lines().count().saturating_sub(TAIL_LINES))
    {
        note!("{}", line.replace(char::is_control, " "));
    }
}

/// Adds the files under `folder`, but for those that a daemon with no VM keeps.
fn list_data(folder: &Path, paths: &mut Vec<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let metadata = entry.metadata()?;
        if [
            "lock",
            "state.json",
            "tickets.json",
            ".draft",
            "blocks",
            "usage",
        ]
        .map(Into::<std::ffi::OsString>::into)
        .contains(&entry.file_name())
        {
            continue;
        }
        if metadata.is_dir() {
            list_data(&entry.path(), paths)?;
        } else {
            paths.push(entry.path());
        }
    }
    Ok(())
}
