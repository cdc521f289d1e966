//! What a VMM keeps for the next daemon: every descriptor that it takes to supervise its VM.
//!
//! They wait in a socket of which the VMM has only the receiving end, and which it never reads. So
//! they last exactly as long as the VM, whatever becomes of the daemon and the pager. A new daemon
//! finds the VMM by the lock on its lease, copies that socket out of it, and peeks at the message.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};

use anyhow::{Context, Result, anyhow, ensure};
use bellows_drivers::EXIT_TIMEOUT;
use bellows_pager::{AddressSpace, GuestMemory};
use bellows_process::{PidFd, lock, rights};
use nix::errno::Errno;
use nix::sys::socket::{AddressFamily, MsgFlags, SockFlag, SockType, socketpair};

use crate::banks::Shelf;

/// Part of the state directory's format.
const LABEL: &[u8] = b"bellows vault";
/// That of a store which has a shelf. A daemon that knows nothing of banks must not adopt its VM.
const LABEL_WITH_SHELF: &[u8] = b"bellows vault 2";
/// That of a VM which was restored, and so has no shelf. A daemon that knows nothing of snapshots would
/// give it zeros for the pages that it has yet to read.
const LABEL_WITH_HERITAGE: &[u8] = b"bellows vault 3";

/// The supervisor's ends of a VM's streams, and its run state.
pub struct Ends<T = OwnedFd> {
    pub run_state: T,
    pub console_input: T,
    pub console_output: T,
    pub agent: T,
    pub stderr: T,
}

/// A store that has yet to be filled.
pub struct DescriptorStore {
    lease: File,
    ours: OwnedFd,
    theirs: OwnedFd,
}

impl DescriptorStore {
    /// `lease` is the file that the VMM will lock.
    pub fn new(lease: File) -> Result<Self> {
        let flags = SockFlag::SOCK_CLOEXEC;
        let (ours, theirs) = socketpair(AddressFamily::Unix, SockType::SeqPacket, None, flags)?;
        Ok(Self {
            lease,
            ours,
            theirs,
        })
    }

    /// The number that it has in a VMM that this process starts.
    pub fn number(&self) -> RawFd {
        self.theirs.as_raw_fd()
    }

    /// The lease and the store, for the VMM.
    pub(crate) fn descriptors(&self) -> [BorrowedFd<'_>; 2] {
        [self.lease.as_fd(), self.theirs.as_fd()]
    }

    pub(crate) fn fill(
        self,
        memory: &GuestMemory,
        space: &AddressSpace,
        ends: Ends<BorrowedFd<'_>>,
        shelf: Option<&Shelf>,
        monitor: &[OwnedFd],
    ) -> Result<()> {
        let mut fds = memory.descriptors().to_vec();
        // In the order in which `Orphan::open` takes them.
        fds.extend([space.userfaultfd(), ends.run_state, ends.console_input]);
        fds.extend([ends.console_output, ends.agent, ends.stderr]);
        fds.extend(shelf.into_iter().flat_map(Shelf::ends));
        fds.extend(memory.heritage().into_iter().flatten());
        fds.extend(monitor.iter().map(AsFd::as_fd));
        let label = match (shelf, memory.heritage()) {
            (None, None) => LABEL,
            (Some(_), None) => LABEL_WITH_SHELF,
            (None, Some(_)) => LABEL_WITH_HERITAGE,
            (Some(_), Some(_)) => unreachable!("no VMM that has banks is restored"),
        };
        rights::send(&self.ours, label, &fds)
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
    pub(super) shelf: Option<[OwnedFd; 2]>,
    pub(super) monitor: Vec<OwnedFd>,
}

impl Orphan {
    /// The VM whose VMM has locked `lease` and has its store at `number`, unless it has ended.
    pub fn find(lease: &File, number: RawFd) -> Result<Option<Self>> {
        let Some((pid, process)) = lock::holder(lease).context("cannot find its VMM")? else {
            return Ok(None);
        };
        match Self::open(pid, process.try_clone()?, number) {
            Err(_) if process.has_exited(EXIT_TIMEOUT) => Ok(None),
            other => other.map(Some),
        }
    }

    fn open(pid: u32, process: PidFd, number: RawFd) -> Result<Self> {
        let store = process.copy_descriptor(number).map_err(|errno| match errno {
            Errno::EPERM => anyhow!(
                "may not reach into its VMM; run as the same user as before, or with CAP_SYS_PTRACE"
            ),
            errno => anyhow!("cannot reach into its VMM: {errno}"),
        })?;
        let (mut label, peek) = ([0; 32], MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT);
        let lost = "its VMM no longer has the VM's files";
        let (length, fds) = match rights::receive(&store, &mut label, peek) {
            Err(error) if error.raw_os_error() == Some(libc::EMFILE) => {
                return Err(error).context("cannot copy the VM's files; raise `ulimit -n`");
            }
            received => received.context(lost)?,
        };
        let has_shelf = label[..length] == *LABEL_WITH_SHELF;
        let has_heritage = label[..length] == *LABEL_WITH_HERITAGE;
        ensure!(has_shelf || has_heritage || label[..length] == *LABEL, lost);
        let mut fds = fds.into_iter();
        let mut memory = GuestMemory::adopt(take(&mut fds).context(lost)?)?;
        let [
            uffd,
            run_state,
            console_input,
            console_output,
            agent,
            stderr,
        ] = take(&mut fds).context(lost)?;
        if has_heritage {
            memory.adopt_heritage(take(&mut fds).context(lost)?);
        }
        Ok(Self {
            pid,
            process,
            memory,
            space: AddressSpace::adopt(pid, uffd)?,
            ends: Ends {
                run_state,
                console_input,
                console_output,
                agent,
                stderr,
            },
            shelf: has_shelf
                .then(|| take(&mut fds).context(lost))
                .transpose()?,
            monitor: fds.collect(),
        })
    }
}

fn take<const N: usize>(fds: &mut impl Iterator<Item = OwnedFd>) -> Option<[OwnedFd; N]> {
    fds.take(N).collect::<Vec<_>>().try_into().ok()
}
