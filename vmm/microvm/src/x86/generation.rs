//! The VM generation id: 16 random bytes, by which a guest learns that it has been copied.

use anyhow::{Context, Result};
use kvm_ioctls::VmFd;
use rustix::rand::{GetRandomFlags, getrandom};
use vm_memory::{Bytes, GuestAddress, GuestMemoryMmap};

use super::{GENERATION_ID, GENERATION_IRQ};

pub(super) fn write_new(memory: &GuestMemoryMmap) -> Result<()> {
    // A `getrandom` of up to 256 bytes is never cut short.
    let mut id = [0u8; 16];
    getrandom(&mut id, GetRandomFlags::empty()).context("cannot make a generation id")?;
    Ok(memory.write_slice(&id, GuestAddress(GENERATION_ID))?)
}

/// Gives a guest a new id. The interrupt is pending when this returns, which an irqfd does not promise.
pub(crate) fn begin_generation(vm: &VmFd, memory: &GuestMemoryMmap) -> Result<()> {
    write_new(memory)?;
    [true, false]
        .into_iter()
        .try_for_each(|level| vm.set_irq_line(GENERATION_IRQ, level))
        .context("cannot tell the guest that it is a copy")
}
