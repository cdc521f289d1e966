//! One metered `bellows` process, and the checks that hold however it ends.

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;

use crate::lab::poll_interval;
use crate::lines::Lines;
use crate::link::Link;
use crate::meter::{self, Meter};
use crate::{Client, GRACE, Host, MIB, Status, is_full_run, mib, note, scratch};

const MAX_OVERHEAD: u64 = 16 * MIB;
/// The part that is not code. Only a full run has an optimised program, whose code is bounded too.
const MAX_PRIVATE_OVERHEAD: u64 = MAX_OVERHEAD / 2;
const POLL: Duration = Duration::from_millis(50);
const TAIL_LINES: usize = 15;
const REPORT: &str = "report.json";
const SOCKET: &str = "vm.sock";

/// How a run ended.
#[derive(Debug)]
pub struct Ending {
    /// All of standard output.
    pub console: Vec<String>,
    /// Standard error, less the notices that came before the guest was ready.
    pub errors: Vec<String>,
    /// The text of the `--report` file.
    pub report: String,
    /// The status in that file.
    pub status: Status,
}

/// A running `bellows`. Dropping it kills it, and prints its last output unless it passed
/// [`Run::finish`].
pub struct Run {
    child: Child,
    /// Its working folder, which also takes its spill, socket and report.
    dir: TempDir,
    dram: u64,
    started: Instant,
    timeout: Duration,
    console: Lines,
    errors: Lines,
    notices: usize,
    meter: Option<Meter>,
    children: Vec<u32>,
    cgroup: Option<PathBuf>,
    last_status: String,
    peak_overhead: u64,
    peak_private_overhead: u64,
    /// How many pagers the test has signalled.
    pager_kills: u64,
    passed: bool,
}

impl Run {
    /// Starts `bellows demo --guest GUEST` with its default sizes, and holds it to `dram` bytes.
    pub fn demo(host: &Host, guest: &str, dram: u64) -> Result<Self> {
        match guest {
            "linux" => host.require_linux()?,
            _ => host.require_vmm()?,
        }
        let mut command = Command::new(host.binary());
        Self::start(host, command.args(["demo", "--guest", guest]), dram)
    }

    pub(crate) fn with_socket(host: &Host, command: &mut Command, dram: u64) -> Result<Self> {
        Self::start(host, command.args(["--socket", SOCKET]), dram)
    }

    fn start(host: &Host, command: &mut Command, dram: u64) -> Result<Self> {
        let dir = scratch()?;
        command
            .args([
                "--vmm",
                host.vmm.name(),
                "--report",
                REPORT,
                "--spill-dir",
                ".",
            ])
            // A developer's RUST_BACKTRACE would page in the unwinding tables at each handled error.
            .env("RUST_LIB_BACKTRACE", "0")
            .current_dir(dir.path())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = crate::programs::spawn_tied(command)?;
        Ok(Self {
            console: Lines::follow(child.stdout.take().expect("it is piped")),
            errors: Lines::follow(child.stderr.take().expect("it is piped")),
            meter: Some(Meter::start(child.id())),
            child,
            dir,
            dram,
            started: Instant::now(),
            timeout: host.timeout(),
            notices: 0,
            children: Vec::new(),
            cgroup: None,
            last_status: String::new(),
            peak_overhead: 0,
            peak_private_overhead: 0,
            pager_kills: 0,
            passed: false,
        })
    }

    pub(crate) fn extend_timeout(&mut self, more: Duration) {
        self.timeout += more;
    }

    fn socket(&self) -> PathBuf {
        self.dir.path().join(SOCKET)
    }

    fn check_deadline(&self, awaited: &str) -> Result<()> {
        ensure!(
            self.started.elapsed() < self.timeout,
            "timed out after {:?}, waiting for {awaited}",
            self.timeout
        );
        Ok(())
    }

    fn record_status(&mut self, json: String) -> Result<Status> {
        self.last_status = json;
        let status: Status = serde_json::from_str(&self.last_status)?;
        self.cgroup = status.cgroup.clone().or(self.cgroup.take());
        self.peak_overhead = self.peak_overhead.max(status.overhead_bytes);
        if let Some(code_kib) = meter::status_field(self.child.id(), "RssFile:") {
            let private = status.overhead_bytes.saturating_sub(code_kib << 10);
            self.peak_private_overhead = self.peak_private_overhead.max(private);
        }
        Ok(status)
    }

    /// Signals `bellows` itself, or with `child` a process that it started.
    pub(crate) fn signal(&mut self, child: Option<u32>, signal: Signal) -> Result<()> {
        ensure!(
            self.child.try_wait()?.is_none(),
            "bellows ended before {signal}"
        );
        let bellows = self.child.id();
        if let Some(child) = child {
            ensure!(
                meter::children(bellows).any(|pid| pid == child),
                "process {child} is not a child of bellows"
            );
            self.pager_kills += u64::from(meter::is_pager(&child));
        }
        let pid = Pid::from_raw(child.unwrap_or(bellows).cast_signed());
        Ok(kill(pid, signal)?)
    }

