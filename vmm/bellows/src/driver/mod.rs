//! What Bellows needs from a VMM: to launch, balloon, pause and stop it. Memory is the pager's job,
//! and works the same under all of them.

mod qemu;

use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use bellows_policy::BalloonReport;

use crate::process::Process;
use crate::spec::VmSpec;

/// The operator's choice of VMM.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum VmmChoice {
    /// The best one that this host can run
    Auto,
    /// Bellows' own microVM (not available yet)
    Builtin,
    /// Cloud Hypervisor (not available yet)
    CloudHypervisor,
    /// QEMU, on KVM where the CPU supports it and emulated otherwise
    Qemu,
}

/// Finds the chosen VMM on this host.
pub fn select(choice: VmmChoice) -> Result<Box<dyn Driver>> {
    match choice {
        VmmChoice::Auto | VmmChoice::Qemu => Ok(Box::new(qemu::Qemu::find()?)),
        VmmChoice::Builtin => bail!("the builtin VMM is not available yet; use --vmm qemu"),
        VmmChoice::CloudHypervisor => {
            bail!("the cloud-hypervisor driver is not available yet; use --vmm qemu")
        }
    }
}

/// A VMM that is installed on this host.
pub trait Driver {
    /// Its name in a VM's status.
    fn name(&self) -> &'static str;

    /// The program that will run.
    fn program(&self) -> PathBuf;

    /// One line that the operator should see before a launch.
    fn notice(&self) -> Option<String>;

    /// Starts the VMM with its vCPUs stopped, `ram` mapped shared as the guest's memory, and the
    /// serial port on the stream socket `console`.
    fn launch(&self, spec: &VmSpec, ram: BorrowedFd<'_>, console: OwnedFd) -> Result<Vmm>;
}

/// A VMM that has been launched.
pub struct Vmm {
    pub process: Process,
    /// Made in the VMM's address space, and still open there.
    pub userfaultfd: OwnedFd,
    pub monitor: Box<dyn Monitor>,
}

/// Control of a running VMM.
///
/// No method may block: a VMM can sit in a page fault for as long as the pager holds it. The
/// caller states what it wants and polls; the monitor gets the VMM there when it can.
pub trait Monitor: Send {
    /// Takes in what the VMM has said, and asks it for whatever `wanted` still lacks. An error
    /// means that the VMM can no longer be controlled.
    fn poll(&mut self, wanted: Wanted) -> Result<Observation>;

    /// Asks the VMM to close its disks and exit.
    fn quit(&mut self);
}

/// The state that a VMM should be in.
#[derive(Clone, Copy, Debug, Default)]
pub struct Wanted {
    pub running: bool,
    /// Memory to take from the guest.
    pub balloon_bytes: u64,
}

/// The last that was heard from a VMM.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// Guest RAM is mapped, so a pager can attach.
    pub ready: bool,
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
}

/// A way in which a guest stops for good.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestEnd {
    PoweredOff,
    Panicked,
}
