//! What Bellows needs from a VMM: to launch, balloon, pause, save and stop it.

use std::fs::File;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use bellows_api::{DIRECT_IO, Disk, VmSpec};
use bellows_policy::{BalloonReport, SharedBalloon};
use bellows_process::cgroup::Cgroup;
use bellows_process::{child, lock, rights};

use crate::direct::cache_of;
use crate::process::Process;

/// A monitor's [`Vmm::handles`], if all are there.
pub fn exactly<const N: usize>(handles: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
    let lost = |_| anyhow!("the VMM has lost its monitor's descriptors");
    handles.try_into().map_err(lost)
}

/// A VMM that is installed on this host.
pub trait Driver {
    /// Its name in a VM's status.
    fn name(&self) -> &'static str;

    /// The program that will run.
    fn program(&self) -> PathBuf;

    /// One line that the operator should see before a launch.
    fn notice(&self) -> Option<String> {
        None
    }

    /// The link to whoever starts the VMM, and keeps its console and its run state, if we do not.
    fn wrapper(&self) -> Option<&UnixStream> {
        None
    }

    /// Whether there is such a link.
    fn is_wrapped(&self) -> bool {
        self.wrapper().is_some()
    }

    /// The size of the RAM file that the VMM starts with.
    fn ram_bytes(&self, spec: &VmSpec) -> u64 {
        spec.memory_bytes
    }

    /// Whether it may map more RAM than that, or share it. If so it waits at a gate first, whose
    /// listener is the last of its [`Vmm::handles`].
    fn maps_more(&self) -> bool {
        false
    }

    /// Whether the VMM will be free to use direct I/O on guest RAM, if `pin_test` went so.
    fn direct_io(&self, spec: &VmSpec, pin_test: Result<()>) -> Result<bool> {
        let mut disks = spec.disks.iter();
        let Some(Disk { path, .. }) = disks.clone().find(|disk| disk.asks_for_direct_io()) else {
            return Ok(disks.any(|disk| cache_of(disk, pin_test.is_ok()).is_direct()));
        };
        pin_test
            .with_context(|| format!("cannot use disk {path:?}: its cache mode {DIRECT_IO}"))?;
        Ok(true)
    }

    /// The number in the VMM of the descriptor store, which is `ours` in this process.
    fn store_number(&self, ours: RawFd) -> RawFd {
        ours
    }

    /// Starts the VMM. It touches no guest memory that matters until it is wanted running.
    fn start(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm>;

    /// Like [`Self::start`], for a guest that goes on from a saved state. The VMM touches no guest
    /// memory before [`Monitor::load`].
    fn restore(&self, _spec: &VmSpec, _wiring: Wiring<'_>, _saved: Saved) -> Result<Vmm> {
        bail!("{} cannot restore a VM", self.name())
    }
}

/// All of a VM but its RAM and its disks.
pub struct Saved {
    /// A memfd with what [`Monitor::save`] wrote, at any position.
    pub state: File,
    /// The guest gets a new VM generation id. One that migrates, or resumes from a suspension,
    /// keeps its id.
    pub is_copy: bool,
}

/// What a VMM is connected to.
pub struct Wiring<'a> {
    /// To be mapped shared as the guest's memory.
    pub ram: BorrowedFd<'a>,
    /// A stream socket that the serial port reads.
    pub serial_input: OwnedFd,
    /// A pipe that it writes to.
    pub serial_output: OwnedFd,
    /// A stream socket for the virtio console, which is the guest agent's port.
    pub agent: OwnedFd,
    /// The cgroup to run in.
    pub cgroup: Option<&'a Cgroup>,
    /// A lease to lock and a descriptor store to keep, by which a later daemon finds the VMM and
    /// adopts it. Without them it dies with this process.
    pub adoption: Option<[BorrowedFd<'a>; 2]>,
    /// A folder on a disk, for nameless files.
    pub scratch_dir: &'a Path,
    /// What [`Driver::direct_io`] said.
    pub direct_io: bool,
}

impl Wiring<'_> {
    /// A command that runs in the block's cgroup, with no standard input or output.
    pub(crate) fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        if let Some(cgroup) = self.cgroup {
            cgroup.admit(&mut command);
        }
        let Some([lease, store]) = self.adoption else {
            child::tie(&mut command);
            return command;
        };
        rights::bequeath(&mut command, &[lease, store]);
        let (lease, is_root) = (lease.as_raw_fd(), nix::unistd::geteuid().is_root());
        let hook = move || {
            if !is_root {
                // The next daemon has to copy the store.
                child::allow_tracing();
            }
            // SAFETY: the child has its own copy of the descriptor, which nothing there closes.
            Ok(lock::take(unsafe { BorrowedFd::borrow_raw(lease) })?)
        };
        // SAFETY: the hook only makes system calls; it neither allocates nor takes a mutex.
        unsafe { command.pre_exec(hook) };
        command
    }
}

