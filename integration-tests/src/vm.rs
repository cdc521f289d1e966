//! A guest, driven through its serial console.

use std::ffi::OsStr;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bellows_workload::{Event, Latency, Record};
use nix::sys::signal::Signal;

use crate::lab::poll_interval;
use crate::{Ending, Host, Link, MIB, PAGE, Run, Status, VmFiles, mib, note};

const READY: &str = "harness: ready";
const EXIT: &str = "harness: exit ";
const POLL: Duration = Duration::from_millis(100);
/// A VM has settled when no figure has moved by more than `DRIFT` for this long.
const QUIET: Duration = Duration::from_secs(1);
const DRIFT: u64 = MIB / 4;
const MAX_STAGING: u64 = 5 * MIB / 2;

/// What a VM runs.
#[derive(Clone, Copy)]
pub enum Guest {
    /// The default image.
    Linux,
    /// The bare-metal guest.
    Bare,
}

impl Guest {
    fn ready_marker(self) -> &'static str {
        match self {
            Self::Linux => READY,
            Self::Bare => bellows_images::READY_MARKER,
        }
    }

    fn exit_marker(self) -> &'static str {
        match self {
            Self::Linux => EXIT,
            Self::Bare => bellows_images::EXIT_MARKER,
        }
    }
}

/// Unlike a shell, this loop has no echo, prompt or line editing to tell from the output.
pub fn linux_cmdline() -> String {
    format!(
        "console=ttyS0 quiet panic=-1 bellows.run=\"stty -echo; set -f; echo {READY}; \
         while read -r line; do eval $line; echo {EXIT}$?; done\""
    )
}

/// The command line of a VM that has yet to boot.
pub struct VmBuilder<'a> {
    host: &'a Host,
    command: Command,
    dram: u64,
    parameters: String,
}

impl Host {
    /// A VM that sees `memory` bytes and buys `dram` bytes.
    pub fn vm(&self, memory: u64, dram: u64) -> VmBuilder<'_> {
        VmBuilder::new(self, memory, dram)
    }
}

impl<'a> VmBuilder<'a> {
    fn new(host: &'a Host, memory: u64, dram: u64) -> Self {
        let mut command = Command::new(host.binary());
        command.arg("run");
        command.args(["--memory", &format!("{}M", memory / MIB)]);
        command.args(["--dram", &format!("{}M", dram / MIB)]);
        Self {
            host,
            command,
            dram,
            parameters: String::new(),
        }
    }

    /// Adds a flag of `bellows run`. A path must be absolute.
    pub fn flag(mut self, flag: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.arg(flag).arg(value);
        self
    }

    /// Sets a variable for `bellows`.
    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.command.env(name, value);
        self
    }

    /// Adds to the guest kernel's command line.
    pub fn kernel_parameter(mut self, parameter: &str) -> Self {
        self.parameters += &format!(" {parameter}");
        self
    }

    /// Boots Linux, and returns once it takes commands.
    pub fn boot(self) -> Result<Vm> {
        self.host.require_linux()?;
        self.start(Guest::Linux, &linux_cmdline())
    }

    /// Boots the bare guest instead of Linux, and returns at the first `wait` of its `steps`.
    pub fn boot_bare(self, steps: &str) -> Result<Vm> {
        self.host.require_vmm()?;
        let kernel = bellows_images::bare_image()?;
        let mut vm = self.flag("--kernel", kernel).start(Guest::Bare, steps)?;
        vm.await_event(Event::Waiting)?;
        Ok(vm)
    }

    fn start(mut self, guest: Guest, cmdline: &str) -> Result<Vm> {
        self.command.arg("--cmdline");
        self.command.arg(format!("{cmdline}{}", self.parameters));
        let run = Run::with_socket(self.host, &mut self.command, self.dram)?;
        Vm::booted(run, guest)
    }
}

/// A running guest.
pub struct Vm<L = Run> {
    pub(crate) run: L,
    guest: Guest,
    latency: Option<Latency>,
}

/// A step of the workload, as the guest timed it.
#[derive(Clone, Copy, Debug)]
pub struct Timed {
    /// Pages visited.
    pub accesses: u64,
    /// How long they took.
    pub seconds: f64,
    /// With `latency=on`.
    pub latency: Option<Latency>,
}

