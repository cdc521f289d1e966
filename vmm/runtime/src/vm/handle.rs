//! A VM, as everyone but its supervisor sees it.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, ensure};
use bellows_api::{State, VmStatus};

use super::console::Console;
use super::pace::{Then, Wishes};
use super::saver::Saver;
use super::status::{STATE_POLL, StatusReader, record_block, record_usage};
use super::supervisor::{Parts, Supervisor};
use crate::block::handle::Block;
use crate::block::shared::Member;

/// A VM that has been started. Dropping it stops it, unless it may outlive this process.
pub struct Vm {
    status: StatusReader,
    console: Arc<Console>,
    console_input: UnixStream,
    wishes: Arc<Wishes>,
    saver: Saver,
    supervisor: Option<JoinHandle<()>>,
    outlives: bool,
}

impl Vm {
    /// `member` is for the block, once the VMM has mapped its RAM. `earlier` is the status of the boot
    /// before, if this one follows it.
    pub(crate) fn supervise(
        mut parts: Parts,
        console_input: UnixStream,
        block: Arc<Block>,
        member: Option<Member>,
        mut status: VmStatus,
        earlier: Option<StatusReader>,
    ) -> Result<Self> {
        status.vmm_pid = Some(parts.process.pid());
        record_block(&mut status, block.summary());
        if let (None, Ok(Some(usage))) = (&member, block.usage(&status.name)) {
            record_usage(&mut status, &usage);
        }
        status.cgroup = (block.cgroup().ok()).map(|it| it.path().display().to_string());
        status.cgroup_reason = block.cgroup().err().map(str::to_owned);
        let status = match earlier {
            Some(reader) => reader.carry_on(status),
            None => StatusReader::new(status),
        };
        let wishes = Arc::new(Wishes::new(
            parts.run_state.read().paused,
            parts.hold.take(),
        )?);
        let saver = Saver {
            status: status.clone(),
            wishes: Arc::clone(&wishes),
            block: Arc::downgrade(&block),
            ancestor: parts.ancestor.take().map(Arc::new),
        };
        block.listen(&wishes.news);
        let console = Arc::clone(&parts.console);
        let supervisor = Supervisor::new(parts, block, member, status.clone(), Arc::clone(&wishes));
        let supervisor = thread::Builder::new()
            .name("vm-supervisor".into())
            .spawn(move || supervisor.run())?;
        Ok(Self {
            status,
            console,
            console_input,
            wishes,
            saver,
            supervisor: Some(supervisor),
            outlives: false,
        })
    }

    /// From now on only [`Self::stop`] stops the VM, which a later daemon can adopt.
    pub fn let_outlive(&mut self) {
        self.outlives = true;
    }

    /// Waits until the guest runs, or says why it never will. The supervisor bounds the wait.
    pub fn wait_until_started(&self) -> Result<()> {
        while self.status.state() == State::Starting && !self.is_between_boots() {
            thread::sleep(STATE_POLL);
        }
        let status = self.status.read();
        ensure!(
            status.state != State::Failed,
            status.reason.unwrap_or_default()
        );
        Ok(())
    }

    /// Asks for the vCPUs to stop or to go on, and returns what was asked for before.
    pub fn set_paused(&self, paused: bool) -> bool {
        self.wishes.set_paused(paused)
    }

    /// Keeps the guest from running for this reason, whatever else is asked for, or with none ends that.
    /// The next daemon knows nothing of it.
    pub fn hold(&self, reason: Option<String>) {
        self.wishes.set_hold(reason);
    }

    /// What saves it.
    pub fn saver(&self) -> Saver {
        self.saver.clone()
    }

    /// Presses the guest's power button, now and then, until it has shut down.
    pub fn shut_down(&self, then: Then) {
        self.wishes.shut_down(then);
    }

    /// Like [`Self::stop`], and does not wait. What was to follow a shutdown still does.
    pub fn pull_plug(&self) {
        self.wishes.stop();
    }

    /// Whether its VMM has gone, and it waits to be launched again. Its state is then `Starting`.
    pub fn is_between_boots(&self) -> bool {
        self.status.is_between_boots()
    }

    /// A handle on the status, which outlives the VM.
    pub fn status_reader(&self) -> StatusReader {
        self.status.clone()
    }

    /// A stream whose bytes arrive at the guest's serial port.
    pub fn console_input(&self) -> Result<UnixStream> {
        (self.console_input.try_clone()).context("cannot connect to the console")
    }

    /// Whether the VMM has gone and all of the guest's output has been passed on.
    pub fn console_is_drained(&self) -> bool {
        self.console.is_drained()
    }

    /// Pulls the plug, and returns once the VMM is gone and the status is final.
    pub fn stop(&mut self) {
        self.wishes.stop();
        if (self.supervisor.take()).is_some_and(|thread| thread.join().is_err()) {
            let mut status = self.status.0.lock();
            status.state = State::Failed;
            status.reason = Some("the VM's supervisor crashed".to_owned());
        }
    }
}

impl Drop for Vm {
    fn drop(&mut self) {
        if !self.outlives {
            self.stop();
        }
    }
}
