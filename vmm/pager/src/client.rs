//! The supervisor's handle on a pager process.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use bellows_policy::Objectives;

use crate::error::During;
use crate::protocol::{ATTACH_FDS, Reply, Request};
use crate::{
    AddressSpace, BlockStatus, Error, GuestMemory, PROCESS_NAME, Result, VmOptions, channel,
};

/// A pager that is silent for this long is taken for dead.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

/// A running pager. Dropping it kills the process, which loses nothing.
#[derive(Debug)]
pub struct Pager {
    child: Child,
    socket: UnixStream,
}

impl Pager {
    /// Starts `command`, a program that calls [`crate::main`] when it is named [`PROCESS_NAME`].
    ///
    /// The pager gets a process group of its own, and exits when this process does.
    pub fn spawn(mut command: Command, objectives: Objectives) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair().during("create the pager's socket")?;
        socket
            .set_read_timeout(Some(REPLY_TIMEOUT))
            .during("configure the pager's socket")?;
        command
            .arg0(PROCESS_NAME)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .process_group(0);
        let child = command.spawn().during("start the pager")?;
        drop(command);
        let mut pager = Self { child, socket };
        pager.set_objectives(objectives)?;
        Ok(pager)
    }

    /// The process id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Starts paging a VM whose VMM has mapped `memory`, or takes it over from a dead pager.
    pub fn attach(
        &mut self,
        name: &str,
        memory: &GuestMemory,
        space: &AddressSpace,
        options: VmOptions,
    ) -> Result<()> {
        let regions = space.regions(memory.ram())?;
        let fds: [_; ATTACH_FDS] = [
            memory.ram.as_fd(),
            memory.store.table.as_fd(),
            memory.store.arena.as_fd(),
            memory.spill.as_fd(),
            space.uffd.as_fd(),
            space.pidfd.as_fd(),
            space.pagemap.as_fd(),
        ];
        self.call(
            &Request::Attach {
                name: name.to_owned(),
                regions,
                options,
            },
            &fds,
        )
        .map(drop)
    }

    /// Stops paging a VM. Its files stay whole, and its faults wait.
    pub fn detach(&mut self, name: &str) -> Result<()> {
        self.call(
            &Request::Detach {
                name: name.to_owned(),
            },
            &[],
        )
        .map(drop)
    }

    /// Changes the block's objectives.
    pub fn set_objectives(&mut self, objectives: Objectives) -> Result<()> {
        self.call(&Request::SetObjectives(objectives), &[])
            .map(drop)
    }

    /// Compresses up to `pages` pages towards `keep_unused` or a lowered purchase.
    pub fn visit(&mut self, pages: u32) -> Result<BlockStatus> {
        self.call(&Request::Visit { pages }, &[])
    }

    /// The block and its VMs, now.
    pub fn status(&mut self) -> Result<BlockStatus> {
        self.call(&Request::Status, &[])
    }

    fn call(&mut self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<BlockStatus> {
        let exchange = channel::send(&self.socket, request, fds)
            .and_then(|()| channel::receive::<Reply>(&self.socket));
        match exchange {
            Ok((reply, _)) => reply.map_err(Error::Refused),
            Err(cause) => {
                // A late reply would answer the wrong request, and two pagers must never overlap.
                self.kill();
                Err(Error::Lost(cause))
            }
        }
    }

    fn kill(&mut self) {
        // Both fail only when the process has already been reaped.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Pager {
    fn drop(&mut self) {
        self.kill();
    }
}
