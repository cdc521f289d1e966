//! Which model-specific registers are a vCPU's state, and how they are read and written.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use kvm_bindings::{Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

/// An index and a value.
pub(super) type Msr = (u32, u64);

const TSC: u32 = 0x10;
const TSC_DEADLINE: u32 = 0x6e0;
/// kvmclock, steal time and the like. Most hold an address in guest RAM.
const PARAVIRTUAL: RangeInclusive<u32> = 0x4b56_4d00..=0x4b56_4dff;
/// KVM keeps these without listing them: the MTRRs and the machine-check banks.
const UNLISTED: [RangeInclusive<u32>; 6] = [
    0x200..=0x20f,
    0x250..=0x250,
    0x258..=0x259,
    0x268..=0x26f,
    0x2ff..=0x2ff,
    0x400..=0x47f,
];
const LEFT_OUT: [RangeInclusive<u32>; 4] = [
    // The first names of kvmclock's two registers.
    0x11..=0x12,
    // The wall clock is a command. KVM would write to an address that the guest may have reused.
    0x4b56_4d00..=0x4b56_4d00,
    // The guest is offered neither VMX nor Hyper-V.
    0x480..=0x493,
    0x4000_0000..=0x4000_ffff,
];
/// KVM takes fewer than 256 in a call.
const BATCH: usize = 128;

fn is_state(index: u32) -> bool {
    !LEFT_OUT.iter().any(|range| range.contains(&index))
}

/// Whether writing it uses guest RAM or starts the guest's time.
pub(super) fn waits_for_first_run(index: u32) -> bool {
    PARAVIRTUAL.contains(&index) || [TSC, TSC_DEADLINE].contains(&index)
}

/// Reads all that this vCPU has, in the order in which to write them.
pub(super) fn save(kvm: &Kvm, vcpu: &VcpuFd) -> Result<Vec<Msr>> {
    let mut indices = kvm.get_msr_index_list()?.as_slice().to_vec();
    indices.extend(UNLISTED.into_iter().flatten());
    indices.retain(|&index| is_state(index));
    // KVM arms the deadline against the TSC as it is at that moment.
    indices.sort_by_key(|&index| index == TSC_DEADLINE);
    let mut msrs = read(vcpu, &indices)?;
    // A timer that has just fired reads as zero. One tick too many is harmless, and one lost is not.
    let now = msrs.iter().find(|(index, _)| *index == TSC).copied();
    if let (Some((_, now)), Some((TSC_DEADLINE, deadline @ 0))) = (now, msrs.last_mut()) {
        *deadline = now;
    }
    Ok(msrs)
}

pub(super) fn load(vcpu: &VcpuFd, mut msrs: &[Msr]) -> Result<()> {
    for (index, _) in msrs {
        ensure!(is_state(*index), "MSR {index:#x} is no part of a state");
    }
    while !msrs.is_empty() {
        let batch = &msrs[..msrs.len().min(BATCH)];
        let mut done = vcpu.set_msrs(&entries(batch.iter().copied())?)?;
        if let Some(&(index, value)) = batch.get(done) {
            // Some can only be read, and one that this host lacks is as good as zero.
            let here = read(vcpu, &[index])?.pop().map_or(0, |(_, value)| value);
            ensure!(here == value, "KVM refused {value:#x} for MSR {index:#x}");
            done += 1;
        }
        msrs = &msrs[done..];
    }
    Ok(())
}

/// Skips those that KVM lists for the host but denies to this vCPU.
fn read(vcpu: &VcpuFd, mut indices: &[u32]) -> Result<Vec<Msr>> {
    let mut msrs = Vec::new();
    while !indices.is_empty() {
        let mut batch = entries(indices.iter().take(BATCH).map(|&index| (index, 0)))?;
        let done = vcpu.get_msrs(&mut batch)?;
        let batch = batch.as_slice();
        msrs.extend(batch[..done].iter().map(|msr| (msr.index, msr.data)));
        indices = &indices[batch.len().min(done + 1)..];
    }
    Ok(msrs)
}

fn entries(msrs: impl Iterator<Item = Msr>) -> Result<Msrs> {
    let entry = |(index, data)| kvm_msr_entry {
        index,
        data,
        ..Default::default()
    };
    Ok(Msrs::from_entries(&msrs.map(entry).collect::<Vec<_>>())?)
}
