//! Starts Firecracker, or takes on one that runs.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use bellows_api::{Disk, VmSpec, VmStatus};
use bellows_process::PidFd;
use bellows_process::trace::open_device;
use rustix::fs::{MemfdFlags, memfd_create};

use super::monitor::{FireMonitor, Own};
use super::ram::Ram;
use super::{config, kernel};
use crate::api::{self, Api};
use crate::driver::{Driver, Monitor, Vmm, Wiring, exactly};
use crate::host;
use crate::process::Process;
use crate::relay::{self, Relay};

pub const NAME: &str = "firecracker";

pub struct Firecracker {
    program: PathBuf,
}

impl Firecracker {
    pub fn find() -> Result<Self> {
        let program = host::find_program(NAME, "BELLOWS_FIRECRACKER")
            .map_err(|error| anyhow!("{error:#}; install Firecracker, or use --vmm builtin"))?;
        Ok(Self { program })
    }
}

/// A path to a descriptor, in any process that has it under this number.
fn path_of(file: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// It takes no lock on a disk, so it inherits one: for one writer, or for many readers.
fn lock(disk: &Disk) -> Result<File> {
    let (path, read_only) = (disk.path.clone(), disk.read_only);
    let locked = bellows_microvm::open_locked(&bellows_microvm::Disk { path, read_only }, false);
    locked.with_context(|| format!("cannot use disk {:?}", disk.path))
}

impl Driver for Firecracker {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> PathBuf {
        self.program.clone()
    }

    /// It has none.
    fn direct_io(&self, _: &VmSpec, _: Result<()>) -> Result<bool> {
        Ok(false)
    }

    fn start(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        let kernel = spec.kernel.as_ref().context("the VM has no kernel")?;
        let unpacked = kernel::unpack(kernel, wiring.scratch_dir)
            .with_context(|| format!("cannot unpack kernel {kernel:?} for Firecracker"))?;
        let kernel = unpacked.as_ref().map_or(kernel.clone(), path_of);
        let locks = spec.disks.iter().map(lock).collect::<Result<Vec<_>>>()?;
        let mut config = File::from(memfd_create("bellows-config", MemfdFlags::CLOEXEC)?);
        config.write_all(config::of(spec, &kernel)?.to_string().as_bytes())?;
        // It binds its API socket itself. Going through the descriptor keeps the address short.
        let folder = tempfile::tempdir()?;
        let handle = File::open(folder.path())?;
        let socket = path_of(&handle).join("api");
        // It takes serial input only from a terminal or a pipe.
        let (terminal, input) =
            relay::raw_terminal().context("cannot create a terminal for the serial port")?;
        let mut command = wiring.command(&self.program);
        command
            .stdin(input)
            .stdout(wiring.serial_output.try_clone()?);
        command.args(["--level", "Error", "--log-path", "/proc/self/fd/2"]);
        command
            .arg("--config-file")
            .arg(path_of(&config))
            .arg("--api-sock")
            .arg(&socket);
        let mut inherited = vec![config.as_fd(), handle.as_fd()];
        inherited.extend(unpacked.iter().chain(&locks).map(AsFd::as_fd));

        let ram = wiring.ram.try_clone_to_owned()?;
        let (mut process, replaced) =
            Process::spawn_followed(command, &inherited, move |tracee| {
                let replaced = Ram::await_mapping(tracee, |_, _| Ok(())).and_then(|mapped| {
                    mapped.replace(tracee, ram.as_fd(), open_device().as_ref().map(AsFd::as_fd))
                });
                Ok(replaced.and_then(|fds| Ok(tracee.release_stopped().map(|()| fds)?)))
            })?;
        let [gate, userfaultfd] = replaced.map_err(|error| process.explain(NAME, error))?;
        let api = api::open(&socket).context("cannot reach Firecracker's API")?;
        let handles = vec![gate, api, wiring.serial_input, terminal, wiring.agent];
        let copies = handles.iter().map(OwnedFd::try_clone);
        let (api, mut own) = ours(
            copies.collect::<Result<_, _>>()?,
            PidFd::open(process.pid())?,
            process.pid(),
        )?;
        (own.is_stopped, own.unpacked_kernel) = (true, unpacked);
        Ok(Vmm {
            monitor: Box::new(FireMonitor::start(api, Some(own), true, 0)?),
            process,
            userfaultfd,
            handles,
        })
    }
}

/// The handles are the discard gate's, the API's, and those of the serial port and the agent. It has no
/// port for the agent, whose socket only has to stay open.
fn ours(handles: Vec<OwnedFd>, process: PidFd, pid: u32) -> Result<(Api, Own)> {
    let [_, api, serial, terminal, agent] = exactly(handles)?;
    let own = Own::new(pid, process, Relay::start(serial, terminal)?, agent);
    Ok((Api(api), own))
}

pub fn adopt(vm: &VmStatus, process: &PidFd, handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    let (api, own) = match vm.vmm_pid.filter(|_| !vm.wrapped) {
        Some(pid) => ours(handles, process.try_clone()?, pid).map(|(api, own)| (api, Some(own)))?,
        None => exactly(handles).map(|[_, api]| (Api(api), None))?,
    };
    Ok(Box::new(FireMonitor::start(api, own, false, vm.reboots)?))
}

/// A monitor for one that `bellows wrap` holds where it has just mapped its RAM.
pub fn join([_, api]: [OwnedFd; 2]) -> Result<Box<dyn Monitor>> {
    Ok(Box::new(FireMonitor::start(Api(api), None, true, 0)?))
}
