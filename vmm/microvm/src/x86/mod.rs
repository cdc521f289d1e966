//! All that is particular to x86-64: the memory map, the chipset, the CPUs and how a kernel starts.

mod acpi;
mod boot;
mod chipset;
mod cpu;
mod cpu_state;
mod cpuid;
mod features;
mod generation;
mod msrs;
mod offer;
mod ports;

use std::ops::Range;

use anyhow::Result;
use kvm_bindings::{
    KVM_IRQ_ROUTING_IRQCHIP, KVM_IRQCHIP_IOAPIC, KvmIrqRouting, kvm_irq_routing_irqchip,
};
use kvm_ioctls::VmFd;

pub(crate) use boot::{Payload, load};
pub(crate) use chipset::ChipsetState;
pub(crate) use cpu::{Vcpu, create_vcpus, instruction_pointer, note_pause, offered_cpuids};
pub(crate) use cpu_state::VcpuState;
pub(crate) use generation::begin_generation;
pub use offer::{CpuOffer, lacks_nested_state};
pub(crate) use ports::{Ending, Ports, PortsState};

/// APIC ids have eight bits, and the last is the broadcast.
pub(crate) const MAX_CPUS: usize = 255;
pub(crate) const MAX_CMDLINE_BYTES: usize = 2047;

// Guest-physical addresses, in order.
const GDT: u64 = 0x1000;
/// Linux's boot parameters, or the PVH start info.
const BOOT_INFO: u64 = 0x2000;
const PVH_MODULES: u64 = 0x3000;
const PVH_MEMORY_MAP: u64 = 0x3100;
const CMDLINE: u64 = 0x4000;
const BOOT_STACK_TOP: u64 = 0x8000;
const PAGE_TABLES: u64 = 0x9000;
/// Reserved from here to `KERNEL_START`.
const FIRMWARE_START: u64 = 0x9_fc00;
const GENERATION_ID: u64 = 0xd_fff0;
/// The other ACPI tables follow it.
const RSDP: u64 = 0xe_0000;
const RESET_VECTOR: u64 = 0xf_fff0;
const KERNEL_START: u64 = 0x10_0000;
const LOW_RAM_END: u64 = 3 << 30;
pub(crate) const VIRTIO_BASE: u32 = 0xd000_0000;
pub(crate) const VIRTIO_WINDOW_BYTES: u32 = 0x1000;
const _: () = assert!(VIRTIO_WINDOW_BYTES as u64 == bellows_virtio::WINDOW_BYTES);
const IOAPIC: u32 = 0xfec0_0000;
const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs on Intel, just above its default identity map.
const KVM_TSS: usize = 0xfffb_d000;
const HIGH_RAM_START: u64 = 4 << 30;

const GENERATION_IRQ: u32 = 1;
pub(crate) const POWER_BUTTON_IRQ: u32 = 3;
pub(crate) const SERIAL_IRQ: u32 = 4;
const FIRST_VIRTIO_IRQ: u32 = 5;
const IOAPIC_PINS: u32 = 24;
pub(crate) const MAX_VIRTIO_DEVICES: usize = (IOAPIC_PINS - FIRST_VIRTIO_IRQ) as usize;

/// Calls that libc uses here in place of the portable ones.
pub(crate) const SYSCALLS: &[libc::c_long] = &[libc::SYS_poll];

const KVM_GET_ONE_REG: u32 = 0x4010_aeab;
const KVM_SET_ONE_REG: u32 = 0x4010_aeac;

