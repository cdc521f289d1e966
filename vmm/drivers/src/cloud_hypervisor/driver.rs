//! Starts Cloud Hypervisor, or takes on one that runs.

use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use bellows_api::{Aio, Disk, DiskFormat, Firmware, VmSpec, VmStatus};
use bellows_process::PidFd;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::gate::Gate;
use super::loading::Load;
pub use super::monitor::NAME;
use super::monitor::{CloudMonitor, Origin, Ports};
use crate::api::{self, Api, path_text};
use crate::direct::cache_of;
use crate::disk_locks::DiskLocks;
use crate::driver::{Driver, Monitor, Saved, Vmm, Wiring, exactly};
use crate::envelope::Envelope;
use crate::process::Process;
use crate::relay::{self, Relay};
use crate::{firmware, host};

/// Long enough for each of its threads to notice a stop.
const STOP_TIME: Duration = Duration::from_millis(20);

pub struct CloudHypervisor {
    program: PathBuf,
}

impl CloudHypervisor {
    pub fn find() -> Result<Self> {
        let program = host::find_program("cloud-hypervisor", "BELLOWS_CLOUD_HYPERVISOR").map_err(
            |error| anyhow!("{error:#}; install Cloud Hypervisor, or use --vmm builtin"),
        )?;
        Ok(Self { program })
    }
}

impl Driver for CloudHypervisor {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> PathBuf {
        self.program.clone()
    }

    fn start(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        let config = config(spec, wiring.ram.as_raw_fd(), wiring.direct_io)?;
        self.launch(wiring, Origin::New(config))
    }

    /// It has no generation id to renew.
    fn restore(&self, spec: &VmSpec, wiring: Wiring<'_>, saved: Saved) -> Result<Vmm> {
        let config = config(spec, wiring.ram.as_raw_fd(), wiring.direct_io)?;
        let load = Load::prepare(config, &Envelope::read(NAME, &saved.state)?)?;
        self.launch(wiring, Origin::Restored(load))
    }
}

impl CloudHypervisor {
    fn launch(&self, wiring: Wiring<'_>, origin: Origin) -> Result<Vmm> {
        let (api, listener) =
            api::create().context("cannot create Cloud Hypervisor's API socket")?;
        // It takes serial input only from a terminal.
        let (terminal, input) =
            relay::raw_terminal().context("cannot create a terminal for the serial port")?;
        let mut command = wiring.command(&self.program);
        command
            .stdin(input)
            .stdout(wiring.serial_output.try_clone()?);
        // With --no-shutdown a power-off can be told from a stray SIGTERM.
        command.args([
            "--no-shutdown",
            "--api-socket",
            &format!("fd={}", listener.as_raw_fd()),
        ]);
        let slot = Gate::install(&mut command)?;
        let mut inherited = vec![wiring.ram, listener.as_fd()];
        if let Origin::Restored(load) = &origin {
            inherited.extend(load.inherited());
        }
        let (process, userfaultfd) = Process::spawn_traced(command, &inherited)?;
        let gate = process
            .copy_descriptor(slot.as_raw_fd())
            .context("cannot copy the VMM's seccomp listener")?;
        let mut handles = vec![api, gate, wiring.serial_input, terminal, wiring.agent];
        handles.push(DiskLocks::handle()?);
        let vmm = (process.pid(), PidFd::open(process.pid())?);
        let copies = handles.iter().map(OwnedFd::try_clone);
        Ok(Vmm {
            process,
            userfaultfd,
            handles: copies.collect::<Result<_, _>>()?,
            monitor: monitor(handles, origin, Some(vmm))?,
        })
    }
}

