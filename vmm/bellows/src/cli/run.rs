//! `bellows run`.

use std::io;
use std::path::PathBuf;

use anyhow::Result;
use bellows_pager::VmOptions;

use super::foreground::{self, Foreground, Purchase};
use super::machine::Machine;
use super::report::Report;
use super::{DEFAULT_SPILL_DIR, say, signals, terminal};
use crate::api::Socket;
use crate::disk::Disk;
use crate::driver;
use crate::size::Size;
use crate::spec::{Name, VmSpec};
use crate::status::{State, VmStatus};
use crate::vm::Backing;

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
    let inputs = disks
        .iter()
        .map(|disk| &disk.path)
        .chain(&args.machine.kernel)
        .chain(&args.machine.initrd);
    let report = args
        .report
        .as_deref()
        .map(|path| Report::prepare(path, inputs))
        .transpose()?;
    let mut status = VmStatus::new(args.name.as_str(), args.machine.memory.0, args.dram.0);
    let result = boot(args, disks, &mut status);
    foreground::conclude(result, &mut status, |status| {
        report.map_or(Ok(()), |report| report.write(status))
    })
}

fn boot(args: &Args, disks: Vec<Disk>, status: &mut VmStatus) -> Result<()> {
    let purchase = Purchase::new(
        args.machine.memory,
        args.dram,
        args.machine.min_uncompressed,
    )?;
    let mut options = VmOptions::default();
    options.format = args.machine.format.into();
    options.spill_quota_bytes = args.machine.spill_quota.map(|size| size.0);
    let driver = driver::select_for(args.machine.vmm, &disks)?;
    // The default image can take a minute to build, so it comes after every other check.
    let mut spec = VmSpec {
        name: args.name.clone(),
        memory_bytes: purchase.memory_bytes,
        cpus: args.machine.cpus,
        kernel: args.machine.kernel.clone(),
        initrd: args.machine.initrd.clone(),
        cmdline: args.machine.cmdline.clone(),
        disks,
        tap: args.machine.net.clone(),
    };
    spec.check()?;
    let backing = Backing::create(&spec, &args.spill_dir, options)?;
    let socket = args.socket.as_deref().map(Socket::bind).transpose()?;
    spec.fill_in_default_image()?;

    let foreground = Foreground::start(&*driver, &spec, backing, &purchase, io::stdout())?;
    if let Some(socket) = &socket {
        let status = foreground.vm.status_reader();
        socket.serve(move || vec![status.read()])?;
    }
    let _raw = terminal::forward_input(foreground.vm.console_input()?)?;
    let mut notice = driver.notice();
    let mut paused = false;
    foreground.watch(status, |status| {
        // Held back until the VMM has accepted its input, so that a refusal is the only line.
        if let Some(notice) = notice.take_if(|_| status.state == State::Running) {
            say(notice);
        }
        match (
            std::mem::replace(&mut paused, status.state == State::Paused),
            status.state,
        ) {
            (false, State::Paused) => say(format_args!(
                "paused: {}",
                status.reason.as_deref().unwrap_or_default()
            )),
            (true, State::Running) => say("resumed"),
            _ => {}
        }
        Ok(())
    })
}
