//! Gives the CPU back to the host for a moment, until the local APIC's timer fires.

use core::arch::asm;

use crate::port::Port;

const PIC_MASK: Port = Port(0x21);
const APIC: usize = 0xfee0_0000;
const END_OF_INTERRUPT: usize = 0x0b0;
const SPURIOUS: usize = 0x0f0;
const TIMER: usize = 0x320;
const LEGACY_INTERRUPTS: usize = 0x350;
const TIMER_COUNT: usize = 0x380;
const TIMER_DIVISOR: usize = 0x3e0;
const ENABLED: u32 = 1 << 8;
const MASKED: u32 = 1 << 16;
const DIVIDE_BY_ONE: u32 = 0b1011;
/// The boot code's `wake` handler.
const WAKE_VECTOR: u32 = 32;
/// KVM's and QEMU's timers count nanoseconds.
const NAP_NS: u32 = 20_000_000;

pub fn prepare() {
    // Firmware leaves its timer running. The PIC must withdraw a pending tick while the APIC still
    // listens to it, or QEMU delivers an interrupt that has no vector.
    PIC_MASK.write8(u8::MAX);
    write(SPURIOUS, ENABLED | WAKE_VECTOR);
    write(LEGACY_INTERRUPTS, MASKED);
    write(TIMER_DIVISOR, DIVIDE_BY_ONE);
    write(TIMER, WAKE_VECTOR);
}

pub fn nap() {
    write(TIMER_COUNT, NAP_NS);
    await_interrupt();
}

/// Gives it back for good.
pub fn halt() -> ! {
    prepare();
    loop {
        await_interrupt();
    }
}

fn await_interrupt() {
    // SAFETY: this faults in ring 3. The boot code's handler halts instead, and then resumes at the
    // next instruction with only RAX changed.
    unsafe { asm!("hlt", out("rax") _, options(nostack)) };
    write(END_OF_INTERRUPT, 0);
}

fn write(register: usize, value: u32) {
    // SAFETY: the APIC is in the first 4 GiB, which are mapped, and is not RAM.
    unsafe { ((APIC + register) as *mut u32).write_volatile(value) }
}
