//! Takes on a VM that an earlier daemon launched.

use std::fs::File;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use bellows_api::{State, VmStatus};
use bellows_drivers::{Process, discard_gate};
use bellows_pager::VmOptions;

use super::agent::Agent;
use super::console::Console;
use super::descriptor_store::Orphan;
use super::handle::Vm;
use super::host_cache::HostCache;
use super::run_state::RunStateFile;
use super::supervisor::{PAUSED_ON_REQUEST, Parts};
use crate::banks::{Ledger, keeper};
use crate::block::handle::Block;
use crate::block::shared::Member;

/// An orphan that is ready to be supervised, once its block has its [`Member`]s.
pub struct Adoptee {
    parts: Parts,
    console_input: UnixStream,
    status: VmStatus,
    ledger: Option<Ledger>,
}

impl Adoptee {
    /// `status` has the VM's name, memory and VMM.
    pub fn new(
        mut orphan: Orphan,
        mut status: VmStatus,
        options: VmOptions,
        spill_dir: &Path,
        output: Box<dyn Write + Send>,
    ) -> Result<(Self, Vec<Member>)> {
        let ends = orphan.ends;
        let run_state = RunStateFile::open(ends.run_state.into())?;
        let known = run_state.read();
        (status.state, status.reason) = match known.paused {
            true => (State::Paused, Some(PAUSED_ON_REQUEST.to_owned())),
            false => (State::Running, None),
        };
        // The VMM gives the true size in a moment.
        status.balloon_target_bytes = known.balloon_target_bytes;
        status.balloon_bytes = known.balloon_target_bytes;
        (status.reboots, status.peak_balloon_bytes) = (known.reboots, known.peak_balloon_bytes);
        status.vmm_pid = Some(orphan.pid);
        if let Some(gate) = discard_gate(&status, &orphan.monitor) {
            orphan.space.set_discard_gate(gate.try_clone()?);
        }
        let parts = Parts {
            monitor: bellows_drivers::adopt(&status, &orphan.process, orphan.monitor)?,
            process: Process::adopt(orphan.pid, orphan.process, ends.stderr)?,
            console: Arc::new(Console::start(File::from(ends.console_output), output)?),
            agent: Agent::new(ends.agent.into())?,
            host_cache: HostCache::watch(orphan.pid, &status)?,
            run_state,
            hold: None,
            ancestor: Parts::ancestor_of(&orphan.memory)?,
        };
        let member = Member {
            name: status.name.clone(),
            memory: Arc::new(orphan.memory),
            address_space: orphan.space,
            back_ends: Vec::new(),
            options,
        };
        let ledger = orphan
            .shelf
            .map(|ends| Ledger::open(&member, ends, spill_dir));
        let ledger = ledger.transpose()?;
        let members = ledger.as_ref().map_or(Ok(vec![member]), Ledger::members)?;
        let adoptee = Self {
            parts,
            console_input: ends.console_input.into(),
            status,
            ledger,
        };
        Ok((adoptee, members))
    }

    /// Has it [held](Vm::hold) from the start.
    pub fn hold(&mut self, reason: String) {
        (self.status.state, self.status.reason) = (State::Paused, Some(reason.clone()));
        self.parts.hold = Some(reason);
    }

    /// Starts to watch over it.
    pub fn supervise(self, block: Arc<Block>) -> Result<Vm> {
        if let Some(ledger) = self.ledger {
            keeper::start(ledger, Arc::clone(&block), &self.status)?;
        }
        let mut vm = Vm::supervise(
            self.parts,
            self.console_input,
            block,
            None,
            self.status,
            None,
        )?;
        vm.let_outlive();
        Ok(vm)
    }
}