pub fn adopt(vm: &VmStatus, process: &PidFd, handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    // A call that the last daemon held at the gate can no longer be answered. Stopping the process
    // interrupts it, and it comes again.
    process.signal(Signal::SIGSTOP);
    std::thread::sleep(STOP_TIME);
    process.signal(Signal::SIGCONT);
    let reboots = vm.reboots;
    let vmm = (vm.vmm_pid).map(|pid| process.try_clone().map(|process| (pid, process)));
    monitor(handles, Origin::Adopted { reboots }, vmm.transpose()?)
}

/// A monitor for one that `bellows wrap` has started.
pub fn join(handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    monitor(handles, Origin::Wrapped, None)
}

/// The handles are the API's, then the gate's unless it has banks, and then those of the ports unless
/// it is wrapped. That of the disks' locks follows them, unless an earlier Bellows started it.
fn monitor(
    mut handles: Vec<OwnedFd>,
    origin: Origin,
    vmm: Option<(u32, PidFd)>,
) -> Result<Box<dyn Monitor>> {
    let own = match handles.len() {
        ..=2 => None,
        _ => {
            let (pid, process) = vmm.context("the VMM's process is not known")?;
            let unlocked = handles.split_off(handles.len().min(5)).pop();
            let [serial, terminal, agent] = exactly(handles.split_off(2))?;
            let ports = Ports::new(Relay::start(serial, terminal)?, agent);
            Some((ports, DiskLocks::new(pid, process, unlocked)))
        }
    };
    let gate = handles
        .split_off(handles.len().min(1))
        .pop()
        .map(match origin {
            Origin::New(_) | Origin::Restored(_) | Origin::Wrapped => Gate::new,
            Origin::Adopted { .. } => Gate::adopt,
        });
    let [api] = exactly(handles)?;
    Ok(Box::new(CloudMonitor::start(Api(api), origin, gate, own)?))
}

/// The VM as JSON, in which no path can be taken for an option.
pub(super) fn config(spec: &VmSpec, ram: RawFd, direct_io: bool) -> Result<Value> {
    let disk = |disk: &Disk| {
        let is_qcow2 = disk.format == Some(DiskFormat::Qcow2);
        let mut config = json!({
            "path": path_text(&disk.path)?, "readonly": disk.read_only,
            "image_type": if is_qcow2 { "Qcow2" } else { "Raw" }, "backing_files": is_qcow2,
            "direct": cache_of(disk, direct_io).is_direct(),
        });
        // It takes the first that is left of io_uring, native and threads. Its schema has neither field.
        if let Some(aio @ (Aio::Native | Aio::Threads)) = disk.aio {
            config["disable_io_uring"] = true.into();
            config["disable_aio"] = (aio == Aio::Threads).into();
        }
        Ok(config)
    };
    let zone = json!({ "id": "ram", "size": spec.memory_bytes, "file": format!("/proc/self/fd/{ram}"), "shared": true });
    Ok(json!({
        "cpus": { "boot_vcpus": spec.cpus, "max_vcpus": spec.cpus },
        "memory": { "size": 0, "thp": false, "zones": [zone] },
        "payload": payload(spec)?,
        "disks": spec.disks.iter().map(disk).collect::<Result<Vec<_>>>()?,
        "net": spec.cards().map(|(net, mac)| json!({ "tap": net.tap(), "mac": mac.to_string() })).collect::<Vec<_>>(),
        "balloon": { "size": 0, "deflate_on_oom": true, "free_page_reporting": true },
        "serial": { "mode": "Tty" },
        "console": { "mode": "Pty" },
    }))
}

fn payload(spec: &VmSpec) -> Result<Value> {
    Ok(match &spec.firmware {
        Firmware::None => json!({
            "kernel": path_text(spec.kernel.as_deref().context("the VM has no kernel")?)?,
            "initramfs": spec.initrd.as_deref().map(path_text).transpose()?,
            "cmdline": spec.cmdline,
        }),
        Firmware::File(path) => json!({ "firmware": path_text(path)? }),
        _ => json!({ "firmware": path_text(&firmware::find(firmware::FOR_CLOUD_HYPERVISOR)?)? }),
    })
}
