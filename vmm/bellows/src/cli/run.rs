//! `bellows run`.

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;

use anyhow::{Result, bail};
use bellows_pager::Format;

use super::foreground::{self, Foreground, Purchase};
use super::report::Report;
use super::{DEFAULT_SPILL_DIR, say, signals, terminal};
use crate::api::Socket;
use crate::driver::{self, VmmChoice};
use crate::size::Size;
use crate::spec::{DEFAULT_CMDLINE, Disk, Name, Tap, VmSpec};
use crate::status::{State, VmStatus};
use crate::vm::Backing;

#[derive(clap::Args)]
pub(super) struct Args {
    /// Memory that the guest sees, such as 4G
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    memory: Size,
    /// DRAM that the VM may take on the host, such as 1G
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    dram: Size,
    /// The VM's name in its status
    #[arg(long, default_value = "vm")]
    name: Name,
    /// Number of vCPUs
    #[arg(long, value_name = "N", default_value_t = 1)]
    cpus: u32,
    /// The VMM that runs the guest
    #[arg(long, value_enum, default_value_t = VmmChoice::Auto)]
    vmm: VmmChoice,
    /// Kernel to boot [default: the default image's, with its initrd]
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Initial RAM disk
    #[arg(long, value_name = "FILE")]
    initrd: Option<PathBuf>,
    /// The kernel's whole command line
    #[arg(long, value_name = "TEXT", default_value = DEFAULT_CMDLINE, allow_hyphen_values = true)]
    cmdline: String,
    /// A raw disk image or block device; may be repeated
    #[arg(long, value_name = "PATH[,readonly=on]")]
    disk: Vec<OsString>,
    /// A network card on this tap device
    #[arg(long, value_name = "tap=NAME")]
    net: Option<Tap>,
    /// DRAM to keep for uncompressed pages, by ballooning if need be
    #[arg(long, value_name = "SIZE", allow_hyphen_values = true)]
    min_uncompressed: Option<Size>,
    /// How pages are compressed
    #[arg(long, value_enum, default_value_t = FormatChoice::Auto)]
    format: FormatChoice,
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

#[derive(Clone, Copy, clap::ValueEnum)]
enum FormatChoice {
    /// Let the pager choose
    Auto,
    /// The fastest
    Lz4,
    /// The densest
    Zstd,
    /// Not available yet
    Mxt,
    /// Not available yet
    Compresso,
}

impl FormatChoice {
    fn resolve(self) -> Result<Format> {
        Ok(match self {
            Self::Auto => Format::Auto,
            Self::Lz4 => Format::Lz4,
            Self::Zstd => Format::Zstd,
            Self::Mxt => bail!("the mxt format is not available yet; use auto, lz4 or zstd"),
            Self::Compresso => {
                bail!("the compresso format is not available yet; use auto, lz4 or zstd")
            }
        })
    }
}

pub(super) fn run(args: &Args) -> Result<()> {
    signals::catch()?;
    let disks: Result<Vec<_>> = args.disk.iter().map(|text| Disk::parse(text)).collect();
    let disks = disks?;
    let inputs = disks
        .iter()
        .map(|disk| &disk.path)
        .chain(&args.kernel)
        .chain(&args.initrd);
    let report = args
        .report
        .as_deref()
        .map(|path| Report::prepare(path, inputs))
        .transpose()?;
    let mut status = VmStatus::new(&args.name, args.memory.0, args.dram.0);
    let result = boot(args, disks, &mut status);
    foreground::conclude(result, &mut status, |status| {
        report.map_or(Ok(()), |report| report.write(status))
    })
}

fn boot(args: &Args, disks: Vec<Disk>, status: &mut VmStatus) -> Result<()> {
    let purchase = Purchase::new(args.memory, args.dram, args.min_uncompressed)?;
    let format = args.format.resolve()?;
    let driver = driver::select(args.vmm, driver::Needs::HardwareKvm)?;
    // The default image can take a minute to build, so it comes after every other check.
    let mut spec = VmSpec {
        name: args.name.clone(),
        memory_bytes: purchase.memory_bytes,
        cpus: args.cpus,
        kernel: args.kernel.clone(),
        initrd: args.initrd.clone(),
        cmdline: args.cmdline.clone(),
        disks,
        tap: args.net.clone(),
    };
    spec.check()?;
    let backing = Backing::create(&spec, &args.spill_dir, format)?;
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
