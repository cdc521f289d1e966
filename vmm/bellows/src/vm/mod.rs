//! One guest: its VMM, its memory, and the thread that watches over both.

mod agent;
mod launch;
mod memo;
mod supervisor;
mod vault;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_pager::{GuestMemory, VmOptions};
use parking_lot::Mutex;

use crate::block::{Block, Member};
use crate::console::Console;
use crate::driver::Driver;
use crate::spec::VmSpec;
use crate::status::{State, VmStatus};
pub use launch::Adoptee;
use supervisor::{Parts, Supervisor};
pub use vault::{Orphan, Vault};

const STATE_POLL: Duration = Duration::from_millis(10);
const STATE_TIMEOUT: Duration = Duration::from_secs(10);

/// The files behind a VM's memory, and how pages are stored in them.
pub struct Backing {
    memory: Arc<GuestMemory>,
    options: VmOptions,
}

impl Backing {
    /// Makes the files. None has a name, so none can be left behind.
    pub fn create(spec: &VmSpec, spill_dir: &Path, options: VmOptions) -> Result<Self> {
        let memory = GuestMemory::create(spec.name.as_str(), spec.memory_bytes, spill_dir)?;
        Ok(Self {
            memory: Arc::new(memory),
            options,
        })
    }

    /// Lets the VMM use direct I/O if it will, or says why it cannot in this block.
    pub fn allow_direct_io(
        &mut self,
        driver: &dyn Driver,
        spec: &VmSpec,
        block: &Block,
    ) -> Result<bool> {
        self.options.direct_io = driver.direct_io(spec, block.pin_test())?;
        Ok(self.options.direct_io)
    }

    /// The files, for whoever wants to measure them.
    pub fn memory(&self) -> Arc<GuestMemory> {
        Arc::clone(&self.memory)
    }
}

/// A VM's latest status. Reading it never waits on a VMM or a pager.
#[derive(Clone)]
pub struct StatusReader(Arc<Mutex<VmStatus>>);

impl StatusReader {
    /// A status that nothing updates yet.
    pub fn new(status: VmStatus) -> Self {
        Self(Arc::new(Mutex::new(status)))
    }

    /// The state alone.
    pub fn state(&self) -> State {
        self.0.lock().state
    }

    /// Waits a while for the vCPUs to stop or to go on. False if the VMM has not done as it was told.
    pub fn wait_until_paused(&self, paused: bool) -> bool {
        let deadline = Instant::now() + STATE_TIMEOUT;
        loop {
            let VmStatus { state, blocked, .. } = *self.0.lock();
            // A guest that is blocked goes on by itself, once it can.
            let done = blocked || state.has_ended() || (state == State::Paused) == paused;
            if done || Instant::now() >= deadline {
                return done;
            }
            thread::sleep(STATE_POLL);
        }
    }

    /// A copy of the status.
    pub fn read(&self) -> VmStatus {
        self.0.lock().clone()
    }
}

/// A VM that has been started. Dropping it stops it, unless it may outlive this process.
pub struct Vm {
    status: StatusReader,
    console: Arc<Console>,
    console_input: UnixStream,
    paused: Arc<AtomicBool>,
    /// Dropped to make the supervisor stop.
    keep_running: Option<Sender<()>>,
    supervisor: Option<JoinHandle<()>>,
    outlives: bool,
}

impl Vm {
    /// `member` is for the block, once the VMM has mapped its RAM.
    fn supervise(
        parts: Parts,
        console_input: UnixStream,
        block: Arc<Block>,
        member: Option<Member>,
        mut status: VmStatus,
    ) -> Result<Self> {
        status.vmm_pid = Some(parts.process.pid());
        status.record_block(block.summary());
        if let (None, Ok(Some(usage))) = (&member, block.usage(&status.name)) {
            status.record_usage(&usage);
        }
        status.cgroup = block
            .cgroup()
            .ok()
            .map(|cgroup| cgroup.path().to_string_lossy().into_owned());
        status.cgroup_reason = block.cgroup().err().map(str::to_owned);
        let status = StatusReader::new(status);
        let paused = Arc::new(AtomicBool::new(parts.memo.read().paused));
        let console = Arc::clone(&parts.console);
        let supervisor = Supervisor::new(parts, block, member, status.clone(), Arc::clone(&paused));
        let (keep_running, stop) = mpsc::channel();
        let supervisor = thread::Builder::new()
            .name("vm-supervisor".into())
            .spawn(move || supervisor.run(&stop))?;
        Ok(Self {
            status,
            console,
            console_input,
            paused,
            keep_running: Some(keep_running),
            supervisor: Some(supervisor),
            outlives: false,
        })
    }

    /// From now on only [`Self::stop`] stops the VM, which has a vault.
    pub fn let_outlive(&mut self) {
        self.outlives = true;
    }

    /// Waits until the guest runs, or says why it never will. The supervisor bounds the wait.
    pub fn wait_until_started(&self) -> Result<()> {
        while self.status.state() == State::Starting {
            thread::sleep(STATE_POLL);
        }
        let status = self.status.read();
        ensure!(
            status.state != State::Failed,
            status.reason.unwrap_or_default()
        );
        Ok(())
    }

    /// Records which of a host's blocks the VM is in, which decides what its agent is told.
    pub fn set_block_name(&self, name: &str) {
        self.status.0.lock().block = Some(name.to_owned());
    }

    /// Asks for the vCPUs to stop or to go on, and returns what was asked for before.
    pub fn set_paused(&self, paused: bool) -> bool {
        self.paused.swap(paused, Ordering::Relaxed)
    }

    /// A handle on the status, which outlives the VM.
    pub fn status_reader(&self) -> StatusReader {
        self.status.clone()
    }

    /// A stream whose bytes arrive at the guest's serial port.
    pub fn console_input(&self) -> Result<UnixStream> {
        self.console_input
            .try_clone()
            .context("cannot connect to the console")
    }

    /// Whether the VMM has gone and all of the guest's output has been passed on.
    pub fn console_is_drained(&self) -> bool {
        self.console.is_drained()
    }

    /// Pulls the plug, and returns once the VMM is gone and the status is final.
    pub fn stop(&mut self) {
        self.keep_running = None;
        if self
            .supervisor
            .take()
            .is_some_and(|thread| thread.join().is_err())
        {
            let mut status = self.status.0.lock();
            status.state = State::Failed;
            status.reason = Some("the VM's supervisor crashed".to_owned());
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if self.outlives {
            std::mem::forget(self.keep_running.take());
        } else {
            self.stop();
        }
    }
}
