//! The state that KVM keeps for a whole guest: its interrupt controllers and its clock.

use anyhow::{Context, Result};
use kvm_bindings::{
    KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, kvm_clock_data, kvm_irqchip,
};
use kvm_ioctls::VmFd;
use serde::{Deserialize, Serialize};

const CHIPS: [u32; 3] = [
    KVM_IRQCHIP_PIC_MASTER,
    KVM_IRQCHIP_PIC_SLAVE,
    KVM_IRQCHIP_IOAPIC,
];

#[derive(Serialize, Deserialize)]
pub(crate) struct ChipsetState {
    chips: [kvm_irqchip; 3],
    clock_ns: u64,
}

impl ChipsetState {
    pub fn save(vm: &VmFd) -> Result<Self> {
        let mut chips = CHIPS.map(|chip_id| kvm_irqchip {
            chip_id,
            ..Default::default()
        });
        for chip in &mut chips {
            (vm.get_irqchip(chip)).context("cannot read an interrupt controller")?;
        }
        let clock_ns = vm.get_clock().context("cannot read kvmclock")?.clock;
        Ok(Self { chips, clock_ns })
    }

    /// The I/O APIC delivers what is pending at once, so the local APICs must be loaded already.
    /// The clock goes on from where it was saved, as the TSC does.
    pub fn load(&self, vm: &VmFd) -> Result<()> {
        let clock = kvm_clock_data {
            clock: self.clock_ns,
            ..Default::default()
        };
        vm.set_clock(&clock).context("KVM refused the clock")?;
        for (chip_id, chip) in CHIPS.into_iter().zip(self.chips) {
            (vm.set_irqchip(&kvm_irqchip { chip_id, ..chip }))
                .context("KVM refused an interrupt controller")?;
        }
        Ok(())
    }
}
