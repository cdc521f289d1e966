//! `bellows run`.

use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use bellows_api::{Disk, Firmware, Labels, Name, Size, State, VmSpec, VmStatus, guest_memory};
use bellows_daemon::{Socket, serve_status};
use bellows_drivers::select_for;
use bellows_runtime::{Site, Wording, check_spill_dir, first_status, launch, make_seed, purchase};
use parking_lot::Mutex;

use super::machine::{DEFAULT_SPILL_DIR, Machine};
use super::output::say;
use super::report::Report;
use super::{foreground, signals, terminal};
use crate::image;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    machine: Machine,
    /// DRAM that the VM may take on the host, such as 1G
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Size,
    /// The VM's name in its status
    #[arg(long, default_value = "vm")]
    name: Name,
    /// Where the spill file goes; it must be on a disk
    #[arg(long, value_name = "DIR", default_value = DEFAULT_SPILL_DIR)]
    spill_dir: PathBuf,
    /// Serve the VM's live status over HTTP on this Unix socket
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,
    /// Write the VM's last status here as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
}

pub(super) fn run(args: &Args) -> Result<()> {
    signals::catch()?;
    let disks = args.machine.disks()?;
    let boot_files = args.machine.kernel.iter().chain(&args.machine.initrd);
    let boot_files = (boot_files.chain(&args.machine.firmware)).chain(&args.machine.cloud_init);
    let inputs = disks.iter().map(|disk| &disk.path).chain(boot_files);
    let report = Report::prepare(args.report.as_deref(), inputs)?;
    let mut status = first_status(args.name.as_str(), args.machine.memory.0, args.dram.0);
    let result = boot(args, disks, &mut status);
    foreground::conclude(result, &mut status, |status| report.write(status))
}

fn boot(args: &Args, disks: Vec<Disk>, status: &mut VmStatus) -> Result<()> {
    let (machine, memory_bytes) = (&args.machine, guest_memory(args.machine.memory)?);
    let floor = machine.min_uncompressed;
    let objectives = purchase(memory_bytes, args.dram, floor, Wording::Flags)?;
    let mut spec = VmSpec {
        name: args.name.clone(),
        memory_bytes,
        cpus: machine.cpus,
        kernel: machine.kernel.clone(),
        initrd: machine.initrd.clone(),
        cmdline: machine.cmdline.clone(),
        disks,
        firmware: (machine.firmware.as_ref()).map_or(Firmware::None, Firmware::from),
        nets: machine.net.clone(),
        format: machine.format,
        spill_quota: machine.spill_quota,
        labels: Labels::default(),
    };
    spec.check()?;
    if machine.firmware.is_none() {
        spec.choose_firmware(machine.cloud_init.is_some());
    }
    let driver = select_for(machine.vmm, &spec)?;
    check_spill_dir(&args.spill_dir)?;
    let mut seed = None;
    if let Some(source) = &machine.cloud_init {
        let file = seed.insert(tempfile::tempfile_in(&args.spill_dir)?);
        file.write_all(&make_seed(source, &spec.name)?)?;
        // It has no name, so that not even a kill leaves it behind.
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        spec.disks.push(Disk::seed(path.into()));
    }
    let socket = args.socket.as_deref().map(Socket::bind).transpose()?;
    // The default image can take a minute to build, so it comes after every other check.
    image::fill_in_default(&mut spec)?;
    signals::check()?;

    let site = Site::alone(&*driver, objectives, &args.spill_dir, io::stdout())?;
    let block = Arc::clone(&site.block);
    let vm = launch(&*driver, &spec, site)?.vm;
    if let Some(socket) = &socket {
        // The server's own pages need the room in the VM's overhead.
        image::release_programs();
        let status = vm.status_reader();
        serve_status(socket, move || vec![status.read().at_present()])?;
    }
    let input = Arc::new(Mutex::new(vm.console_input()?));
    let _raw = terminal::forward_input(Arc::clone(&input))?;
    let boot_again = |earlier| {
        let site = Site {
            block: Arc::clone(&block),
            block_name: None,
            spill_dir: &args.spill_dir,
            console: Box::new(io::stdout()),
            store: None,
            earlier: Some(earlier),
        };
        let vm = launch(&*driver, &spec, site)?.vm;
        *input.lock() = vm.console_input()?;
        Ok(vm)
    };
    let mut notice = driver.notice();
    let mut paused = false;
    foreground::watch(vm, status, boot_again, |status| {
        // Held back until the VMM has accepted its input, so that a refusal is the only line.
        if let Some(notice) = notice.take_if(|_| status.state == State::Running) {
            say(notice);
        }
        let was_paused = std::mem::replace(&mut paused, status.state == State::Paused);
        let reason = status.reason.as_deref().unwrap_or_default();
        match (was_paused, status.state) {
            (false, State::Paused) => say(format_args!("paused: {reason}")),
            (true, State::Running) => say("resumed"),
            _ => {}
        }
        Ok(())
    })
}
