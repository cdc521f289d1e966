//! I/O ports.

use core::arch::asm;

/// A register of one of the few legacy devices used, none of which reaches memory.
#[derive(Clone, Copy)]
pub struct Port(pub u16);

macro_rules! accessors {
    ($($read:ident, $write:ident: $type:ty, $register:tt;)+) => {
        impl Port {$(
            pub fn $read(self) -> $type {
                let value;
                // SAFETY: the task's port map opens every port, and a read changes no memory.
                unsafe {
                    asm!(concat!("in ", $register, ", dx"), in("dx") self.0, out($register) value, options(nostack));
                }
                value
            }

            pub fn $write(self, value: $type) {
                // SAFETY: the task's port map opens every port, and a write changes no memory.
                unsafe {
                    asm!(concat!("out dx, ", $register), in("dx") self.0, in($register) value, options(nostack));
                }
            }
        )+}
    };
}

accessors! {
    read8, write8: u8, "al";
    read16, write16: u16, "ax";
    read32, write32: u32, "eax";
}
