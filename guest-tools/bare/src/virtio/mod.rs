//! Virtio 1 devices on MMIO or PCI, polled, with one request in flight for each queue.

mod mmio;
pub mod pci;
mod queue;

pub use queue::{Buffer, Queue};

use crate::crash;
use crate::paging::AddressSpace;

const FOUND: u8 = 1 | 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;
/// `VIRTIO_F_VERSION_1`, in the second word of features.
const VERSION_1: u32 = 1;

/// The virtual address of a device's mapped registers.
#[derive(Clone, Copy)]
struct Registers(usize);

impl Registers {
    fn at(self, offset: usize) -> Self {
        Self(self.0 + offset)
    }

    fn read<T>(self, offset: usize) -> T {
        // SAFETY: the address is mapped and is not RAM, and `T` is the register's integer type.
        unsafe { (self.at(offset).0 as *const T).read_volatile() }
    }

    fn write<T>(self, offset: usize, value: T) {
        // SAFETY: the address is mapped and is not RAM, so no Rust value lives there.
        unsafe { (self.at(offset).0 as *mut T).write_volatile(value) }
    }

    fn write_address(self, offset: usize, address: u64) {
        self.write(offset, address as u32);
        self.write(offset + 4, (address >> 32) as u32);
    }
}

/// Where a queue's index is written to tell the device of a request.
#[derive(Clone, Copy)]
enum Doorbell {
    Mmio(Registers),
    Pci(Registers),
}

impl Doorbell {
    fn ring(self, queue: u16) {
        match self {
            Self::Mmio(register) => register.write(0, u32::from(queue)),
            Self::Pci(register) => register.write(0, queue),
        }
    }
}

trait Transport {
    fn status(&self) -> u8;
    fn set_status(&self, status: u8);
    /// The first word of the device's features.
    fn offered(&self) -> u32;
    fn accept(&self, word: u32, features: u32);
    /// Enables a queue, given the addresses of its descriptors, available ring and used ring.
    fn enable_queue(&self, index: u16, size: u16, parts: [u64; 3]) -> Doorbell;
    fn config(&self) -> Registers;
}

pub enum Device {
    Mmio(mmio::Window),
    Pci(pci::Structures),
}

impl Device {
    /// The first device of this type.
    pub fn find(id: u16, space: &mut AddressSpace) -> Option<Self> {
        if pci::Function::HOST_BRIDGE.is_present() {
            pci::Structures::find(id, space).map(Self::Pci)
        } else {
            mmio::Window::find(id).map(Self::Mmio)
        }
    }

    /// Resets the device, accepts those of `wanted` that it offers, and returns all that it offers.
    pub fn negotiate(&self, wanted: u32) -> u32 {
        let transport = self.transport();
        transport.set_status(0);
        while transport.status() != 0 {}
        transport.set_status(1);
        transport.set_status(FOUND);
        let offered = transport.offered();
        transport.accept(0, offered & wanted);
        transport.accept(1, VERSION_1);
        transport.set_status(FOUND | FEATURES_OK);
        if transport.status() & FEATURES_OK == 0 {
            crash(format_args!(
                "a virtio device refused the features {:#x}",
                offered & wanted
            ));
        }
        offered
    }

    pub fn queue(&self, index: u16, space: &mut AddressSpace) -> Queue {
        Queue::new(self.transport(), index, space)
    }

    /// Ends the setup.
    pub fn start(&self) {
        self.transport().set_status(FOUND | FEATURES_OK | DRIVER_OK);
    }

    pub fn read_config(&self, offset: usize) -> u32 {
        self.transport().config().read(offset)
    }

    pub fn write_config(&self, offset: usize, value: u32) {
        self.transport().config().write(offset, value);
    }

    fn transport(&self) -> &dyn Transport {
        match self {
            Self::Mmio(window) => window,
            Self::Pci(structures) => structures,
        }
    }
}
