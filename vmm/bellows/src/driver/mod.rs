//! What Bellows needs from a VMM: to launch, balloon, pause and stop it. Memory is the pager's job,
//! and works the same under all of them.

mod builtin;
pub mod cloud_hypervisor;
mod qemu;
mod wrapped;

use std::os::fd::{BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bellows_policy::BalloonReport;
use bellows_process::PidFd;

pub use self::wrapped::Wrapped;
use crate::cgroup::Cgroup;
use crate::disk::{DIRECT_IO, Disk};
use crate::host;
use crate::process::{self, Process};
use crate::spec::VmSpec;
use crate::status::VmStatus;
use crate::vm::Vault;

/// The operator's choice of VMM.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum VmmChoice {
    /// The best one that this host can run
    Auto,
    /// Bellows' own microVM
    Builtin,
    /// Cloud Hypervisor
    CloudHypervisor,
    /// QEMU, on KVM where the CPU supports it and emulated otherwise
    Qemu,
}

/// What a guest needs of KVM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Needs {
    /// A stock kernel boots only with hardware support.
    HardwareKvm,
    /// The bare-metal guest runs on any `/dev/kvm`.
    AnyKvm,
}

/// Finds the chosen VMM on this host.
pub fn select(choice: VmmChoice, needs: Needs) -> Result<Box<dyn Driver>> {
    let suitable_kvm = || match needs {
        Needs::HardwareKvm => host::hardware_kvm(),
        Needs::AnyKvm => host::any_kvm(),
    };
    let on_kvm = |vmm: &str| {
        host::any_kvm().with_context(|| format!("{vmm} needs KVM (--vmm qemu does not)"))
    };
    Ok(match choice {
        VmmChoice::Auto if suitable_kvm().is_ok() => Box::new(builtin::Builtin),
        VmmChoice::Auto | VmmChoice::Qemu => Box::new(qemu::Qemu::find()?),
        VmmChoice::Builtin => {
            on_kvm("the built-in VMM")?;
            Box::new(builtin::Builtin)
        }
        VmmChoice::CloudHypervisor => {
            let driver = cloud_hypervisor::CloudHypervisor::find()?;
            on_kvm("Cloud Hypervisor")?;
            Box::new(driver)
        }
    })
}

/// Finds the chosen VMM for a stock kernel, if it can open these disks as they ask.
pub fn select_for(choice: VmmChoice, disks: &[Disk]) -> Result<Box<dyn Driver>> {
    let special = disks.iter().find(|disk| !disk.is_plain());
    if let Some(Disk { path, .. }) = special {
        ensure!(
            choice != VmmChoice::Builtin,
            "the built-in VMM has no direct I/O or io_uring, which disk {path:?} asks for; use QEMU"
        );
    }
    match choice {
        VmmChoice::Auto if special.is_some() => select(VmmChoice::Qemu, Needs::HardwareKvm),
        choice => select(choice, Needs::HardwareKvm),
    }
}

/// The [`Driver::name`] that is spelled so.
pub fn known_name(name: &str) -> Option<&'static str> {
    let names = [builtin::NAME, cloud_hypervisor::NAME, qemu::NAME];
    names.into_iter().find(|known| *known == name)
}

/// A monitor for a running VMM, from its last known status and its [`Vmm::handles`].
pub fn adopt(vm: &VmStatus, process: &PidFd, handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    match vm.vmm {
        Some(builtin::NAME) => Ok(builtin::adopt(exactly(handles)?)),
        Some(cloud_hypervisor::NAME) => cloud_hypervisor::adopt(vm, process, handles),
        Some(qemu::NAME) => qemu::adopt(vm, exactly(handles)?),
        _ => bail!("the VMM is of an unknown kind"),
    }
}

fn exactly<const N: usize>(handles: Vec<OwnedFd>) -> Result<[OwnedFd; N]> {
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

    fn is_wrapped(&self) -> bool {
        self.wrapper().is_some()
    }

    /// Whether the VMM will be free to use direct I/O, in a block whose `pin_test` went so.
    fn direct_io(&self, spec: &VmSpec, pin_test: Result<()>) -> Result<bool> {
        let Some(Disk { path, .. }) = spec.disks.iter().find(|disk| disk.is_direct()) else {
            return Ok(false);
        };
        pin_test
            .with_context(|| format!("cannot use disk {path:?}: its cache mode {DIRECT_IO}"))?;
        Ok(true)
    }

    /// The number that `vault` will have in the VMM.
    fn number_of(&self, vault: &Vault) -> RawFd {
        vault.number()
    }

    /// Starts the VMM. It touches no guest memory that matters until it is wanted running.
    fn launch(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm>;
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
    pub cgroup: Option<&'a Cgroup>,
    /// Without one, the VMM dies with this process.
    pub vault: Option<&'a Vault>,
    /// What [`Driver::direct_io`] said.
    pub direct_io: bool,
}

impl Wiring<'_> {
    /// A command that runs in the block's cgroup, with no standard input or output.
    fn command(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        command.stdin(Stdio::null()).stdout(Stdio::null());
        if let Some(cgroup) = self.cgroup {
            cgroup.admit(&mut command);
        }
        match self.vault {
            Some(vault) => vault.entrust(&mut command),
            None => process::tie(&mut command),
        }
        command
    }
}

/// A VMM that has been launched.
pub struct Vmm {
    pub process: Process,
    /// Made in the VMM's address space, and still open there.
    pub userfaultfd: OwnedFd,
    pub monitor: Box<dyn Monitor>,
    /// Copies of what the monitor works with, for [`adopt`].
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

    /// Asks the VMM to close its disks and exit.
    fn quit(&mut self);
}

/// A monitor's news that its guest will never run again.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Fatal(String);

/// The state that a VMM should be in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    /// For a wrapped VMM this only says that its pager is ready.
    pub running: bool,
    /// Memory to take from the guest.
    pub balloon_bytes: u64,
    /// How many of [`Observation::remaps`] the pager has followed.
    pub remaps_served: u64,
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
    /// The balloon and the guest's statistics, all of which are the guest's own claims.
    pub balloon: BalloonReport,
    /// How long the oldest unanswered request has waited.
    pub unanswered_for: Duration,
    /// It has begun to exit, and needs a SIGTERM to go on.
    pub is_stuck_exiting: bool,
}

/// A way in which a guest stops for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestEnd {
    PoweredOff,
    Panicked,
}