impl Timed {
    /// Pages visited in a second.
    pub fn rate(&self) -> f64 {
        self.accesses as f64 / self.seconds
    }
}

impl<L: Link> Vm<L> {
    pub(crate) fn booted(run: L, guest: Guest) -> Result<Self> {
        let mut vm = Self::running(run, guest);
        vm.await_boot()?;
        Ok(vm)
    }

    pub(crate) fn running(run: L, guest: Guest) -> Self {
        Self {
            run,
            guest,
            latency: None,
        }
    }

    /// Waits until the guest says that it is ready.
    pub fn await_boot(&mut self) -> Result<()> {
        let ready = self.guest.ready_marker();
        while !self.run.next_line("the guest to boot")?.ends_with(ready) {}
        self.run.mark_ready();
        Ok(())
    }

    /// Types a line: a shell command, or input for the one that is running.
    pub fn send(&mut self, line: &str) -> Result<()> {
        self.run.send(line)
    }

    /// Runs a shell command that must succeed, and returns its output.
    pub fn shell(&mut self, command: &str) -> Result<String> {
        self.send(command)?;
        self.await_success()
            .with_context(|| format!("in the guest: {command}"))
    }

    /// Waits for the command that was sent, which must succeed, and returns its output.
    pub fn await_success(&mut self) -> Result<String> {
        let mut output = String::new();
        loop {
            let line = self.run.next_line("the command to end")?;
            if let Some((rest, code)) = line.split_once(self.guest.exit_marker()) {
                ensure!(code == "0", "the command exited with {code}: {output}");
                return Ok((output + rest).trim().to_owned());
            }
            output = output + &line + "\n";
        }
    }

    /// Starts the workload, and returns at its first `wait` step.
    pub fn start_workload(&mut self, steps: &str) -> Result<()> {
        self.send(&format!("bellows-workload {steps}"))?;
        self.await_event(Event::Waiting)
    }

    /// Lets a waiting workload run to its next `wait` step.
    pub fn advance(&mut self) -> Result<()> {
        self.send("")?;
        self.await_event(Event::Waiting)
    }

    /// Like [`Self::advance`], and returns the last step on the way.
    pub fn time(&mut self) -> Result<Timed> {
        self.send("")?;
        let mut last = self.next_record()?;
        loop {
            match self.next_record()? {
                Record {
                    event: Event::Waiting,
                    ..
                } => break,
                record => last = record,
            }
        }
        Ok(Timed {
            accesses: last.processed_bytes / PAGE,
            seconds: last.elapsed_ms as f64 / 1e3,
            latency: self.latency.take(),
        })
    }

    /// Lets a waiting workload run to its end, where its data must be intact.
    pub fn finish_workload(&mut self) -> Result<()> {
        self.send("")?;
        self.await_intact()
    }

    /// Waits for the workload to end with its data intact.
    pub fn await_intact(&mut self) -> Result<()> {
        self.await_event(Event::Intact)?;
        self.await_success().map(drop)
    }

    /// Waits for the workload's next record of `event`, printing the speed of each step.
    pub fn await_event(&mut self, event: Event) -> Result<()> {
        while self.next_record()?.event != event {}
        Ok(())
    }

    /// The workload's next record, which must not be of corruption.
    pub fn next_record(&mut self) -> Result<Record> {
        loop {
            let line = self.run.next_line("the workload")?;
            let Some(record) = Record::parse(&line) else {
                self.latency = Latency::parse(&line).or(self.latency);
                ensure!(
                    !line.contains(self.guest.exit_marker()),
                    "the workload ended early: {line}"
                );
                continue;
            };
            match record.event {
                Event::Corrupt(_) => bail!("the guest read wrong data: {line}"),
                Event::Done if record.processed_bytes > 0 => note!(
                    "{}: {} at {}/s",
                    record.step,
                    mib(record.processed_bytes),
                    mib(record.bytes_per_second())
                ),
                _ => {}
            }
            return Ok(record);
        }
    }

    /// The live status.
    pub fn status(&mut self) -> Result<Status> {
        self.run.status()
    }

    /// Polls the status until it is as `awaited` describes.
    pub fn await_status(&mut self, awaited: &str, is: impl Fn(&Status) -> bool) -> Result<Status> {
        loop {
            self.run.keep_waiting(awaited)?;
            let status = self.status()?;
            if is(&status) {
                return Ok(status);
            }
            thread::sleep(poll_interval(POLL));
        }
    }

