//! One guest: its VMM, its memory, and the thread that watches over both.

mod agent;
mod supervisor;

use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bellows_pager::{AddressSpace, Format, GuestMemory, VmOptions};
use parking_lot::Mutex;

use crate::block::{Block, Member};
use crate::console::Console;
use crate::driver::{Driver, Vmm, Wiring};
use crate::spec::VmSpec;
use crate::status::{State, VmStatus};
use agent::Agent;
use supervisor::{Ports, Supervisor};

const STATE_POLL: Duration = Duration::from_millis(10);
const STATE_TIMEOUT: Duration = Duration::from_secs(2);

/// The files behind a VM's memory, and how pages are stored in them.
pub struct Backing {
    memory: Arc<GuestMemory>,
    options: VmOptions,
}

impl Backing {
    /// Makes the files. None has a name, so none can be left behind.
    pub fn create(spec: &VmSpec, spill_dir: &Path, format: Format) -> Result<Self> {
        let memory = GuestMemory::create(spec.name.as_str(), spec.memory_bytes, spill_dir)?;
        let mut options = VmOptions::default();
        options.format = format;
        Ok(Self {
            memory: Arc::new(memory),
            options,
        })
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

    /// Waits a short while for a VM that is alive to reach `state`.
    pub fn wait_for(&self, state: State) {
        let deadline = Instant::now() + STATE_TIMEOUT;
        while ![state, State::Stopped, State::Failed].contains(&self.state())
            && Instant::now() < deadline
        {
            thread::sleep(STATE_POLL);
        }
    }

    /// A copy of the status.
    pub fn read(&self) -> VmStatus {
        self.0.lock().clone()
    }
}

/// A VM that has been started. Dropping it stops it.
pub struct Vm {
    status: StatusReader,
    console: Arc<Console>,
    console_input: UnixStream,
    paused: Arc<AtomicBool>,
    /// Dropped to make the supervisor stop.
    keep_running: Option<Sender<()>>,
    supervisor: Option<JoinHandle<()>>,
}

impl Vm {
    /// Launches the VMM and returns without waiting for it. The guest runs once the block's pager
    /// has taken over its memory.
    pub fn start(
        driver: &dyn Driver,
        spec: &VmSpec,
        Backing { memory, options }: Backing,
        block: Arc<Block>,
        console_output: Box<dyn Write + Send>,
    ) -> Result<Self> {
        let (console_input, serial_port) = UnixStream::pair()?;
        let (agent, agent_port) = UnixStream::pair()?;
        let agent = Agent::new(agent)?;
        let wiring = Wiring {
            ram: memory.ram().as_fd(),
            console: serial_port.into(),
            agent: agent_port.into(),
            cgroup: block.cgroup().ok(),
        };
        let Vmm {
            mut process,
            userfaultfd,
            monitor,
        } = driver.launch(spec, wiring)?;
        let address_space = AddressSpace::new(process.pid(), userfaultfd)
            .map_err(|error| supervisor::explain(&mut process, driver.name(), error.into()))?;
        let console = Arc::new(Console::start(console_input.try_clone()?, console_output)?);
        let summary = block.summary();
        let mut status = VmStatus::new(&spec.name, spec.memory_bytes, summary.dram_bytes);
        (status.vmm, status.vmm_pid) = (Some(driver.name()), Some(process.pid()));
        status.record_block(summary);
        status.cgroup = block
            .cgroup()
            .ok()
            .map(|cgroup| cgroup.path().to_string_lossy().into_owned());
        status.cgroup_reason = block.cgroup().err().map(str::to_owned);
        let status = StatusReader::new(status);
        let paused = Arc::<AtomicBool>::default();
        let member = Member {
            name: spec.name.as_str().to_owned(),
            memory,
            address_space,
            options,
        };
        let supervisor = Supervisor::new(
            process,
            monitor,
            block,
            member,
            Ports {
                console: Arc::clone(&console),
                agent,
            },
            status.clone(),
            Arc::clone(&paused),
        );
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
        })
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

    /// Asks for the vCPUs to stop or to go on.
    pub fn set_paused(&self, paused: bool) {
        self.paused.store(paused, Ordering::Relaxed);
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
        self.stop();
    }
}