/// What it takes to build, run, save and restore a guest.
pub(crate) const KVM_IOCTLS: &[u32] = &[
    0x0000_ae80, // KVM_RUN
    0x0000_ae01, // KVM_CREATE_VM
    0x0000_ae03, // KVM_CHECK_EXTENSION
    0x0000_ae04, // KVM_GET_VCPU_MMAP_SIZE
    0xc008_ae05, // KVM_GET_SUPPORTED_CPUID
    0x0000_ae41, // KVM_CREATE_VCPU
    0x4020_ae46, // KVM_SET_USER_MEMORY_REGION
    0x0000_ae47, // KVM_SET_TSS_ADDR
    0x0000_ae60, // KVM_CREATE_IRQCHIP
    0x4008_ae6a, // KVM_SET_GSI_ROUTING
    0x4020_ae76, // KVM_IRQFD
    0x4040_ae79, // KVM_IOEVENTFD
    0x8090_ae81, // KVM_GET_REGS
    0x4090_ae82, // KVM_SET_REGS
    0x8138_ae83, // KVM_GET_SREGS
    0x4138_ae84, // KVM_SET_SREGS
    0x4008_ae89, // KVM_SET_MSRS
    0x4008_ae90, // KVM_SET_CPUID2
    0x0000_aead, // KVM_KVMCLOCK_CTRL
    0xc004_ae02, // KVM_GET_MSR_INDEX_LIST
    0x4008_ae61, // KVM_IRQ_LINE
    0xc208_ae62, // KVM_GET_IRQCHIP
    0x8208_ae63, // KVM_SET_IRQCHIP
    0x4030_ae7b, // KVM_SET_CLOCK
    0x8030_ae7c, // KVM_GET_CLOCK
    0xc008_ae88, // KVM_GET_MSRS
    0x8400_ae8e, // KVM_GET_LAPIC
    0x4400_ae8f, // KVM_SET_LAPIC
    0x8004_ae98, // KVM_GET_MP_STATE
    0x4004_ae99, // KVM_SET_MP_STATE
    0x8040_ae9f, // KVM_GET_VCPU_EVENTS
    0x4040_aea0, // KVM_SET_VCPU_EVENTS
    0x8080_aea1, // KVM_GET_DEBUGREGS
    0x4080_aea2, // KVM_SET_DEBUGREGS
    0x0000_aea2, // KVM_SET_TSC_KHZ
    0x0000_aea3, // KVM_GET_TSC_KHZ
    0x9000_aea4, // KVM_GET_XSAVE
    0x5000_aea5, // KVM_SET_XSAVE
    0x8188_aea6, // KVM_GET_XCRS
    0x4188_aea7, // KVM_SET_XCRS
    KVM_GET_ONE_REG,
    KVM_SET_ONE_REG,
];

/// Where `bytes` of RAM lie in the guest's address space.
pub(crate) fn ram_ranges(bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let low = bytes.min(LOW_RAM_END);
    [0..low, HIGH_RAM_START..HIGH_RAM_START + (bytes - low)]
        .into_iter()
        .filter(|range| !range.is_empty())
}

/// The address and interrupt of a virtio device.
pub(crate) fn virtio_slot(index: usize) -> (u32, u32) {
    let index = u32::try_from(index).expect("there are fewer devices than interrupts");
    (
        VIRTIO_BASE + index * VIRTIO_WINDOW_BYTES,
        FIRST_VIRTIO_IRQ + index,
    )
}

/// Creates the interrupt controllers, with every line on the I/O APIC alone.
///
/// A hardware-reduced guest never masks the PIC, which by default would also get the first 16
/// lines and raise them on LINT0 as exception vectors.
pub(crate) fn create_chipset(vm: &VmFd) -> Result<()> {
    vm.set_tss_address(KVM_TSS)?;
    vm.create_irq_chip()?;
    let mut routes = KvmIrqRouting::new(IOAPIC_PINS as usize)?;
    for (pin, entry) in (0..).zip(routes.as_mut_slice()) {
        (entry.gsi, entry.type_) = (pin, KVM_IRQ_ROUTING_IRQCHIP);
        let irqchip = KVM_IRQCHIP_IOAPIC;
        entry.u.irqchip = kvm_irq_routing_irqchip { irqchip, pin };
    }
    Ok(vm.set_gsi_routing(&routes)?)
}
