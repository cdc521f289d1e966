//! The vCPU threads.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail};
use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::Mutex;

use crate::devices::Devices;
use crate::switchboard::{Duty, Save, Switchboard};
use crate::threads::spawn;
use crate::x86::{self, Ending, Vcpu};

/// Takes a vCPU out of the guest. It is not a real-time signal, so repeats do not queue up.
const KICK: Signal = Signal::SIGUSR1;

/// Its thread holds the lock unless it is parked.
pub(crate) type SharedVcpu = Arc<Mutex<Vcpu>>;

pub(crate) fn prepare_kicks() -> Result<()> {
    // Any handler interrupts `KVM_RUN`, so nothing reads the flag.
    signal_hook::flag::register(KICK as libc::c_int, Arc::default())?;
    Ok(SigSet::from(KICK).thread_unblock()?)
}

/// Runs the guest, pausing it as wanted, until it resets or powers off and every vCPU has stopped.
/// `save` is called with every vCPU parked, and leaves the devices paused.
pub(crate) fn run_all(
    vcpus: &[SharedVcpu],
    devices: &Arc<Devices>,
    board: &Arc<Switchboard>,
    save: impl Fn(Save),
) -> Result<Ending> {
    let mut threads = Vec::new();
    for (index, vcpu) in vcpus.iter().cloned().enumerate() {
        let (devices, board) = (Arc::clone(devices), Arc::clone(board));
        threads.push(spawn(&format!("vcpu{index}"), move || {
            while board.wait_for_turn() {
                let fd = &mut vcpu.lock().fd;
                let ending = run(fd, &devices, &board)
                    .with_context(|| format!("vCPU {index} cannot go on"))?;
                x86::note_pause(fd);
                board.end_turn(ending);
            }
            Ok(())
        })?);
    }
    let mut devices_paused = true;
    let ending = loop {
        match board.next_duty(devices_paused, || threads.iter().for_each(kick)) {
            Duty::Save(request) => {
                devices_paused = true;
                save(request);
            }
            Duty::ToggleDevices => {
                devices_paused = !devices_paused;
                devices.set_paused(devices_paused);
            }
            Duty::End(ending) => break ending,
        }
    };
    for thread in threads {
        // A panic has ended the process already.
        let _ = thread.join();
    }
    Ok(ending)
}

fn kick(thread: &JoinHandle<()>) {
    // SAFETY: the handle has not been joined, so it still names this thread.
    unsafe { libc::pthread_kill(thread.as_pthread_t(), KICK as libc::c_int) };
}

/// Runs until this vCPU ends the boot, or has to stop.
fn run(vcpu: &mut VcpuFd, devices: &Devices, board: &Switchboard) -> Result<Option<Ending>> {
    loop {
        // KVM finishes a port or MMIO access only in the next `KVM_RUN`, and no saved state shows
        // one that is under way. So the last call does that alone, and stays out of the guest.
        let stops = !board.may_run();
        vcpu.set_kvm_immediate_exit(stops.into());
        match vcpu.run() {
            Ok(VcpuExit::IoIn(port, data)) => devices.ports.read(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(ending) = devices.ports.write(port, data) {
                    return Ok(Some(ending));
                }
            }
            Ok(VcpuExit::MmioRead(address, data)) => devices.read(address, data),
            Ok(VcpuExit::MmioWrite(address, data)) => devices.write(address, data),
            // A triple fault.
            Ok(VcpuExit::Shutdown) => return Ok(Some(Ending::Reset)),
            Ok(VcpuExit::Intr) => {}
            Ok(VcpuExit::InternalError) => bail!(
                "KVM cannot emulate the guest's instruction at {:#x}",
                x86::instruction_pointer(vcpu)?
            ),
            Ok(exit) => bail!("KVM stopped it with {exit:x?}"),
            Err(error) if stops && error.errno() == libc::EINTR => return Ok(None),
            Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
            Err(error) => return Err(error).context("KVM_RUN failed"),
        }
    }
}
