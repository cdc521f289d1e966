//! The state of one vCPU, and the order in which KVM gives and takes it.

use std::os::fd::AsRawFd;

use anyhow::{Context, Result, ensure};
use kvm_bindings::{
    CpuId, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2 as Leaf, kvm_debugregs, kvm_lapic_state,
    kvm_mp_state, kvm_one_reg, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::cpu::Vcpu;
use super::msrs::{self, Msr};
use super::{KVM_GET_ONE_REG, KVM_SET_ONE_REG, features};

/// Two calibrations of one TSC differ by less, and KVM does not scale within it.
const TSC_TOLERANCE_PPM: u64 = 250;
/// `KVM_REG_GUEST_SSP`, which `kvm-bindings` lacks.
const SHADOW_STACK_POINTER: u64 = 0x2030_0003_0000_0000;

#[derive(Serialize, Deserialize)]
pub(crate) struct VcpuState {
    cpuid: Vec<Leaf>,
    tsc_khz: u32,
    mp_state: kvm_mp_state,
    events: kvm_vcpu_events,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<Msr>,
    /// If the guest was given shadow stacks.
    shadow_stack_pointer: Option<u64>,
}

impl VcpuState {
    /// Every vCPU must be stopped, with no port or MMIO access under way.
    pub fn save(kvm: &Kvm, Vcpu { fd, cpuid }: &Vcpu) -> Result<Self> {
        // These two come first. One takes a pending INIT or SIPI, and the other puts a pending
        // exception's details into CR2 or DR6.
        let mp_state = fd.get_mp_state().context("KVM_GET_MP_STATE")?;
        let events = fd.get_vcpu_events().context("KVM_GET_VCPU_EVENTS")?;
        Ok(Self {
            cpuid: cpuid.clone(),
            tsc_khz: fd.get_tsc_khz().context("KVM_GET_TSC_KHZ")?,
            mp_state,
            events,
            regs: fd.get_regs().context("KVM_GET_REGS")?,
            sregs: fd.get_sregs().context("KVM_GET_SREGS")?,
            xsave: fd.get_xsave().context("KVM_GET_XSAVE")?,
            xcrs: fd.get_xcrs().context("KVM_GET_XCRS")?,
            debug_regs: fd.get_debug_regs().context("KVM_GET_DEBUGREGS")?,
            lapic: fd.get_lapic().context("KVM_GET_LAPIC")?,
            msrs: msrs::save(kvm, fd).context("KVM_GET_MSRS")?,
            shadow_stack_pointer: move_shadow_stack_pointer(fd, KVM_GET_ONE_REG, 0).ok(),
        })
    }

    /// Creates the vCPU, and tries on it all of the state that needs no RAM. `vm` must have none
    /// yet, so that KVM cannot touch it. `offered` is the CPUID of a guest that boots here.
    pub fn create(&self, vm: &VmFd, id: u8, offered: &[Leaf]) -> Result<Vcpu> {
        let leaves = self.cpuid.len();
        ensure!(
            leaves <= KVM_MAX_CPUID_ENTRIES,
            "the state is damaged: it has {leaves} CPUID leaves"
        );
        features::check(&self.cpuid, offered)?;
        let fd = vm.create_vcpu(id.into()).context("KVM_CREATE_VCPU")?;
        (fd.set_cpuid2(&CpuId::from_entries(&self.cpuid)?)).context("KVM_SET_CPUID2")?;
        self.set_tsc_rate(vm, &fd)?;
        let mut msrs = self.msrs.clone();
        msrs.retain(|&(index, _)| !msrs::waits_for_first_run(index));
        self.load_with(&fd, &msrs)?;
        let cpuid = self.cpuid.clone();
        Ok(Vcpu { fd, cpuid })
    }

    /// Loads all of it, which uses guest RAM and starts the vCPU's TSC and timer.
    pub fn load(&self, vcpu: &Vcpu) -> Result<()> {
        self.load_with(&vcpu.fd, &self.msrs)
    }

    fn load_with(&self, fd: &VcpuFd, msrs: &[Msr]) -> Result<()> {
        fd.set_mp_state(self.mp_state).context("KVM_SET_MP_STATE")?;
        fd.set_regs(&self.regs).context("KVM_SET_REGS")?;
        fd.set_sregs(&self.sregs).context("KVM_SET_SREGS")?;
        // SAFETY: KVM reads more than a `kvm_xsave` only in a process that has asked the kernel for
        // AMX, which this one never does.
        unsafe { fd.set_xsave(&self.xsave) }.context("KVM_SET_XSAVE")?;
        fd.set_xcrs(&self.xcrs).context("KVM_SET_XCRS")?;
        (fd.set_debug_regs(&self.debug_regs)).context("KVM_SET_DEBUGREGS")?;
        // The APIC's mode came with the special registers, and its timer's mode decides whether
        // KVM takes the deadline among the MSRs.
        fd.set_lapic(&self.lapic).context("KVM_SET_LAPIC")?;
        msrs::load(fd, msrs)?;
        if let Some(pointer) = self.shadow_stack_pointer {
            move_shadow_stack_pointer(fd, KVM_SET_ONE_REG, pointer).context("KVM_SET_ONE_REG")?;
        }
        // Setting the registers dropped any pending exception.
        (fd.set_vcpu_events(&self.events)).context("KVM_SET_VCPU_EVENTS")
    }

    fn set_tsc_rate(&self, vm: &VmFd, fd: &VcpuFd) -> Result<()> {
        let (then, now) = (self.tsc_khz, fd.get_tsc_khz().context("KVM_GET_TSC_KHZ")?);
        if u64::from(then.abs_diff(now)) * 1_000_000 <= u64::from(now) * TSC_TOLERANCE_PPM {
            return Ok(());
        }
        ensure!(
            then > 0 && vm.check_extension(Cap::TscControl) && fd.set_tsc_khz(then).is_ok(),
            "the guest's TSC ran at {then} kHz, and this host cannot scale its {now} kHz to that"
        );
        Ok(())
    }
}

/// Reads or writes the register, and returns its value. `kvm-ioctls` has these calls only for other CPUs.
fn move_shadow_stack_pointer(fd: &VcpuFd, request: u32, mut value: u64) -> nix::Result<u64> {
    let register = kvm_one_reg {
        id: SHADOW_STACK_POINTER,
        addr: (&raw mut value) as u64,
    };
    // SAFETY: both requests read one `kvm_one_reg`, whose id says that `addr` has eight bytes.
    Errno::result(unsafe { libc::ioctl(fd.as_raw_fd(), request as _, &raw const register) })?;
    Ok(value)
}
