//! Starts Firecracker, or takes on one that runs.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{PathBuf, absolute};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_api::{Disk, VmSpec, VmStatus};
use bellows_process::PidFd;
use bellows_process::trace::open_device;
use rustix::fs::{MemfdFlags, memfd_create};

use super::loading::{self, Load};
pub use super::monitor::NAME;
use super::monitor::{FireMonitor, Own};
use super::ram::Ram;
use super::saving::SCRATCH;
use super::{config, kernel};
use crate::api::{self, Api};
use crate::disk_locks::DiskLocks;
use crate::driver::{Driver, Monitor, Saved, Vmm, Wiring, exactly};
use crate::envelope::Envelope;
use crate::host;
use crate::process::Process;
use crate::relay::{self, Relay};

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
        let config = scratch(config::of(spec, &kernel)?.to_string().as_bytes())?;
        self.launch(spec, wiring, config, Source::Kernel(unpacked))
    }

    /// It gives each guest that it restores a new generation id, whether that is a copy or not.
    fn restore(&self, spec: &VmSpec, wiring: Wiring<'_>, saved: Saved) -> Result<Vmm> {
        let Envelope { machine, state } = Envelope::read(NAME, &saved.state)?;
        loading::check_disks(spec, &machine)?;
        let memory = File::from(memfd_create("bellows-nothing", MemfdFlags::CLOEXEC)?);
        memory.set_len(spec.memory_bytes)?;
        self.launch(spec, wiring, scratch(&state)?, Source::State(memory))
    }
}

/// What a guest begins with.
enum Source {
    /// With the kernel, if that had to be unpacked.
    Kernel(Option<File>),
    /// With an empty file for it to take for the guest's memory.
    State(File),
}

fn scratch(bytes: &[u8]) -> Result<File> {
    let mut file = File::from(memfd_create(SCRATCH, MemfdFlags::CLOEXEC)?);
    file.write_all(bytes)?;
    Ok(file)
}

impl Firecracker {
    /// `input` has its configuration, or its state.
    fn launch(
        &self,
        spec: &VmSpec,
        wiring: Wiring<'_>,
        input: File,
        source: Source,
    ) -> Result<Vmm> {
        let locks = spec.disks.iter().map(lock).collect::<Result<Vec<_>>>()?;
        let folder = tempfile::tempdir()?;
        for (index, disk) in locks.iter().enumerate() {
            symlink(path_of(disk), folder.path().join(config::disk_id(index)))?;
        }
        // It binds its API socket itself. Going through the descriptor keeps the address short.
        let handle = File::open(folder.path())?;
        let socket = path_of(&handle).join("api");
        // It takes serial input only from a terminal or a pipe.
        let (terminal, serial_input) =
            relay::raw_terminal().context("cannot create a terminal for the serial port")?;
        let mut command = wiring.command(&absolute(&self.program)?);
        command
            .current_dir(folder.path())
            .stdin(serial_input)
            .stdout(wiring.serial_output.try_clone()?);
        command.args(["--level", "Error", "--log-path", "/proc/self/fd/2"]);
        command.arg("--api-sock").arg(&socket);
        let (unpacked, memory) = match source {
            Source::Kernel(unpacked) => {
                command.arg("--config-file").arg(path_of(&input));
                (unpacked, None)
            }
            Source::State(memory) => (None, Some(memory)),
        };
        let mut inherited = vec![input.as_fd(), handle.as_fd()];
        inherited.extend((unpacked.iter().chain(&memory).chain(&locks)).map(AsFd::as_fd));

        let mut request = (memory.as_ref())
            .map(|memory| loading::request(spec, &path_of(&input), &path_of(memory)));
        let (ram, ram_bytes) = (wiring.ram.try_clone_to_owned()?, spec.memory_bytes);
        let (folder, address) = (Arc::new(folder), socket.clone());
        let needed = Arc::clone(&folder);
        let (mut process, (replaced, load)) =
            Process::spawn_followed(command, &inherited, move |tracee| {
                let mut load = None;
                let mapped = Ram::await_mapping(tracee, |_, call| {
                    if let Some(request) = request.take_if(|_| call.number == libc::SYS_listen) {
                        let api = Api(api::open(&address)?);
                        load = Some(Load::begin(api, request, Arc::clone(&needed))?);
                    }
                    Ok(())
                });
                let replaced = mapped.and_then(|mapped| {
                    let bytes = mapped.bytes();
                    ensure!(
                        bytes == ram_bytes,
                        "Firecracker has mapped {bytes} bytes of RAM, not {ram_bytes}"
                    );
                    mapped.replace(tracee, ram.as_fd(), open_device().as_ref().map(AsFd::as_fd))
                });
                let held = replaced.and_then(|fds| Ok(tracee.release_stopped().map(|()| fds)?));
                Ok((held, load))
            })?;
        let [gate, userfaultfd] = replaced.map_err(|error| process.explain(NAME, error))?;
        let api = api::open(&socket).context("cannot reach Firecracker's API")?;
        if load.is_some() {
            // It has read the state.
            input.set_len(0)?;
        }
        let mut handles = vec![gate, api, wiring.serial_input, terminal, wiring.agent];
        handles.push(DiskLocks::handle()?);
        let copies = handles.iter().map(OwnedFd::try_clone);
        let (api, mut own) = ours(
            copies.collect::<Result<_, _>>()?,
            PidFd::open(process.pid())?,
            process.pid(),
        )?;
        (own.is_stopped, own.unpacked_kernel, own.load) = (true, unpacked, load);
        Ok(Vmm {
            monitor: Box::new(FireMonitor::start(api, Some(own), true, 0)?),
            process,
            userfaultfd,
            handles,
        })
    }
}

/// The handles are the discard gate's, the API's, those of the serial port and the agent, and that of the
/// disks' locks unless an earlier Bellows started it. It has no port for the agent, whose socket only has to
/// stay open.
fn ours(mut handles: Vec<OwnedFd>, process: PidFd, pid: u32) -> Result<(Api, Own)> {
    let unlocked = handles.split_off(handles.len().min(5)).pop();
    let locks = DiskLocks::new(pid, process.try_clone()?, unlocked);
    let [_, api, serial, terminal, agent] = exactly(handles)?;
    let own = Own::new(pid, process, Relay::start(serial, terminal)?, agent, locks);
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
