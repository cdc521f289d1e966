//! Puts a VMM that someone else runs under Bellows.
//!
//! The wrapping process itself becomes the VMM, so that its id, parent, descriptors, signals and
//! exit status need no forwarding. It first forks an [`escort`], which is no child of the VMM.
//! The VM's memory comes from a host over a [`protocol`]: from a daemon, or else from the escort.

mod escort;
mod guard;
pub mod line;
pub mod protocol;

use std::convert::Infallible;
use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, bail};
use bellows_process::{channel, rights};
use nix::fcntl::{FcntlArg, fcntl};

use self::escort::Briefing;
use self::line::{Control, Line, Plan};
use self::protocol::{Grant, Request};
use crate::disk::DIRECT_IO;
use crate::driver::cloud_hypervisor::{Api, Gate};
use crate::model::NewVm;
use crate::process;

/// Cloud Hypervisor's snapshots and migrations name the RAM file by its number. Wherever else they
/// are opened, this one is unlikely to mean some other file.
const RAM_DESCRIPTOR: i32 = 900;

/// Who keeps the VM within its DRAM.
pub enum Host<F> {
    /// The daemon at the other end.
    Daemon(UnixStream),
    /// The escort, by running this on the host's end of the protocol until the VM has ended.
    Escort(F),
}

/// Becomes the VMM of `line`, or says why not. This process must have only one thread.
pub fn exec(
    line: &Line,
    plan: &Plan,
    vm: NewVm,
    host: Host<impl FnOnce(UnixStream) + Send + 'static>,
) -> Result<Infallible> {
    let (link, escort) = escort::start(host)?;
    let mut vault_slot = OwnedFd::from(File::open("/dev/null")?);
    let grant = Request::new(vm, vault_slot.as_raw_fd()).send(&link)?;
    let Grant {
        ram,
        lease,
        vault,
        device,
        direct_io,
    } = grant;
    if let Some(option) = plan.direct_io.as_ref().filter(|_| !direct_io) {
        bail!("cannot wrap this VM: {option} {DIRECT_IO}");
    }
    let ram = match fcntl(&ram, FcntlArg::F_DUPFD_CLOEXEC(RAM_DESCRIPTOR)) {
        // SAFETY: the call has just made this descriptor.
        Ok(high) => unsafe { OwnedFd::from_raw_fd(high) },
        Err(_) => ram,
    };
    if let Some(vault) = vault {
        // The copy stays open across the exec.
        nix::unistd::dup2(vault, &mut vault_slot)?;
    }

    let mut command = Command::new(&line.program);
    let (mut handles, mut control, mut gate) = (Vec::new(), None, None);
    match plan.control {
        Control::Qmp => {
            let (ours, theirs) = UnixStream::pair()?;
            handles.push(ours.into());
            control = Some(OwnedFd::from(theirs));
        }
        Control::NewApi => {
            let (api, listener) = Api::create().context("cannot create an API socket")?;
            handles.push(api);
            control = Some(listener.into());
        }
        Control::ApiAt(_) => {}
    }
    if plan.control != Control::Qmp {
        gate = Some(Gate::install(&mut command)?);
    }
    let control_number = control.as_ref().map_or(-1, AsRawFd::as_raw_fd);
    command
        .arg0(&line.name)
        .args(plan.arguments(ram.as_raw_fd(), control_number));
    let mut inherited = vec![ram.as_fd(), lease.as_fd()];
    inherited.extend(control.iter().chain(&device).map(AsFd::as_fd));
    rights::bequeath(&mut command, &inherited);

    process::allow_tracing();
    let briefing = Briefing {
        pid: std::process::id(),
        forks: plan.forks,
        ram: ram.as_raw_fd(),
        lease: lease.as_raw_fd(),
        device: device.as_ref().map(AsRawFd::as_raw_fd),
        gate: gate.as_ref().map(AsRawFd::as_raw_fd),
        control: plan.control.clone(),
    };
    let handles: Vec<_> = handles.iter().map(OwnedFd::as_fd).collect();
    channel::send(&escort, &briefing, &handles)?;
    protocol::hear(&escort, "the escort")?;
    process::prepare_for_guest_memory()?;
    guard::install(line.kind, direct_io)?;
    Err(command.exec()).with_context(|| format!("cannot start {:?}", line.program))
}
