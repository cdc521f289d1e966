//! Virtio over PCI, on bus 0 and at the addresses that the VMM or its firmware assigned.

use core::iter;

use super::transport::{Doorbell, Registers, Transport};
use crate::paging::AddressSpace;
use crate::pci::Function;

const SLOTS: u8 = 32;
const COMMAND: u8 = 0x04;
const MEMORY_AND_DMA: u16 = 0x2 | 0x4;
const FIRST_BAR: u8 = 0x10;
const BAR_IS_64_BIT: u32 = 0x4;
const SUBSYSTEM: u8 = 0x2c;
const FIRST_CAPABILITY: u8 = 0x34;
const VENDOR_CAPABILITY: u8 = 0x09;

const VIRTIO_VENDOR: u16 = 0x1af4;
const FIRST_MODERN_DEVICE: u16 = 0x1040;
const COMMON_STRUCTURE: u8 = 1;
const NOTIFY_STRUCTURE: u8 = 2;
const DEVICE_STRUCTURE: u8 = 4;

const DEVICE_FEATURES_SELECT: usize = 0x00;
const DEVICE_FEATURES: usize = 0x04;
const DRIVER_FEATURES_SELECT: usize = 0x08;
const DRIVER_FEATURES: usize = 0x0c;
const STATUS: usize = 0x14;
const QUEUE_SELECT: usize = 0x16;
const QUEUE_SIZE: usize = 0x18;
const QUEUE_ENABLE: usize = 0x1c;
const QUEUE_NOTIFY_OFFSET: usize = 0x1e;
const QUEUE_PARTS: [usize; 3] = [0x20, 0x28, 0x30];

impl Function {
    fn is_virtio(self, id: u16) -> bool {
        match self.identity() {
            (VIRTIO_VENDOR, ..FIRST_MODERN_DEVICE) => self.read(SUBSYSTEM) >> 16 == u32::from(id),
            identity => identity == (VIRTIO_VENDOR, FIRST_MODERN_DEVICE + id),
        }
    }

    /// The offset of the capability that describes a virtio structure.
    fn capability(self, structure: u8) -> Option<u8> {
        let first = self.read(FIRST_CAPABILITY).to_le_bytes()[0];
        iter::successors(Some(first), |&at| Some(self.read(at).to_le_bytes()[1]))
            .take_while(|&at| at != 0)
            .find(|&at| {
                let [id, _next, _length, kind] = self.read(at).to_le_bytes();
                (id, kind) == (VENDOR_CAPABILITY, structure)
            })
    }

    fn map(self, capability: u8, space: &mut AddressSpace) -> Registers {
        let bar = FIRST_BAR + 4 * self.read(capability + 4).to_le_bytes()[0];
        let low = self.read(bar);
        let high = if low & BAR_IS_64_BIT == 0 {
            0
        } else {
            self.read(bar + 4)
        };
        let base = u64::from(high) << 32 | u64::from(low & !0xf);
        let (offset, bytes) = (self.read(capability + 8), self.read(capability + 12));
        Registers(space.map_device(base + u64::from(offset), bytes.into()))
    }
}

pub struct Structures {
    common: Registers,
    notify: Registers,
    notify_stride: usize,
    device: Registers,
}

impl Structures {
    pub(super) fn find(id: u16, space: &mut AddressSpace) -> Option<Self> {
        let function = (0..SLOTS)
            .map(Function)
            .find(|function| function.is_virtio(id))?;
        let command = function.select(COMMAND);
        command.write16(command.read16() | MEMORY_AND_DMA);
        let notify = function.capability(NOTIFY_STRUCTURE)?;
        Some(Self {
            common: function.map(function.capability(COMMON_STRUCTURE)?, space),
            notify: function.map(notify, space),
            notify_stride: function.read(notify + 16) as usize,
            device: function.map(function.capability(DEVICE_STRUCTURE)?, space),
        })
    }
}

impl Transport for Structures {
    fn status(&self) -> u8 {
        self.common.read(STATUS)
    }

    fn set_status(&self, status: u8) {
        self.common.write(STATUS, status);
    }

    fn offered(&self) -> u32 {
        self.common.write(DEVICE_FEATURES_SELECT, 0_u32);
        self.common.read(DEVICE_FEATURES)
    }

    fn accept(&self, word: u32, features: u32) {
        self.common.write(DRIVER_FEATURES_SELECT, word);
        self.common.write(DRIVER_FEATURES, features);
    }

    fn enable_queue(&self, index: u16, size: u16, parts: [u64; 3]) -> Doorbell {
        self.common.write(QUEUE_SELECT, index);
        self.common.write(QUEUE_SIZE, size);
        for (register, address) in QUEUE_PARTS.into_iter().zip(parts) {
            self.common.write_address(register, address);
        }
        self.common.write(QUEUE_ENABLE, 1_u16);
        let slot = usize::from(self.common.read::<u16>(QUEUE_NOTIFY_OFFSET));
        Doorbell::Pci(self.notify.at(slot * self.notify_stride))
    }

    fn config(&self) -> Registers {
        self.device
    }
}
