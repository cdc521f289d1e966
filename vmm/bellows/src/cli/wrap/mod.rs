//! `bellows wrap`, and the same as libvirt's emulator.

mod check;
mod settings;

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bellows_api::{DEFAULT_SOCKET, MIB, Name, NewVm, Size, State, VmSpec};
use bellows_drivers::{Kind, Line};
use bellows_runtime::wrap::{self, Host, Request, Wrapped};
use bellows_runtime::{Site, Wording, launch, purchase};
use clap::Parser;

pub(super) use self::settings::EMULATOR_NAME;
use self::settings::Settings;
use super::foreground::PagerDeaths;
use super::output::{complain, say};

const LIBVIRT_MONITOR: &str = "socket,id=charmonitor,fd=";
const LIBVIRT_PATIENCE_MS: i32 = 10_000;
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[command(override_usage = "bellows wrap [OPTIONS] -- <COMMAND>...
       bellows wrap --check [OPTIONS] <DOMAIN.xml>")]
pub(super) struct Args {
    #[command(flatten)]
    settings: Settings,
    /// Which VMM the program is [default: what its name says]
    #[arg(long, value_enum)]
    vmm: Option<Kind>,
    /// Start nothing, and list every change and every refusal for COMMAND, or for a libvirt domain's
    /// XML (- is standard input)
    #[arg(long)]
    check: bool,
    #[arg(hide = true, conflicts_with_all = ["command", "vmm"])]
    domain: Option<PathBuf>,
    /// The VMM and its own arguments
    #[arg(
        last = true,
        required_unless_present = "domain",
        value_name = "COMMAND"
    )]
    command: Vec<OsString>,
}

pub(super) fn run(args: Args) -> Result<()> {
    if let Some(path) = &args.domain {
        if !args.check {
            let advice = "put -- before a VMM, or --check before a domain's XML";
            return Err(clap::Error::raw(clap::error::ErrorKind::UnknownArgument, advice).into());
        }
        return check::domain(path, args.settings.dram);
    }
    let line = Line::new(&args.command[0], &args.command[1..], args.vmm)?;
    if args.check {
        return check::line(&line, &args.settings);
    }
    match become_vmm(&line, || Ok(args.settings))? {}
}

/// Stands in for QEMU, whose arguments these are.
pub(super) fn emulate(arguments: &[OsString]) -> Result<()> {
    let Err(refusal) = Line::of_qemu(arguments)
        .and_then(|line| become_vmm(&line, || Ok(Settings::try_parse_from([EMULATOR_NAME])?)));
    await_libvirt(arguments);
    Err(refusal)
}