    /// The files that hold the guest's memory.
    pub fn files(&mut self) -> Result<VmFiles> {
        VmFiles::open(self.status()?.pager_pid.context("there is no pager")?)
    }

    /// Waits until the VM's memory is still and its couriers' buffers are freed, then checks the status
    /// against the kernel's figures. The VM must be alone in its block.
    pub fn settle(&mut self) -> Result<Status> {
        let files = self.files()?;
        let (mut anchor, mut since) = ([0; 8], Instant::now());
        // Two samples may agree by chance.
        let quiet = QUIET.max(3 * poll_interval(POLL));
        let (status, kernel) = loop {
            self.run.keep_waiting("the VM to settle")?;
            let (status, kernel) = (self.status()?, files.read()?);
            let figures = [
                kernel.ram,
                kernel.arena,
                kernel.total(),
                status.used_bytes - status.staging_bytes,
                status.resident_bytes,
                status.compressed_bytes,
                status.spilled_bytes,
                status.balloon_bytes,
            ];
            if (figures.iter().zip(anchor)).any(|(now, then)| now.abs_diff(then) > DRIFT) {
                (anchor, since) = (figures, Instant::now());
            } else if since.elapsed() >= quiet && status.staging_bytes <= MAX_STAGING {
                break (status, kernel);
            }
            thread::sleep(poll_interval(POLL));
        };
        note!(
            "settled: used {} (kernel {} + staging {}), resident {}, {} compressed to {}, \
             spilled {}, balloon {}",
            mib(status.used_bytes),
            mib(kernel.total()),
            mib(status.staging_bytes),
            mib(status.resident_bytes),
            mib(status.compressed_original_bytes),
            mib(status.compressed_bytes),
            mib(status.spilled_bytes),
            mib(status.balloon_bytes)
        );
        for (field, reported, counted) in [
            (
                "used_bytes",
                status.used_bytes,
                kernel.total() + status.staging_bytes,
            ),
            ("resident_bytes", status.resident_bytes, kernel.ram),
            ("compressed_bytes", status.compressed_bytes, kernel.arena),
            ("metadata_bytes", status.metadata_bytes, kernel.metadata),
        ] {
            ensure!(
                reported.abs_diff(counted) <= 2 * DRIFT,
                "{field} is {reported}, but the kernel counts {counted}"
            );
        }
        Ok(status)
    }

    /// Resets the guest at once, with its memory as it is, and waits for it to boot again.
    pub fn reboot(&mut self) -> Result<()> {
        self.send("reboot -f")?;
        self.await_boot()
    }

    /// Checks that the guest's kernel has killed nothing for want of memory.
    pub fn expect_no_oom_kill(&mut self) -> Result<()> {
        let kills = self.shell("grep oom_kill /proc/vmstat")?;
        ensure!(
            kills.contains("oom_kill 0"),
            "the guest ran out of memory: {kills}"
        );
        Ok(())
    }
}

impl Vm {
    /// Lets the waiting bare guest run to its end, where it powers off with its data intact.
    pub fn finish_bare(mut self) -> Result<Ending> {
        self.finish_workload()?;
        self.finish(0)
    }

    /// Gives the run longer than others have.
    pub fn extend_timeout(&mut self, more: Duration) {
        self.run.extend_timeout(more);
    }

    /// Sends `bellows` the signal of Ctrl-C.
    pub fn interrupt(&mut self) -> Result<()> {
        self.run.signal(None, Signal::SIGINT)
    }

    /// Kills the VMM or the pager, by its id in the status.
    pub fn kill(&mut self, pid: Option<u32>) -> Result<()> {
        self.signal(pid, Signal::SIGKILL)
    }

    /// Like [`Self::kill`], with any signal.
    pub fn signal(&mut self, pid: Option<u32>, signal: Signal) -> Result<()> {
        let pid = pid.context("the status names no such process")?;
        self.run.signal(Some(pid), signal)
    }

    /// Checks that the guest's kernel killed nothing for want of memory, then powers it off.
    pub fn power_off(mut self) -> Result<Ending> {
        self.expect_no_oom_kill()?;
        self.send("exit")?;
        self.finish(0)
    }

    /// See [`Run::finish`].
    pub fn finish(self, code: i32) -> Result<Ending> {
        self.run.finish(code)
    }
}
