//! The one way to start a VM, for `run`, `demo`, `create` and `wrap`, or from a snapshot.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use bellows_api::{MIB, Refusal, VmSpec, VmStatus, failed, invalid};
use bellows_drivers::{Driver, Saved, Vmm, Wiring, discard_gate};
use bellows_pager::{AddressSpace, GuestMemory, VmOptions};
use bellows_policy::Objectives;
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{setsockopt, sockopt};

use crate::banks::{Ledger, keeper};
use crate::block::handle::Block;
use crate::block::shared::Member;
use crate::snapshot::{Kinship, Snapshot};
use crate::vm::agent::Agent;
use crate::vm::console::Console;
use crate::vm::descriptor_store::{DescriptorStore, Ends};
use crate::vm::handle::Vm;
use crate::vm::host_cache::HostCache;
use crate::vm::run_state::RunStateFile;
use crate::vm::status::{StatusReader, first_status, pager_options};
use crate::vm::supervisor::Parts;

/// What a guest can print before it has to wait for a supervisor.
const CONSOLE_BACKLOG_BYTES: i32 = 1 << 20;
/// The same for its agent's port, on which each line takes about a kibibyte.
const AGENT_BACKLOG_BYTES: usize = 4 << 20;

const BEING_RESTORED: &str = "it is being restored";

/// Where a VM is to run.
pub struct Site<'a> {
    /// The block that it joins.
    pub block: Arc<Block>,
    /// What a daemon calls that block.
    pub block_name: Option<&'a str>,
    /// Where its spill file goes.
    pub spill_dir: &'a Path,
    /// Takes the output of its serial port.
    pub console: Box<dyn Write + Send>,
    /// With one, a later daemon can adopt it.
    pub store: Option<DescriptorStore>,
    /// The status of the boot that this one follows, which is then kept up to date again.
    pub earlier: Option<StatusReader>,
}

impl<'a> Site<'a> {
    /// A block of its own, for a VM that has no daemon.
    pub fn alone(
        driver: &dyn Driver,
        objectives: Objectives,
        spill_dir: &'a Path,
        console: impl Write + Send + 'static,
    ) -> Result<Self> {
        Ok(Self {
            block: Arc::new(Block::alone(objectives, driver.is_wrapped())?),
            block_name: None,
            spill_dir,
            console: Box::new(console),
            store: None,
            earlier: None,
        })
    }
}

/// A VM whose VMM has been started.
pub struct Launched {
    /// The VM.
    pub vm: Vm,
    /// The files behind its memory, which take DRAM until their last holder lets go.
    pub memory: Arc<GuestMemory>,
    /// Its VMM may use direct I/O.
    pub direct_io: bool,
}

/// Tries a folder as a launch would, so that a fault there can be found early.
pub fn check_spill_dir(dir: &Path) -> Result<()> {
    let tried = GuestMemory::create("probe", 64 * MIB, dir).map(drop);
    tried.map_err(|error| anyhow!("{error} (set it with --spill-dir)"))
}

/// Starts the VMM and returns without waiting for it. The guest runs once the block's pager has
/// taken over its memory. No file has a name, so a refusal leaves nothing behind.
pub fn launch(driver: &dyn Driver, spec: &VmSpec, site: Site<'_>) -> Result<Launched, Refusal> {
    launch_from(driver, spec, site, None)
}

/// The same for a VM that goes on from `snapshot`. It is [held](Vm::hold) once its state is loaded.
pub fn resume(
    driver: &dyn Driver,
    spec: &VmSpec,
    site: Site<'_>,
    snapshot: &Snapshot,
    kinship: Kinship,
) -> Result<Launched, Refusal> {
    launch_from(driver, spec, site, Some((snapshot, kinship)))
}

fn launch_from(
    driver: &dyn Driver,
    spec: &VmSpec,
    site: Site<'_>,
    origin: Option<(&Snapshot, Kinship)>,
) -> Result<Launched, Refusal> {
    let name = spec.name.as_str();
    let mut status = first_status(name, spec.memory_bytes, 0);
    (status.vmm, status.wrapped) = (Some(driver.name()), driver.is_wrapped());
    status.block = site.block_name.map(str::to_owned);
    let quota = spec.spill_quota.map(|size| size.0);
    let mut options = pager_options(&mut status, spec.format, quota);
    let memory = GuestMemory::create(name, driver.ram_bytes(spec), site.spill_dir);
    let mut memory = memory.map_err(|error| failed(anyhow!(error)))?;
    let inherit = |(snapshot, kinship): (&Snapshot, Kinship)| {
        memory.inherit(name, snapshot.file().try_clone()?)?;
        // Clones keep it compressed, and so shared, until they use it.
        options.installs_working_set = !matches!(kinship, Kinship::Clone(_));
        anyhow::Ok((snapshot.device_state()?, kinship))
    };
    let origin = (origin.map(inherit).transpose())
        .map_err(|error| invalid("file", error.context("cannot use the snapshot")))?;
    let memory = Arc::new(memory);
    let direct_io = driver.direct_io(spec, site.block.pin_test());
    options.direct_io = direct_io.map_err(|error| invalid("disks", error))?;
    // What a VMM turns down is in the request: its kernel, a disk, its tap.
    let vm = start_vmm(driver, spec, site, &memory, options, status, origin);
    Ok(Launched {
        vm: vm.map_err(|error| invalid("vmm", error))?,
        memory,
        direct_io: options.direct_io,
    })
}

