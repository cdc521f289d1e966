//! The two ways in which a VM comes under supervision: it is started, or adopted.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::Result;
use bellows_pager::{AddressSpace, VmOptions};
use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::socket::{setsockopt, sockopt};

use super::agent::Agent;
use super::memo::MemoFile;
use super::supervisor::{self, Parts};
use super::vault::{Ends, Orphan, Vault};
use super::{Backing, Vm};
use crate::block::{Block, Member};
use crate::console::Console;
use crate::driver::{self, Driver, Vmm, Wiring};
use crate::process::Process;
use crate::spec::VmSpec;
use crate::status::{State, VmStatus};

/// What a guest can print before it has to wait for a supervisor.
const CONSOLE_BACKLOG_BYTES: i32 = 1 << 20;
/// The same for its agent's port, on which each line takes about a kibibyte.
const AGENT_BACKLOG_BYTES: usize = 4 << 20;

impl Vm {
    /// Launches the VMM and returns without waiting for it. The guest runs once the block's pager
    /// has taken over its memory. With a `vault` it can outlive this process.
    pub fn start(
        driver: &dyn Driver,
        spec: &VmSpec,
        mut backing: Backing,
        block: Arc<Block>,
        output: Box<dyn Write + Send>,
        vault: Option<Vault>,
    ) -> Result<Self> {
        backing.allow_direct_io(driver, spec, &block)?;
        let Backing { memory, options } = backing;
        let (console_input, serial_input) = UnixStream::pair()?;
        let (console_output, serial_output) = io::pipe()?;
        let (agent, agent_port) = UnixStream::pair()?;
        if vault.is_some() {
            // Where the host allows less, the guest only has to wait sooner.
            let _ = fcntl(
                &serial_output,
                FcntlArg::F_SETPIPE_SZ(CONSOLE_BACKLOG_BYTES),
            );
            let _ = setsockopt(&agent_port, sockopt::SndBufForce, &AGENT_BACKLOG_BYTES);
        }
        let wiring = Wiring {
            ram: memory.ram().as_fd(),
            serial_input: serial_input.into(),
            serial_output: serial_output.into(),
            agent: agent_port.into(),
            cgroup: block.cgroup().ok(),
            vault: vault.as_ref(),
            direct_io: options.direct_io,
        };
        let memo = MemoFile::create()?;
        let Vmm {
            mut process,
            userfaultfd,
            monitor,
            handles,
        } = driver.launch(spec, wiring)?;
        let address_space = AddressSpace::new(process.pid(), userfaultfd)
            .map_err(|error| supervisor::explain(&mut process, driver.name(), error.into()))?;
        if let Some(vault) = vault {
            let ends = Ends {
                memo: memo.as_fd(),
                console_input: console_input.as_fd(),
                console_output: console_output.as_fd(),
                agent: agent.as_fd(),
                stderr: process.stderr(),
            };
            vault.fill(&memory, &address_space, ends, &handles)?;
        }
        let name = spec.name.as_str();
        let mut status = VmStatus::new(name, spec.memory_bytes, 0);
        status.vmm = Some(driver.name());
        status.wrapped = driver.is_wrapped();
        status.record_options(&options);
        let parts = Parts {
            process,
            monitor,
            console: Arc::new(Console::start(
                OwnedFd::from(console_output).into(),
                output,
            )?),
            agent: Agent::new(agent)?,
            memo,
        };
        let member = Member {
            name: name.to_owned(),
            memory,
            address_space,
            options,
        };
        Self::supervise(parts, console_input, block, Some(member), status)
    }
}

/// An orphan that is ready to be supervised, once its block has its [`Member`].
pub struct Adoptee {
    parts: Parts,
    console_input: UnixStream,
    status: VmStatus,
}

impl Adoptee {
    /// `status` has the VM's name, memory and VMM.
    pub fn new(
        orphan: Orphan,
        mut status: VmStatus,
        options: VmOptions,
        output: Box<dyn Write + Send>,
    ) -> Result<(Self, Member)> {
        let ends = orphan.ends;
        let memo = MemoFile::open(ends.memo.into())?;
        let known = memo.read();
        (status.state, status.reason) = match known.paused {
            true => (
                State::Paused,
                Some(supervisor::PAUSED_ON_REQUEST.to_owned()),
            ),
            false => (State::Running, None),
        };
        // The VMM gives the true size in a moment.
        status.balloon_target_bytes = known.balloon_target_bytes;
        status.balloon_bytes = known.balloon_target_bytes;
        (status.reboots, status.peak_balloon_bytes) = (known.reboots, known.peak_balloon_bytes);
        let parts = Parts {
            monitor: driver::adopt(&status, &orphan.process, orphan.monitor)?,
            process: Process::adopt(orphan.pid, orphan.process, ends.stderr)?,
            console: Arc::new(Console::start(File::from(ends.console_output), output)?),
            agent: Agent::new(ends.agent.into())?,
            memo,
        };
        let member = Member {
            name: status.name.clone(),
            memory: Arc::new(orphan.memory),
            address_space: orphan.space,
            options,
        };
        let adoptee = Self {
            parts,
            console_input: ends.console_input.into(),
            status,
        };
        Ok((adoptee, member))
    }

    pub fn supervise(self, block: Arc<Block>) -> Result<Vm> {
        let mut vm = Vm::supervise(self.parts, self.console_input, block, None, self.status)?;
        vm.let_outlive();
        Ok(vm)
    }
}