    /// Waits for exit status `code`, prints the figures, and checks that the limit held throughout,
    /// that no pager died unless it was killed, and that no process or file is left.
    pub fn finish(mut self, code: i32) -> Result<Ending> {
        let exit = loop {
            if let Some(exit) = self.child.try_wait()? {
                break exit;
            }
            self.check_deadline("bellows to exit")?;
            thread::sleep(POLL);
        };
        let (peak, samples) = self.meter.take().expect("it is metered").finish()?;
        self.console.drain(Duration::from_secs(1));
        self.errors.drain(Duration::from_secs(1));
        ensure!(
            exit.code() == Some(code),
            "bellows ended with {exit}, not {code}"
        );
        let report = fs::read_to_string(self.dir.path().join(REPORT)).context("no report")?;
        let status = self.record_status(report.clone())?;
        note!(
            "peak {} of {} in {samples} samples (files {}, pager {}); reported {}; \
             overhead {}, {} without code; {:.1} s",
            mib(peak.total()),
            mib(self.dram),
            mib(peak.files.total()),
            mib(peak.pager_anon),
            mib(status.peak_used_bytes),
            mib(self.peak_overhead),
            mib(self.peak_private_overhead),
            self.started.elapsed().as_secs_f64()
        );
        ensure!(
            status.pager_restarts <= self.pager_kills,
            "a pager died by itself: {:?}",
            self.errors.seen
        );
        let limit = self.dram + GRACE;
        ensure!(peak.files.ram > 0, "the meter never saw the guest's RAM");
        ensure!(
            peak.total() <= limit,
            "the kernel counted more than {limit}: {peak:?}"
        );
        ensure!(
            status.peak_used_bytes <= limit,
            "the reported peak is over {limit}"
        );
        let most = if is_full_run() {
            MAX_OVERHEAD
        } else {
            u64::MAX
        };
        ensure!(
            (1..most).contains(&self.peak_overhead)
                && self.peak_private_overhead < MAX_PRIVATE_OVERHEAD,
            "the overhead reached {}, and {} without code",
            mib(self.peak_overhead),
            mib(self.peak_private_overhead)
        );
        self.check_nothing_is_left(&status)?;
        self.passed = true;
        Ok(Ending {
            console: std::mem::take(&mut self.console.seen),
            errors: self.errors.seen.split_off(self.notices),
            report,
            status,
        })
    }

    fn check_nothing_is_left(&self, status: &Status) -> Result<()> {
        for &pid in self
            .children
            .iter()
            .chain(&status.vmm_pid)
            .chain(&status.pager_pid)
        {
            ensure!(
                meter::rss_anon(pid).is_none(),
                "process {pid} outlived bellows"
            );
        }
        if let Some(cgroup) = &self.cgroup {
            ensure!(!cgroup.exists(), "bellows left {cgroup:?} behind");
        }
        for entry in fs::read_dir(self.dir.path())? {
            let name = entry?.file_name();
            ensure!(name == REPORT, "bellows left {name:?} behind");
        }
        Ok(())
    }

    fn dump(&mut self) {
        let _ = self.status();
        for (title, lines) in [("console", &mut self.console), ("errors", &mut self.errors)] {
            lines.drain(Duration::ZERO);
            note!("--- {title}");
            for line in &lines.seen[lines.seen.len().saturating_sub(TAIL_LINES)..] {
                note!("{}", line.replace(char::is_control, " "));
            }
        }
        let status = fs::read_to_string(self.dir.path().join(REPORT))
            .unwrap_or_else(|_| self.last_status.clone());
        let words: Vec<_> = status.split_whitespace().collect();
        note!("--- status");
        note!("{}", words.join(" "));
    }
}

impl Link for Run {
    fn keep_waiting(&mut self, awaited: &str) -> Result<()> {
        if let Some(exit) = self.child.try_wait()? {
            bail!("bellows ended ({exit}) before {awaited}");
        }
        self.check_deadline(awaited)
    }

    fn mark_ready(&mut self) {
        self.errors.drain(Duration::ZERO);
        self.notices = self.errors.seen.len();
        self.children.extend(meter::children(self.child.id()));
    }

    fn next_line(&mut self, awaited: &str) -> Result<String> {
        loop {
            self.check_deadline(awaited)?;
            if let Some(line) = self.console.next(poll_interval(4 * POLL)) {
                return Ok(line);
            }
            self.keep_waiting(awaited)?;
            // Samples the overhead. There is no socket while the image is being built.
            let _ = self.status();
        }
    }

    fn send(&mut self, line: &str) -> Result<()> {
        let stdin = self.child.stdin.as_mut().expect("it is piped");
        writeln!(stdin, "{line}").context("cannot write to the console")
    }

    fn status(&mut self) -> Result<Status> {
        let json = Client::new(self.socket()).text("/v1/vms/vm")?;
        self.record_status(json)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        if !self.passed {
            self.dump();
        }
        // Only an orderly end removes the VM's cgroup.
        if self.signal(None, Signal::SIGTERM).is_ok() {
            self.errors.drain(Duration::from_secs(2));
        }
        // The VMM and the pager die with their parent.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
