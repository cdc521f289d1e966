//! What a VMM keeps for the next daemon: every descriptor that it takes to supervise its VM.
//!
//! They wait in a socket of which the VMM has only the receiving end, and which it never reads. So
//! they last exactly as long as the VM, whatever becomes of the daemon and the pager. A new daemon
//! finds the VMM by the lock on its lease, copies that socket out of it, and peeks at the message.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, anyhow, ensure};
use bellows_pager::{AddressSpace, GuestMemory};
use bellows_process::{PidFd, lock, rights};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, socketpair};

const LABEL: &[u8] = b"bellows vault";

/// The supervisor's ends of a VM's streams, and its memo.
pub(super) struct Ends<T = OwnedFd> {
    pub memo: T,
    pub console_input: T,
    pub console_output: T,
    pub agent: T,
    pub stderr: T,
}

/// A vault that has yet to be filled.
pub struct Vault {
    lease: File,
    ours: OwnedFd,
    theirs: OwnedFd,
}

impl Vault {
    pub fn new(lease: File) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok(Self {
            lease,
            ours,
            theirs,
        })
    }

    /// The number that the vault has in the VMM.
    pub fn number(&self) -> RawFd {
        self.theirs.as_raw_fd()
    }

    /// The lease and the vault, for a VMM that someone else starts.
    pub fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.lease.as_fd(), self.theirs.as_fd()]
    }

    /// Has `command` lock the lease and inherit the vault.
    pub fn entrust(&self, command: &mut Command) {
        rights::bequeath(command, &self.descriptors());
        let (lease, is_root) = (self.lease.as_raw_fd(), nix::unistd::geteuid().is_root());
        let hook = move || {
            if !is_root {
                // The next daemon has to copy the vault.
                crate::process::allow_tracing();
            }
            // SAFETY: the child has its own copy of the descriptor, which nothing there closes.
            Ok(lock::take(unsafe { BorrowedFd::borrow_raw(lease) })?)
        };
        // SAFETY: the hook only makes system calls; it neither allocates nor takes a mutex.
        unsafe { command.pre_exec(hook) };
    }

    pub(super) fn fill(
        self,
        memory: &GuestMemory,
        space: &AddressSpace,
        ends: Ends<BorrowedFd<'_>>,
        monitor: &[OwnedFd],
    ) -> Result<()> {
        let mut fds = memory.descriptors().to_vec();
        fds.extend([
            space.userfaultfd(),
            ends.memo,
            ends.console_input,
            ends.console_output,
            ends.agent,
            ends.stderr,
        ]);
        fds.extend(monitor.iter().map(AsFd::as_fd));
        rights::send(&self.ours, LABEL, &fds)
            .context("cannot leave the VM's files with its VMM")?;
        Ok(())
    }
}

/// A VM that has outlived its daemon. Finding or dropping one does nothing to it.
pub struct Orphan {
    pub(super) pid: u32,
    pub(super) process: PidFd,
    pub(super) memory: GuestMemory,
    pub(super) space: AddressSpace,
    pub(super) ends: Ends,
    pub(super) monitor: Vec<OwnedFd>,
}

impl Orphan {
    /// The VM whose VMM has locked `lease` and has its vault at `number`, unless it has ended.
    pub fn find(lease: &File, number: RawFd) -> Result<Option<Self>> {
        let Some((pid, process)) = lock::holder(lease).context("cannot find its VMM")? else {
            return Ok(None);
        };
        match Self::open(pid, process.try_clone()?, number) {
            Err(_) if process.has_exited(super::supervisor::EXIT_TIMEOUT) => Ok(None),
            other => other.map(Some),
        }
    }

    fn open(pid: u32, process: PidFd, number: RawFd) -> Result<Self> {
        let vault = process.copy_descriptor(number).map_err(|errno| match errno {
            Errno::EPERM => anyhow!(
                "may not reach into its VMM; run as the same user as before, or with CAP_SYS_PTRACE"
            ),
            errno => anyhow!("cannot reach into its VMM: {errno}"),
        })?;
        let (mut label, peek) = ([0; 32], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        let lost = "its VMM no longer has the VM's files";
        let (length, fds) = match rights::receive(&vault, &mut label, peek) {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                return Err(error).context("cannot copy the VM's files; raise `ulimit -n`");
            }
            received => received.context(lost)?,
        };
        ensure!(label[..length] == *LABEL, lost);
        let mut fds = fds.into_iter();
        let memory = GuestMemory::adopt(take(&mut fds).context(lost)?)?;
        let [uffd, memo, console_input, console_output, agent, stderr] =
            take(&mut fds).context(lost)?;
        Ok(Self {
            pid,
            process,
            memory,
            space: AddressSpace::adopt(pid, uffd)?,
            ends: Ends {
                memo,
                console_input,
                console_output,
                agent,
                stderr,
            },
            monitor: fds.collect(),
        })
    }
}

fn take<const N: usize>(fds: &mut impl Iterator<Item = OwnedFd>) -> Option<[OwnedFd; N]> {
    fds.take(N).collect::<Vec<_>>().try_into().ok()
}
