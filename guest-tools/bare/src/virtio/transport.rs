//! What MMIO and PCI have in common.

/// The virtual address of a device's mapped registers.
#[derive(Clone, Copy)]
pub(super) struct Registers(pub usize);

impl Registers {
    pub fn at(self, offset: usize) -> Self {
        Self(self.0 + offset)
    }

    pub fn read<T>(self, offset: usize) -> T {
        // SAFETY: the address is mapped and is not RAM, and `T` is the register's integer type.
        unsafe { (self.at(offset).0 as *const T).read_volatile() }
    }

    pub fn write<T>(self, offset: usize, value: T) {
        // SAFETY: the address is mapped and is not RAM, so no Rust value lives there.
        unsafe { (self.at(offset).0 as *mut T).write_volatile(value) }
    }

    pub fn write_address(self, offset: usize, address: u64) {
        self.write(offset, (address & 0xffff_ffff) as u32);
        self.write(offset + 4, (address >> 32) as u32);
    }
}

/// Where a queue's index is written to tell the device of a request.
#[derive(Clone, Copy)]
pub(super) enum Doorbell {
    Mmio(Registers),
    Pci(Registers),
}

impl Doorbell {
    pub fn ring(self, queue: u16) {
        match self {
            Self::Mmio(register) => register.write(0, u32::from(queue)),
            Self::Pci(register) => register.write(0, queue),
        }
    }
}

pub(super) trait Transport {
    fn status(&self) -> u8;
    fn set_status(&self, status: u8);
    /// The first word of the device's features.
    fn offered(&self) -> u32;
    fn accept(&self, word: u32, features: u32);
    /// Enables a queue, given the addresses of its descriptors, available ring and used ring.
    fn enable_queue(&self, index: u16, size: u16, parts: [u64; 3]) -> Doorbell;
    fn config(&self) -> Registers;
}
