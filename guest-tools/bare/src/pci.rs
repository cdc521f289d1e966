//! The configuration space of PCI bus 0.

use crate::port::Port;

const CONFIG_ADDRESS: Port = Port(0xcf8);
const CONFIG_DATA: Port = Port(0xcfc);

/// The first function in a slot.
#[derive(Clone, Copy)]
pub struct Function(pub u8);

impl Function {
    pub const HOST_BRIDGE: Self = Self(0);

    /// The vendor and device IDs.
    pub fn identity(self) -> (u16, u16) {
        let word = self.read(0);
        ((word & 0xffff) as u16, (word >> 16) as u16)
    }

    pub fn is_present(self) -> bool {
        !matches!(self.identity().0, 0 | u16::MAX)
    }

    pub fn select(self, offset: u8) -> Port {
        CONFIG_ADDRESS.write32(1 << 31 | u32::from(self.0) << 11 | u32::from(offset));
        CONFIG_DATA
    }

    pub fn read(self, offset: u8) -> u32 {
        self.select(offset).read32()
    }
}
