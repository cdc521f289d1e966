//! The state in which the vCPUs start.
//!
//! The local APICs stay as KVM resets them. Nothing drives LINT0, and the MADT names LINT1.

use anyhow::{Result, ensure};
use kvm_bindings::{
    KVM_MAX_CPUID_ENTRIES, Msrs, kvm_cpuid_entry2 as Leaf, kvm_msr_entry, kvm_regs, kvm_segment,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryMmap};

use super::boot::Entry;
use super::{BOOT_INFO, BOOT_STACK_TOP, GDT, PAGE_TABLES, cpuid};

/// What firmware would have set.
const MSRS: [(u32, u64); 2] = [
    // IA32_MISC_ENABLE: fast string operations.
    (0x1a0, 1),
    // IA32_MTRR_DEF_TYPE: enabled and write-back. Otherwise Linux turns off PAT.
    (0x2ff, 1 << 11 | 6),
];

const CR0_PROTECTED: u64 = 1 | 1 << 4;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 1 << 8 | 1 << 10;
const RFLAGS_RESERVED: u64 = 1 << 1;

const CODE_32: u64 = 0x00cf_9b00_0000_ffff;
const CODE_64: u64 = 0x00af_9b00_0000_ffff;
const DATA: u64 = 0x00cf_9300_0000_ffff;
const TASK: u64 = 0x0000_8b00_0000_0067;

pub(crate) struct Vcpu {
    pub fd: VcpuFd,
    /// As it was given. KVM's copy has bits that follow the guest's registers.
    pub(super) cpuid: Vec<Leaf>,
}

/// The CPUID of each vCPU of a guest that boots on this host.
pub(crate) fn offered_cpuids(
    kvm: &Kvm,
    memory: &GuestMemoryMmap,
    count: u8,
) -> Result<Vec<Vec<Leaf>>> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES)?;
    let bits = cpuid::physical_address_bits(supported.as_slice());
    ensure!(
        memory.last_addr().0.ilog2() < bits,
        "the guest's memory does not fit in this CPU's {bits} address bits"
    );
    let has_deadline_timer = kvm.check_extension(Cap::TscDeadlineTimer);
    let leaves = |id| cpuid::for_vcpu(supported.as_slice(), id, count, has_deadline_timer);
    Ok((0..count).map(leaves).collect())
}

/// The first is about to run `entry`, and the others wait for it to start them.
pub(crate) fn create_vcpus(
    kvm: &Kvm,
    vm: &VmFd,
    memory: &GuestMemoryMmap,
    count: u8,
    entry: Entry,
) -> Result<Vec<Vcpu>> {
    let msrs = Msrs::from_entries(&MSRS.map(|(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    }))?;
    let create = |(id, cpuid): (u8, Vec<Leaf>)| {
        let fd = vm.create_vcpu(id.into())?;
        fd.set_cpuid2(&kvm_bindings::CpuId::from_entries(&cpuid)?)?;
        if let Some((index, _)) = MSRS.get(fd.set_msrs(&msrs)?) {
            anyhow::bail!("KVM refused MSR {index:#x}");
        }
        if id == 0 {
            enter(&fd, memory, entry)?;
        }
        Ok(Vcpu { fd, cpuid })
    };
    (0..count)
        .zip(offered_cpuids(kvm, memory, count)?)
        .map(create)
        .collect()
}

/// Tells the guest's watchdogs, through kvmclock, that the time to come is no lockup.
pub(crate) fn note_pause(vcpu: &VcpuFd) {
    // This fails for a guest that does not use kvmclock.
    let _ = vcpu.kvmclock_ctrl();
}

pub(crate) fn instruction_pointer(vcpu: &VcpuFd) -> Result<u64> {
    Ok(vcpu.get_regs()?.rip)
}

fn enter(vcpu: &VcpuFd, memory: &GuestMemoryMmap, entry: Entry) -> Result<()> {
    let mut special = vcpu.get_sregs()?;
    let mut registers = kvm_regs {
        rflags: RFLAGS_RESERVED,
        rsp: BOOT_STACK_TOP,
        ..Default::default()
    };
    special.cr0 = CR0_PROTECTED;
    let code = match entry {
        Entry::Pvh(address) => {
            (registers.rip, registers.rbx) = (address, BOOT_INFO);
            CODE_32
        }
        Entry::Linux(address) => {
            (registers.rip, registers.rsi) = (address, BOOT_INFO);
            write_identity_map(memory)?;
            special.cr0 |= CR0_PAGING;
            (special.cr3, special.cr4, special.efer) = (PAGE_TABLES, CR4_PAE, EFER_LONG_MODE);
            CODE_64
        }
    };
    // Linux's boot protocol fixes the selectors of code and data.
    let gdt = [0, 0, code, DATA, TASK, 0];
    write_words(memory, GDT, gdt)?;
    (special.gdt.base, special.gdt.limit) = (GDT, u16::try_from(size_of_val(&gdt))? - 1);
    (special.idt.base, special.idt.limit) = (0, 0);
    let [code, data, task] = [2, 3, 4].map(|index| segment(index, gdt[usize::from(index)]));
    (special.cs, special.tr) = (code, task);
    [special.ds, special.es, special.fs, special.gs, special.ss] = [data; 5];
    vcpu.set_sregs(&special)?;
    Ok(vcpu.set_regs(&registers)?)
}

/// Decodes a descriptor whose base is 0.
fn segment(index: u16, descriptor: u64) -> kvm_segment {
    let bit = |number: u32| (descriptor >> number & 1) as u8;
    let limit = (descriptor & 0xffff) as u32 | (descriptor >> 32 & 0xf_0000) as u32;
    kvm_segment {
        selector: index * 8,
        limit: if bit(55) == 1 {
            limit << 12 | 0xfff
        } else {
            limit
        },
        type_: (descriptor >> 40 & 0xf) as u8,
        s: bit(44),
        present: bit(47),
        l: bit(53),
        db: bit(54),
        g: bit(55),
        ..Default::default()
    }
}

/// Maps the first 4 GiB in pages of 2 MiB.
fn write_identity_map(memory: &GuestMemoryMmap) -> Result<()> {
    const WRITABLE: u64 = 0b11;
    const LARGE: u64 = 1 << 7;
    let table = |index: u64| PAGE_TABLES + index * 0x1000;
    write_words(memory, table(0), [table(1) | WRITABLE])?;
    write_words(memory, table(1), (2..6).map(|n| table(n) | WRITABLE))?;
    write_words(
        memory,
        table(2),
        (0..2048).map(|n| n << 21 | LARGE | WRITABLE),
    )
}

fn write_words(
    memory: &GuestMemoryMmap,
    address: u64,
    words: impl IntoIterator<Item = u64>,
) -> Result<()> {
    let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    Ok(memory.write_slice(&bytes, GuestAddress(address))?)
}
