//! The vCPU threads, and the state through which they are paused and stopped.

use std::os::unix::thread::JoinHandleExt;
use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kvm_ioctls::{VcpuExit, VcpuFd};
use nix::sys::signal::{SigSet, Signal};
use parking_lot::{Condvar, Mutex};

use crate::devices::Devices;
use crate::protocol::Status;
use crate::threads::spawn;
use crate::x86::{self, Ending};

/// Takes a vCPU out of the guest. It is not a real-time signal, so repeats do not queue up.
const KICK: Signal = Signal::SIGUSR1;
/// A kick that lands just before a vCPU enters the guest is lost, so kicks are repeated.
const KICK_INTERVAL: Duration = Duration::from_millis(10);

/// Where the threads meet. Its lock is never held over anything that can wait.
#[derive(Default)]
pub(crate) struct Switchboard {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    wanted_running: bool,
    ending: Option<Ending>,
    /// vCPU threads that are neither parked nor finished.
    active: usize,
    reboots: u64,
}

impl State {
    fn may_run(&self) -> bool {
        self.wanted_running && self.ending.is_none()
    }
}

impl Switchboard {
    pub fn want_running(&self, running: bool) {
        if std::mem::replace(&mut self.state.lock().wanted_running, running) != running {
            self.changed.notify_all();
        }
    }

    /// All but the balloon.
    pub fn status(&self) -> Status {
        let state = self.state.lock();
        Status {
            running: state.active > 0,
            reboots: state.reboots,
            powered_off: state.ending == Some(Ending::PowerOff),
            ..Status::default()
        }
    }

    pub fn wait_until_wanted(&self) {
        self.changed
            .wait_while(&mut self.state.lock(), |state| !state.wanted_running);
    }

    pub fn begin_reboot(&self) {
        self.update(|state| (state.ending, state.reboots) = (None, state.reboots + 1));
    }

    fn update(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// Parks a vCPU while the guest is paused, and says whether this boot goes on.
    fn wait_for_turn(&self) -> bool {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            !state.wanted_running && state.ending.is_none()
        });
        state.active += usize::from(state.may_run());
        state.may_run()
    }
}

pub(crate) fn prepare_kicks() -> Result<()> {
    // Any handler interrupts `KVM_RUN`, so nothing reads the flag.
    signal_hook::flag::register(KICK as libc::c_int, Arc::default())?;
    Ok(SigSet::from(KICK).thread_unblock()?)
}

/// Runs the guest, pausing it as wanted, until it resets or powers off and every vCPU has stopped.
pub(crate) fn run_all(
    vcpus: Vec<VcpuFd>,
    devices: &Arc<Devices>,
    board: &Arc<Switchboard>,
) -> Result<Ending> {
    let mut threads = Vec::new();
    for (index, mut vcpu) in vcpus.into_iter().enumerate() {
        let (devices, board) = (Arc::clone(devices), Arc::clone(board));
        threads.push(spawn(&format!("vcpu{index}"), move || {
            while board.wait_for_turn() {
                let ending = run(&mut vcpu, &devices, &board)
                    .with_context(|| format!("vCPU {index} cannot go on"))?;
                x86::note_pause(&vcpu);
                board.update(|state| {
                    state.active -= 1;
                    state.ending = state.ending.or(ending);
                });
            }
            Ok(())
        })?);
    }
    let mut devices_paused = false;
    let ending = loop {
        let mut state = board.state.lock();
        if !state.may_run() && state.active > 0 {
            threads.iter().for_each(kick);
            board.changed.wait_for(&mut state, KICK_INTERVAL);
        } else if let Some(ending) = state.ending {
            break ending;
        } else if devices_paused == state.wanted_running {
            drop(state);
            devices_paused = !devices_paused;
            devices.set_paused(devices_paused);
        } else {
            board.changed.wait(&mut state);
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
    while board.state.lock().may_run() {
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
            Err(error) if [libc::EINTR, libc::EAGAIN].contains(&error.errno()) => {}
            Err(error) => return Err(error).context("KVM_RUN failed"),
        }
    }
    Ok(None)
}
