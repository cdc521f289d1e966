//! A module for each VMM: how it is started or wrapped, and how its balloon and vCPUs are steered.
//! Memory is the pager's job, and works the same under all of them.

mod abilities;
mod api;
mod builtin;
mod caller;
mod cloud_hypervisor;
mod direct;
mod disk_locks;
mod driver;
mod envelope;
mod findings;
pub mod firecracker;
mod firmware;
mod host;
mod libvirt;
mod line;
#[cfg(test)]
mod mock_api;
mod options;
mod plan;
mod process;
mod qemu;
mod registry;
mod relay;
mod virtiofsd;

pub use api::open as open_api;
pub use cloud_hypervisor::gate::{KVM_CREATE_VM, KVM_SET_MEMORY};
pub use driver::{
    Driver, Fatal, GuestEnd, Monitor, Observation, Saved, VhostUserDevice, Vmm, Wanted, Wiring,
};
pub use findings::{Findings, Objection};
pub use host::hardware_kvm;
pub use libvirt::Domain;
pub use line::{Kind, Line, Rewritten};
pub use plan::Plan;
pub use process::{EXIT_TIMEOUT, Process, kill_vmm, probe};
pub use registry::{
    Needs, adopt, can_save, discard_gate, join, known_name, locks_disks, may_pin, select,
    select_for, wrapped_name,
};
