//! What this host's KVM can give a guest, for the saved states of VMMs that do not check that.

use anyhow::{Context, Result};
use kvm_bindings::{KVM_CAP_NESTED_STATE, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2 as Leaf};
use kvm_ioctls::Kvm;
use serde::{Deserialize, Serialize};

use super::features;

/// The CPU that a host's KVM offers. Each leaf of its CPUID is a function, an index and four registers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CpuOffer(Vec<[u32; 6]>);

impl CpuOffer {
    /// This host's.
    pub fn here() -> Result<Self> {
        let cpuid = Kvm::new().and_then(|kvm| kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES));
        let cpuid = cpuid.context("cannot ask KVM about the CPU")?;
        let row = |it: &Leaf| [it.function, it.index, it.eax, it.ebx, it.ecx, it.edx];
        Ok(Self(cpuid.as_slice().iter().map(row).collect()))
    }

    /// Fails if `earlier` is another vendor's, or has a feature that this one lacks.
    pub fn check_replaces(&self, earlier: &Self) -> Result<()> {
        features::check(&earlier.leaves(), &self.leaves())
    }

    fn leaves(&self) -> Vec<Leaf> {
        let leaf = |&[function, index, eax, ebx, ecx, edx]: &[u32; 6]| Leaf {
            function,
            index,
            eax,
            ebx,
            ecx,
            edx,
            ..Leaf::default()
        };
        self.0.iter().map(leaf).collect()
    }
}

/// Whether this host's KVM says that it keeps no state for a guest's own guests.
pub fn lacks_nested_state() -> bool {
    Kvm::new().is_ok_and(|kvm| kvm.check_extension_raw(KVM_CAP_NESTED_STATE.into()) == 0)
}
