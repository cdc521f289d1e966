//! `bellows demo`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use bellows_api::{
    DEFAULT_CMDLINE, MIB, Name, NewVm, Size, VmSpec, VmStatus, VmmChoice, guest_memory,
};
use bellows_drivers::{Needs, select};
use bellows_policy::GRACE_BYTES;
use bellows_runtime::{Lines, Site, Wording, check_spill_dir, first_status, launch, purchase};
use bellows_workload::{Event, Record, StepKind};
use parking_lot::Mutex;
use serde::Serialize;

use super::machine::DEFAULT_SPILL_DIR;
use super::output::say;
use super::progress::{Frame, Progress, mib, print};
use super::report::Report;
use super::{foreground, signals};
use crate::image;

const MIN_MEMORY: Size = Size(192 * MIB);
/// Memory that the workload leaves to the guest's kernel and initrd.
const GUEST_RESERVE: u64 = 100 * MIB;
/// The workload reports twice a second, so only a guest that is stuck is silent for this long.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(clap::Args)]
pub(super) struct Args {
    /// The VMM that runs the guest
    #[arg(long, value_enum, default_value_t = VmmChoice::Auto)]
    vmm: VmmChoice,
    /// The guest that runs the workload
    #[arg(long, value_enum, default_value_t = Guest::Linux)]
    guest: Guest,
    /// Memory that the guest sees
    #[arg(
        long,
        value_name = "SIZE",
        default_value = "1G",
        allow_hyphen_values = true
    )]
    memory: Size,
    /// DRAM that the VM may take on the host
    #[arg(
        long,
        value_name = "SIZE",
        default_value = "256M",
        allow_hyphen_values = true
    )]
    dram: Size,
    /// Where the spill file goes; it must be on a disk
    #[arg(long, value_name = "DIR", default_value = DEFAULT_SPILL_DIR)]
    spill_dir: PathBuf,
    /// Write the VM's last status and the verdict here as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Guest {
    /// The default image
    Linux,
    /// A guest with no operating system, which also runs on a KVM without hardware support
    Bare,
}

/// What the demo found out for itself, without asking the pager.
#[derive(Default, Serialize)]
struct Verdict {
    data_intact: bool,
    limit_held: bool,
    workload_bytes: u64,
    peak_guest_used_bytes: u64,
    /// The most that the kernel said the VM's files held.
    peak_measured_bytes: u64,
}

#[derive(Serialize)]
struct DemoReport<'a> {
    #[serde(flatten)]
    status: &'a VmStatus,
    #[serde(flatten)]
    verdict: &'a Verdict,
}

pub(super) fn run(args: &Args) -> Result<()> {
    signals::catch()?;
    let report = Report::prepare(args.report.as_deref(), [])?;
    let name: Name = "demo".parse()?;
    let mut status = first_status(name.as_str(), args.memory.0, args.dram.0);
    let mut verdict = Verdict::default();
    let result = demonstrate(args, name, &mut status, &mut verdict);
    let verdict = &verdict;
    let write = |status: &VmStatus| report.write(&DemoReport { status, verdict });
    foreground::conclude(result, &mut status, write)
}