fn start_vmm(
    driver: &dyn Driver,
    spec: &VmSpec,
    site: Site<'_>,
    memory: &Arc<GuestMemory>,
    options: VmOptions,
    status: VmStatus,
    origin: Option<(File, Kinship)>,
) -> Result<Vm> {
    let (console_input, serial_input) = UnixStream::pair()?;
    let (console_output, serial_output) = io::pipe()?;
    let (agent, agent_port) = UnixStream::pair()?;
    if site.store.is_some() {
        // Where the host allows less, the guest only has to wait sooner.
        let backlog = FcntlArg::F_SETPIPE_SZ(CONSOLE_BACKLOG_BYTES);
        let _ = fcntl(&serial_output, backlog);
        let _ = setsockopt(&agent_port, sockopt::SndBufForce, &AGENT_BACKLOG_BYTES);
    }
    let wiring = Wiring {
        ram: memory.ram().as_fd(),
        serial_input: serial_input.into(),
        serial_output: serial_output.into(),
        agent: agent_port.into(),
        cgroup: site.block.cgroup().ok(),
        adoption: site.store.as_ref().map(DescriptorStore::descriptors),
        scratch_dir: site.spill_dir,
        direct_io: options.direct_io,
    };
    let earlier = site
        .earlier
        .as_ref()
        .map(StatusReader::read)
        .unwrap_or_default();
    let run_state = RunStateFile::create(
        Duration::from_secs_f64(earlier.uptime_seconds),
        earlier.reboots,
    )?;
    let (state, kinship) = origin.unzip();
    let is_copy = kinship != Some(Kinship::Same);
    let Vmm {
        mut process,
        userfaultfd,
        monitor,
        mut handles,
    } = match state {
        Some(state) => driver.restore(spec, wiring, Saved { state, is_copy })?,
        None => driver.start(spec, wiring)?,
    };
    let mut address_space = AddressSpace::new(process.pid(), userfaultfd)
        .map_err(|error| process.explain(driver.name(), error.into()))?;
    if let Some(gate) = discard_gate(&status, &handles) {
        address_space.set_discard_gate(gate.try_clone()?);
    }
    let member = Member {
        name: status.name.clone(),
        memory: Arc::clone(memory),
        address_space,
        back_ends: Vec::new(),
        options,
    };
    let gate = handles.pop_if(|_| driver.maps_more());
    let ledger = gate.map(|gate| Ledger::new(&member, gate, site.spill_dir));
    let ledger = ledger.transpose()?;
    if let Some(store) = site.store {
        let ends = Ends {
            run_state: run_state.as_fd(),
            console_input: console_input.as_fd(),
            console_output: console_output.as_fd(),
            agent: agent.as_fd(),
            stderr: process.stderr(),
        };
        let shelf = ledger.as_ref().map(Ledger::shelf);
        store.fill(memory, &member.address_space, ends, shelf, &handles)?;
    }
    if let Some(ledger) = ledger {
        keeper::start(ledger, Arc::clone(&site.block), &status)?;
    }
    let console = Console::start(OwnedFd::from(console_output).into(), site.console)?;
    let mut agent = Agent::new(agent)?;
    match &kinship {
        None | Some(Kinship::Same) => {}
        Some(Kinship::Restored) => agent.renew(None)?,
        Some(Kinship::Clone(macs)) => agent.renew(Some((&status.name, macs)))?,
    }
    let parts = Parts {
        host_cache: HostCache::watch(process.pid(), &status)?,
        process,
        monitor,
        console: Arc::new(console),
        agent,
        run_state,
        hold: kinship.map(|_| BEING_RESTORED.to_owned()),
        ancestor: Parts::ancestor_of(memory)?,
    };
    Vm::supervise(
        parts,
        console_input,
        site.block,
        Some(member),
        status,
        site.earlier,
    )
}