/// Waits until libvirt has called on the monitor socket that it passed. If its emulator has ended
/// before that, libvirt reports a refused connection and not what the emulator said.
fn await_libvirt(arguments: &[OsString]) {
    let monitor = arguments.iter().find_map(|argument| {
        let rest = argument.to_str()?.strip_prefix(LIBVIRT_MONITOR)?;
        rest.split(',').next()?.parse().ok()
    });
    if let Some(fd) = monitor {
        let mut monitor = libc::pollfd {
            fd,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the kernel is given one `pollfd`, and returns at once if that is not open.
        unsafe { libc::poll(&mut monitor, 1, LIBVIRT_PATIENCE_MS) };
    }
}

fn become_vmm(line: &Line, settings: impl FnOnce() -> Result<Settings>) -> Result<Infallible> {
    if line.is_probe() {
        let mut command = line.unchanged();
        return Err(command.exec()).context(format!("cannot start {:?}", command.get_program()));
    }
    let settings = settings()?;
    let dram = settings.dram.context(
        "say how much DRAM the VM has bought, with --dram or BELLOWS_DRAM; in a libvirt domain, \
         that is <qemu:env name='BELLOWS_DRAM' value='1G'/>",
    )?;
    let plan = line.plan(settings.agent).context("cannot wrap this VM")?;
    let memory = Size(plan.memory_bytes.next_multiple_of(MIB));
    purchase(
        plan.backed_bytes,
        dram,
        settings.min_uncompressed,
        Wording::Flags,
    )?;
    let name = (settings.name.clone()).unwrap_or_else(|| fit_name(plan.name.as_deref()));
    let vm = NewVm {
        dram: Some(dram),
        min_uncompressed: settings.min_uncompressed,
        vmm: Some(line.kind.into()),
        format: Some(settings.format),
        spill_quota: settings.spill_quota,
        labels: settings.labels()?,
        ..NewVm::new(&name, memory)
    };
    let host = match find_daemon(&settings)? {
        Some(path) => Host::Daemon(path),
        None => Host::Tracer(move |link| host_alone(link, dram, &settings)),
    };
    wrap::exec(line, &plan, vm, host, complain)
}

/// A guest's own name if that will do, and else one that no other VM has.
fn fit_name(guest: Option<&str>) -> Name {
    let guest = guest.unwrap_or_default();
    guest.parse().unwrap_or_else(|_| {
        let kept = guest.chars().filter(char::is_ascii_alphanumeric).take(48);
        let stem = Some(kept.collect::<String>()).filter(|stem| !stem.is_empty());
        let name = format!("{}-{}", stem.as_deref().unwrap_or("vm"), std::process::id());
        name.parse()
            .expect("it has only letters, digits and a dash")
    })
}

fn find_daemon(settings: &Settings) -> Result<Option<PathBuf>> {
    let (socket, path) = (&settings.socket, wrap::socket_beside(&settings.socket));
    match UnixStream::connect(&path).map_err(|error| (error.kind(), error)) {
        Ok(_) => Ok(Some(path)),
        Err((ErrorKind::NotFound | ErrorKind::ConnectionRefused, _)) => {
            if settings.require_daemon {
                bail!("no daemon is listening on {socket:?}; start `bellows serve`");
            } else if socket != Path::new(DEFAULT_SOCKET) {
                say(format_args!(
                    "no daemon is listening on {socket:?}, so the VM runs by itself"
                ));
            }
            Ok(None)
        }
        Err((ErrorKind::PermissionDenied, _)) => {
            bail!("permission denied on {path:?}; set the daemon's wrap_group to this user's group")
        }
        Err((_, error)) => Err(error).with_context(|| format!("cannot connect to {path:?}")),
    }
}

/// Does a daemon's part for one VM, until it ends.
fn host_alone(link: UnixStream, dram: Size, settings: &Settings) {
    let start = || {
        let (link, request) = (&link, &Request::receive(&link)?);
        let (driver, spec) = (Wrapped { link, request }, VmSpec::of(&request.vm)?);
        let objectives = purchase(
            spec.memory_bytes,
            dram,
            settings.min_uncompressed,
            Wording::Flags,
        )?;
        let site = Site::alone(&driver, objectives, &settings.spill_dir, io::sink())?;
        let vm = launch(&driver, &spec, site)?.vm;
        vm.wait_until_started().map(|()| vm)
    };
    let started = start();
    wrap::conclude(&link, &started);
    let Ok(vm) = started else { return };
    let status = vm.status_reader();
    let mut deaths = PagerDeaths::default();
    while !status.state().has_ended() {
        deaths.tell(&status.read());
        thread::sleep(WATCH_INTERVAL);
    }
    if status.state() == State::Failed {
        complain(anyhow!(status.read().reason.unwrap_or_default()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_guest_gets_a_name() {
        let own = |stem| format!("{stem}-{}", std::process::id());
        assert_eq!(fit_name(Some("web-1.eu")).as_str(), "web-1.eu");
        assert_eq!(fit_name(Some("Büro \"7\"")).as_str(), own("Bro7"));
        assert_eq!(fit_name(None).as_str(), own("vm"));
    }
}
