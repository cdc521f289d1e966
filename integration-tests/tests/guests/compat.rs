//! Holds this tree to the released commit: its running VMs, API, command line and Rust items.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::compat::{Libraries, Surface, command_line, rest_api};
use bellows_integration_tests::{
    Daemon, Guest, Host, MIB, Status, Tenant, Vm, note, output, scratch,
};
use bellows_workload::Event;
use nix::sys::signal::Signal;
use serde_json::json;
use tempfile::TempDir;

use crate::selling::books;
use crate::vmm::{Stock, wrap};
use crate::wrapping::await_exit;

const DRAM: u64 = 64 * MIB;
/// The guest reads nothing back before the upgrade, so the new pager meets the pages as the released
/// one stored them. It then rewrites some, and checks all again.
const STEPS: &str = "fill:size=96M fill:size=64M,data=random wait verify wait \
                     run:access=uniform,writes=50,seconds=1 verify wait";

/// One of the things that `scripts/prepare-compat.sh` makes.
fn prepared(name: &str) -> Result<PathBuf> {
    let folder = env::var_os("BELLOWS_TEST_COMPAT");
    let folder = folder.context("BELLOWS_TEST_COMPAT is not set; run `make test-compat`")?;
    let path = Path::new(&folder).join(name);
    (path.canonicalize()).with_context(|| format!("there is no {path:?}; run `make test-compat`"))
}

fn program_of(pid: Option<u32>) -> Result<PathBuf> {
    let pid = pid.context("the status names no such process")?;
    Ok(fs::read_link(format!("/proc/{pid}/exe"))?)
}

/// Where a guest's compressible pages are. The format `auto` leaves few in the fast tier.
enum Tier {
    Fast,
    Cold,
}

impl Tier {
    /// Whether a good part of the guest's data is there, and another in the spill file.
    fn is_in_use(&self, status: &Status) -> bool {
        let cold = status.cold_original_bytes;
        let held = match self {
            Self::Fast => status.compressed_original_bytes.saturating_sub(cold),
            Self::Cold => cold,
        };
        held > 16 * MIB && status.spilled_bytes > 4 * MIB
    }
}

/// A daemon of the release, whose file is then replaced as a package manager would.
struct Installation<'a> {
    host: &'a Host,
    daemon: Daemon<'a>,
    program: PathBuf,
    _dir: TempDir,
}

impl<'a> Installation<'a> {
    fn of_release(host: &'a Host) -> Result<Self> {
        let dir = scratch()?;
        let program = dir.path().canonicalize()?.join("bellows");
        install(&prepared("bellows")?, &program)?;
        Ok(Self {
            host,
            daemon: Daemon::start_program(host, &program, 512 * MIB)?,
            program,
            _dir: dir,
        })
    }

    /// Replaces the program, the daemon and then the pagers, under guests that are at their first
    /// `wait` and each have a block. They end at their last `wait`.
    fn upgrade_under(
        &self,
        vms: &mut [(Vm<Tenant>, Tier)],
        reconnect: fn(&mut Vm<Tenant>) -> Result<()>,
    ) -> Result<()> {
        let daemon = &self.daemon;
        let mut before = Vec::new();
        for (vm, tier) in &mut *vms {
            vm.await_status("pages to be stored", |status| tier.is_in_use(status))?;
            let released = vm.settle()?;
            ensure!(tier.is_in_use(&released), "{released:?}");
            ensure!(program_of(released.pager_pid)? == self.program);
            before.push(released);
        }
        let sold = books(daemon.api())?;

        install(self.host.binary(), &self.program)?;
        ensure!(daemon.end(Signal::SIGTERM)?.success());
        daemon.restart()?;
        ensure!(program_of(Some(daemon.pid()))? == self.program);
        ensure!(books(daemon.api())? == sold, "the books were {sold}");
        for ((vm, _), released) in vms.iter_mut().zip(&mut before) {
            reconnect(vm)?;
            let is_new = |status: &Status| {
                status
                    .pager_pid
                    .is_some_and(|it| Some(it) != released.pager_pid)
            };
            vm.await_status("the daemon's own pager", is_new)?;
            let adopted = vm.settle()?;
            ensure!(adopted.state == "running", "{adopted:?}");
            // The release's pager could not open the store of a new VM, so the daemon replaces it.
            ensure!(program_of(adopted.pager_pid)? == self.program);
            daemon.meter(&adopted)?;
            vm.expect_peak_within(DRAM)?;
            released.pager_pid = adopted.pager_pid;
        }

        let said = output(&mut daemon.command("upgrade"))?;
        ensure!(
            said.contains(&format!("moved {} block", vms.len())),
            "{said}"
        );
        for ((vm, _), released) in vms.iter_mut().zip(&before) {
            let upgraded = vm.await_status("a new pager", |status| {
                status.pager_pid.is_some() && status.pager_pid != released.pager_pid
            })?;
            daemon.meter(&upgraded)?;
            let program = program_of(upgraded.pager_pid)?;
            ensure!(program == self.program, "the new pager runs {program:?}");
        }
        for ((vm, tier), released) in vms.iter_mut().zip(&before) {
            ensure!(tier.is_in_use(&vm.settle()?));
            vm.advance()?;
            vm.advance()?;
            let last = vm.settle()?;
            ensure!(last.vmm_pid == released.vmm_pid && last.pager_restarts == 1);
            vm.expect_peak_within(DRAM)?;
        }
        Ok(())
    }
}