/// A VMM that has been launched.
pub struct Vmm {
    /// Its process.
    pub process: Process,
    /// Made in the VMM's address space, and still open there.
    pub userfaultfd: OwnedFd,
    /// Control of it.
    pub monitor: Box<dyn Monitor>,
    /// Copies of what the monitor works with, for [`crate::adopt`].
    pub handles: Vec<OwnedFd>,
}

/// Control of a running VMM.
///
/// No method may block: a VMM can sit in a page fault for as long as the pager holds it. The
/// caller states what it wants and polls; the monitor gets the VMM there when it can.
pub trait Monitor: Send {
    /// Takes in what the VMM has said, and asks it for whatever `wanted` still lacks. After an error
    /// the guest may well be running, and the next poll may work. [`Fatal`] is the exception.
    fn poll(&mut self, wanted: Wanted) -> Result<Observation>;

    /// What becomes readable when the VMM answers, or when its guest stops, resets or ends. Without
    /// one, only polling shows such changes.
    fn socket(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Before the first poll, passes on the floor of an earlier monitor's
    /// [`Observation::shared_balloon`]. None says that all of the balloon is an older Bellows'.
    fn inherit_floor(&mut self, _floor_bytes: Option<u64>) {}

    /// Asks the VMM once to remove one of [`Observation::vhost_user`]. That takes the guest's help,
    /// so only its absence from a later observation says that it has gone.
    fn unplug(&mut self, device: &VhostUserDevice) {
        unreachable!("this monitor lists no devices, yet was given {device:?}")
    }

    /// Whether its VMM exits when the guest resets, so that each boot takes a new one.
    fn exits_at_reset(&self) -> bool {
        false
    }

    /// Says that a save will follow, so that slow queries are over before the guest is paused.
    fn prepare_save(&mut self) {}

    /// Begins to write all state but RAM to `file`, which is an empty memfd. The caller polls with
    /// `running: false` from before this call until it is done with the guest.
    fn save(&mut self, _file: File) -> Result<()> {
        bail!("this VMM cannot save a VM")
    }

    /// How the save has ended, or None while it is under way. After a success the file is complete,
    /// the disks are flushed, and nothing writes guest RAM until the guest is wanted running. The
    /// caller must send the agent nothing meanwhile: QEMU delivers that even to a stopped guest.
    fn saved(&mut self) -> Option<Result<()>> {
        Some(Err(anyhow!("this VMM cannot save a VM")))
    }

    /// Lets a restored VMM read its state, and says whether that is in. It is called on each tick
    /// once the pager serves the RAM. The guest stays stopped until it is wanted running. A load
    /// that fails is a [`Fatal`] error of [`Self::poll`], or the VMM's exit.
    fn load(&mut self) -> bool {
        true
    }

    /// Asks the guest to shut down, which it may not notice.
    fn press_power_button(&mut self);

    /// Asks the VMM to close its disks and exit.
    fn quit(&mut self);
}

/// A monitor's news that its guest will never run again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fatal(pub(crate) String);

/// The state that a VMM should be in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// For a wrapped VMM this only says that its pager is ready.
    pub running: bool,
    /// Memory to take from the guest. A shared balloon gets what its terms make of this.
    pub balloon_bytes: u64,
    /// How many of [`Observation::remaps`] the pager has followed.
    pub remaps_served: u64,
    /// The VMM is asked nothing. Only for a monitor that has a [`Monitor::socket`].
    pub only_listens: bool,
}

/// The last that was heard from a VMM.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// Guest RAM is mapped, so a pager can attach, and the rest of this is the VMM's own word.
    pub ready: bool,
    /// How often the VMM has mapped guest RAM anew. It waits until the pager has followed.
    pub remaps: u64,
    /// The vCPUs are running.
    pub running: bool,
    /// How often the guest has rebooted.
    pub reboots: u64,
    /// How the guest ended, if it has.
    pub end: Option<GuestEnd>,
    /// The RAM that the guest has now, with what has been plugged, if the VMM has said.
    pub memory_bytes: Option<u64>,
    /// Those of a wrapped VMM, as of about a second ago.
    pub vhost_user: Vec<VhostUserDevice>,
    /// The balloon and the guest's statistics, all of which are the guest's own claims.
    pub balloon: BalloonReport,
    /// The terms of a wrapped VMM's balloon.
    pub shared_balloon: Option<SharedBalloon>,
    /// How long the oldest unanswered request has waited.
    pub unanswered_for: Duration,
    /// How long no vCPU has run although it could, from a VMM that cannot tell a guest that has shut down.
    pub idle_for: Duration,
    /// It has begun to exit, and needs a SIGTERM to go on.
    pub is_stuck_exiting: bool,
}

/// A device or netdev whose back end is another process, which maps guest RAM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VhostUserDevice {
    /// A device's path, such as `/machine/peripheral/fs0`, or a netdev's id.
    pub id: String,
    /// Such as `vhost-user-fs-pci`. A netdev's is `vhost-user`.
    pub driver: String,
}

/// A way in which a guest stops for good, under its present VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestEnd {
    /// By its own wish.
    PoweredOff,
    /// By a panic of its kernel.
    Panicked,
    /// By a reset, which its VMM does not outlive.
    Reset,
}
