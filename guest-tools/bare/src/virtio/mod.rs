//! Virtio 1 devices on MMIO or PCI, polled, with one request in flight for each queue.

mod mmio;
mod pci;
mod queue;
mod transport;

pub use queue::{Buffer, Queue};

use self::transport::Transport;
use crate::paging::AddressSpace;
use crate::pci::Function;
use crate::power::crash;

const FOUND: u8 = 1 | 2;
const DRIVER_OK: u8 = 4;
const FEATURES_OK: u8 = 8;
/// `VIRTIO_F_VERSION_1`, in the second word of features.
const VERSION_1: u32 = 1;

pub enum Device {
    Mmio(mmio::Window),
    Pci(pci::Structures),
}

impl Device {
    /// The first device of this type.
    pub fn find(id: u16, space: &mut AddressSpace) -> Option<Self> {
        if Function::HOST_BRIDGE.is_present() {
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