/// Another process writes the file, since one that this process had open could not be run at once.
fn install(program: &Path, path: &Path) -> Result<()> {
    output(Command::new("install").arg(program).arg(path)).map(drop)
}

pub fn a_released_daemons_vms_are_adopted_and_upgraded(host: &Host) -> Result<()> {
    let installation = Installation::of_release(host)?;
    let daemon = &installation.daemon;
    let mut vms = Vec::new();
    for (format, tier) in [("auto", Tier::Cold), ("lz4", Tier::Fast)] {
        let request = json!({"name": format, "memory": "256M", "dram": DRAM, "format": format});
        vms.push((daemon.boot_bare(request, STEPS)?, tier));
    }
    installation.upgrade_under(&mut vms, |vm| vm.reconnect())?;
    for (mut vm, _) in vms {
        vm.finish_workload()?;
        ensure!(vm.await_end()?.state == "stopped");
    }
    installation.daemon.finish()
}

pub fn so_is_one_that_the_release_wrapped(host: &Host) -> Result<()> {
    let installation = Installation::of_release(host)?;
    let daemon = &installation.daemon;
    let stock = Stock::new(host, STEPS)?;
    let (mut child, terminal) = stock.spawn(wrap(daemon.command("wrap"), "vm"))?;
    let vm = daemon.follow("vm", terminal, Guest::Bare);
    let mut vm = vm.with_context(|| stock.errors())?;
    vm.await_event(Event::Waiting)?;
    let mut vms = [(vm, Tier::Cold)];
    installation.upgrade_under(&mut vms, |_| Ok(()))?;
    vms[0].0.send("")?;
    let exit = await_exit(host, &mut child)?;
    ensure!(exit.success(), "{}", stock.errors());
    daemon.wait_for("it to leave", || {
        Ok(daemon.api().get("/v1/vms")? == json!([]))
    })?;
    drop(vms);
    installation.daemon.finish()
}

/// `landmarks` are names that the release has, to show that it was read.
fn expect_kept(released: &Surface, current: &Surface, landmarks: &[&str]) -> Result<()> {
    for landmark in landmarks {
        let is_read = released.names().any(|name| name == *landmark);
        ensure!(is_read, "{landmark} was not found in the release");
    }
    note!("{} released names", released.names().count());
    let breaks = released.breaks(current);
    ensure!(
        breaks.is_empty(),
        "users of the release would break:\n{}",
        breaks.join("\n")
    );
    Ok(())
}

pub fn the_released_api_is_kept(host: &Host) -> Result<()> {
    let surface = |program: &Path| -> Result<Surface> {
        let daemon = Daemon::start_program(host, program, 256 * MIB)?;
        let document = daemon.api().get("/openapi.json")?;
        daemon.finish()?;
        Ok(rest_api(&document))
    };
    expect_kept(
        &surface(&prepared("bellows")?)?,
        &surface(host.binary())?,
        &["/v1/vms post responses 409", "VmStatus.used_bytes type"],
    )
}

pub fn the_released_commands_and_flags_are_kept(host: &Host) -> Result<()> {
    expect_kept(
        &command_line(&prepared("bellows")?)?,
        &command_line(host.binary())?,
        &[
            "bellows man argument 1",
            "bellows block create --socket env",
            "bellows run --format value lz4",
            "bellows run --cpus default",
            "bellows -V",
        ],
    )
}

pub fn the_released_rust_items_are_kept(_: &Host) -> Result<()> {
    let released = Libraries::read(&prepared("released")?)?;
    let current = Libraries::read(&prepared("current")?)?;
    expect_kept(
        &released.surface(&released),
        &current.surface(&released),
        &[
            "bellows::cli::main",
            "bellows_pager::Pager::spawn",
            "bellows_pager::VmUsage::used_bytes",
            "impl core::marker::Send for bellows_pager::Pager",
        ],
    )
}
