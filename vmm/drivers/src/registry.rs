//! Every VMM that Bellows knows, by the operator's choice and by its name in a status.

use std::os::fd::OwnedFd;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::{VmSpec, VmStatus, VmmChoice};
use bellows_process::PidFd;

use crate::abilities::{lack, title};
use crate::cloud_hypervisor::driver as cloud_hypervisor;
use crate::driver::{Driver, Monitor, exactly};
use crate::firecracker::driver as firecracker;
use crate::qemu::driver as qemu;
use crate::{builtin, host};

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
        VmmChoice::Firecracker => {
            let driver = firecracker::Firecracker::find()?;
            on_kvm("Firecracker")?;
            Box::new(driver)
        }
    })
}

/// Finds the chosen VMM for a stock kernel, if it has all that the VM asks for.
pub fn select_for(choice: VmmChoice, spec: &VmSpec) -> Result<Box<dyn Driver>> {
    let choice = match choice {
        VmmChoice::Auto if lack(VmmChoice::Builtin, spec).is_some() => VmmChoice::Qemu,
        choice => choice,
    };
    if let Some(need) = lack(choice, spec) {
        let others = need.met_by.iter().filter(|vmm| lack(**vmm, spec).is_none());
        let others: Vec<_> = others.map(|vmm| title(*vmm)).collect();
        bail!(
            "{} has no {}; use {}",
            title(choice),
            need.what,
            others.join(" or ")
        );
    }
    select(choice, Needs::HardwareKvm)
}

/// The [`Driver::name`] that is spelled so.
pub fn known_name(name: &str) -> Option<&'static str> {
    let names = [
        builtin::NAME,
        cloud_hypervisor::NAME,
        firecracker::NAME,
        qemu::NAME,
    ];
    names.into_iter().find(|known| *known == name)
}

/// A monitor for a running VMM, from its last known status and its [`crate::Vmm::handles`].
pub fn adopt(vm: &VmStatus, process: &PidFd, handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    match vm.vmm {
        Some(builtin::NAME) => Ok(builtin::adopt(exactly(handles)?)),
        Some(cloud_hypervisor::NAME) => cloud_hypervisor::adopt(vm, process, handles),
        Some(firecracker::NAME) => firecracker::adopt(vm, process, handles),
        Some(qemu::NAME) => qemu::adopt(vm, handles),
        _ => bail!("the VMM is of an unknown kind"),
    }
}

/// The [`Driver::name`] of the VMM that a wrapper has.
pub fn wrapped_name(vmm: Option<VmmChoice>) -> &'static str {
    match vmm {
        Some(VmmChoice::CloudHypervisor) => cloud_hypervisor::NAME,
        Some(VmmChoice::Firecracker) => firecracker::NAME,
        _ => qemu::NAME,
    }
}

/// A monitor for a wrapped VMM that is held where it has just mapped its RAM.
pub fn join(name: &str, handles: Vec<OwnedFd>) -> Result<Box<dyn Monitor>> {
    match name {
        qemu::NAME => qemu::join(exactly(handles)?),
        firecracker::NAME => firecracker::join(exactly(handles)?),
        _ => cloud_hypervisor::join(handles),
    }
}

/// Among a VMM's [`crate::Vmm::handles`], the gate at which its discards wait for the pager, if they do.
pub fn discard_gate<'a>(vm: &VmStatus, handles: &'a [OwnedFd]) -> Option<&'a OwnedFd> {
    handles
        .first()
        .filter(|_| vm.vmm == Some(firecracker::NAME))
}

/// Succeeds if a VM's VMM can save its state without its RAM, and otherwise says why not.
pub fn can_save(vm: &VmStatus) -> Result<()> {
    ensure!(!vm.wrapped, "a wrapped VM is saved through its own monitor");
    ensure!(vm.vmm.is_some(), "the VM has no VMM that can save it");
    Ok(())
}

/// Whether a VM's VMM may let a device write to guest memory, past write protection.
pub fn may_pin(vm: &VmStatus) -> bool {
    vm.vmm != Some(builtin::NAME)
}

/// Whether a VM's VMM has a lock on each of its disks.
pub fn locks_disks(vm: &VmStatus) -> bool {
    !(vm.wrapped && vm.vmm == Some(firecracker::NAME))
}