fn demonstrate(
    args: &Args,
    name: Name,
    status: &mut VmStatus,
    verdict: &mut Verdict,
) -> Result<()> {
    let Args { memory, dram, .. } = *args;
    ensure!(
        memory.0 >= MIN_MEMORY.0,
        "--memory {memory} is below the demo's minimum of {MIN_MEMORY}"
    );
    let memory_bytes = guest_memory(memory)?;
    let objectives = purchase(memory_bytes, dram, None, Wording::Flags)?;
    let (needs, title) = match args.guest {
        Guest::Linux => (Needs::HardwareKvm, "Linux"),
        Guest::Bare => (Needs::AnyKvm, "bare-metal"),
    };
    let driver = select(args.vmm, needs)?;
    let workload = workload_bytes(memory_bytes, dram.0);
    verdict.workload_bytes = workload;
    let mut spec = VmSpec::of(&NewVm::new(&name, memory))?;
    spec.cmdline = cmdline(workload);
    check_spill_dir(&args.spill_dir)?;
    match args.guest {
        Guest::Linux => image::fill_in_default(&mut spec)?,
        Guest::Bare => spec.kernel = Some(bellows_images::bare_image()?),
    }

    let heard = Arc::new(Mutex::new(Heard::default()));
    let listener = Listener {
        lines: Lines::default(),
        heard: Arc::clone(&heard),
    };
    signals::check()?;
    let site = Site::alone(&*driver, objectives, &args.spill_dir, listener)?;
    let launched = launch(&*driver, &spec, site)?;
    if let Some(notice) = driver.notice() {
        say(notice);
    }
    print(&format!(
        "A {title} guest with {memory} of memory fills and checks {}, in {dram} of DRAM.\n\n",
        Size(workload)
    ));
    let (started, mut progress) = (Instant::now(), Progress::new());
    let timeout = Duration::from_secs(300 + workload / MIB);
    let result = foreground::watch(
        launched.vm,
        status,
        |_| bail!("the guest reset"),
        |status| {
            let measured = launched.memory.kernel_bytes()?;
            verdict.peak_measured_bytes = verdict.peak_measured_bytes.max(measured);
            let Heard { record, at, .. } = *heard.lock();
            let elapsed = started.elapsed();
            let guest_used_bytes = record.map_or(0, |record| record.guest_used_bytes);
            let phase = record.map_or("boot".to_owned(), |record| match record.step {
                StepKind::All => "done".to_owned(),
                step => step.to_string(),
            });
            progress.show(&Frame {
                elapsed,
                phase: &phase,
                guest_used_bytes,
                status,
            });
            ensure!(
                elapsed < timeout && at.unwrap_or(started).elapsed() < SILENCE_TIMEOUT,
                "the demo timed out after {} s{}",
                elapsed.as_secs(),
                (status.reason.as_ref()).map_or(String::new(), |reason| format!(": {reason}"))
            );
            Ok(())
        },
    );

    let heard = heard.lock();
    let last_event = heard.record.map(|record| record.event);
    let limit = objectives.dram_bytes + GRACE_BYTES;
    let peak = verdict.peak_measured_bytes.max(status.peak_used_bytes);
    verdict.peak_guest_used_bytes = heard.peak_guest_used_bytes;
    verdict.data_intact = last_event == Some(Event::Intact);
    verdict.limit_held = verdict.peak_measured_bytes > 0 && peak <= limit;
    result?;
    if let Some(Event::Corrupt(at)) = last_event {
        let (page, offset) = (at.page, at.offset);
        bail!("the guest's data is corrupt at page {page}, offset {offset}");
    }
    ensure!(
        verdict.data_intact,
        "the workload did not finish; the guest said {:?}",
        heard.other
    );
    ensure!(
        verdict.limit_held,
        "the VM took {}, over its limit of {}",
        Size(peak),
        Size(limit)
    );
    print(&summary(status, verdict, started.elapsed()));
    Ok(())
}

/// Well over twice the DRAM, which the data's ratio allows without spill, if the guest has room.
fn workload_bytes(memory_bytes: u64, dram_bytes: u64) -> u64 {
    (dram_bytes * 75 / 32).min((memory_bytes - GUEST_RESERVE) * 2 / 3) / MIB * MIB
}

/// Both guests read the same command line.
fn cmdline(workload_bytes: u64) -> String {
    let (size, hot) = (workload_bytes / MIB, (workload_bytes / MIB).div_ceil(16));
    format!(
        "{DEFAULT_CMDLINE} bellows.run=\"bellows-workload fill:size={size}M \
         run:access=skewed,hot={hot}M,writes=10,seconds=3 verify\""
    )
}

fn summary(status: &VmStatus, verdict: &Verdict, elapsed: Duration) -> String {
    let (guest, host) = (verdict.peak_guest_used_bytes, verdict.peak_measured_bytes);
    format!(
        "\nData intact: the guest read back all {} MiB that it wrote, in {:.0} s.\n\
         Limit held:  the host gave it at most {:.1} MiB, by the kernel's count (DRAM {}, grace {}).\n\
         The guest used {} MiB, {:.1} times that, and touched compressed pages {} times.\n",
        mib(verdict.workload_bytes),
        elapsed.as_secs_f64(),
        host as f64 / MIB as f64,
        Size(status.dram_bytes),
        Size(GRACE_BYTES),
        mib(guest),
        guest as f64 / host as f64,
        status.compressed_page_accesses,
    )
}

/// What the guest has printed.
#[derive(Default)]
struct Heard {
    record: Option<Record>,
    at: Option<Instant>,
    peak_guest_used_bytes: u64,
    /// The last line before the workload's exit that was not a record: the likely cause of a failure.
    other: String,
    exited: bool,
}

struct Listener {
    lines: Lines,
    heard: Arc<Mutex<Heard>>,
}

impl Write for Listener {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut heard = self.heard.lock();
        self.lines.feed(bytes, |line| {
            heard.exited |= line.contains(bellows_images::EXIT_MARKER);
            if let Some(record) = Record::parse(line) {
                (heard.record, heard.at) = (Some(record), Some(Instant::now()));
                heard.peak_guest_used_bytes =
                    heard.peak_guest_used_bytes.max(record.guest_used_bytes);
            } else if !heard.exited && !line.is_empty() {
                line.clone_into(&mut heard.other);
            }
        });
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_workload_outgrows_the_dram_but_not_the_guest() {
        assert_eq!(workload_bytes(1024 * MIB, 256 * MIB), 600 * MIB);
        assert_eq!(workload_bytes(8192 * MIB, 128 * MIB), 300 * MIB);
        assert_eq!(workload_bytes(MIN_MEMORY.0, 1024 * MIB), 61 * MIB);
    }
}
