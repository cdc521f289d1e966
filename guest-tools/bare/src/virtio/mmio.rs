//! Virtio over MMIO, at the built-in VMM's addresses or Firecracker's.

use super::transport::{Doorbell, Registers, Transport};
use crate::power::is_firecracker;

const BUILTIN_WINDOW: usize = 0xd000_0000;
const FIRECRACKER_WINDOW: usize = 0xc000_1000;
const WINDOW_BYTES: usize = 0x1000;
const MAX_WINDOWS: usize = 32;
const MAGIC: u32 = u32::from_le_bytes(*b"virt");

const DEVICE_ID: usize = 0x08;
const DEVICE_FEATURES: usize = 0x10;
const DEVICE_FEATURES_SELECT: usize = 0x14;
const DRIVER_FEATURES: usize = 0x20;
const DRIVER_FEATURES_SELECT: usize = 0x24;
const QUEUE_SELECT: usize = 0x30;
const QUEUE_SIZE: usize = 0x38;
const QUEUE_READY: usize = 0x44;
const QUEUE_NOTIFY: usize = 0x50;
const STATUS: usize = 0x70;
const QUEUE_PARTS: [usize; 3] = [0x80, 0x90, 0xa0];
const CONFIG: usize = 0x100;

pub struct Window(Registers);

impl Window {
    pub(super) fn find(id: u16) -> Option<Self> {
        let first = if is_firecracker() {
            FIRECRACKER_WINDOW
        } else {
            BUILTIN_WINDOW
        };
        (0..MAX_WINDOWS)
            .map(|index| Registers(first + index * WINDOW_BYTES))
            .take_while(|window| window.read::<u32>(0) == MAGIC)
            .find(|window| window.read::<u32>(DEVICE_ID) == u32::from(id))
            .map(Self)
    }
}

impl Transport for Window {
    fn status(&self) -> u8 {
        self.0.read::<u32>(STATUS).to_le_bytes()[0]
    }

    fn set_status(&self, status: u8) {
        self.0.write(STATUS, u32::from(status));
    }

    fn offered(&self) -> u32 {
        self.0.write(DEVICE_FEATURES_SELECT, 0_u32);
        self.0.read(DEVICE_FEATURES)
    }

    fn accept(&self, word: u32, features: u32) {
        self.0.write(DRIVER_FEATURES_SELECT, word);
        self.0.write(DRIVER_FEATURES, features);
    }

    fn enable_queue(&self, index: u16, size: u16, parts: [u64; 3]) -> Doorbell {
        self.0.write(QUEUE_SELECT, u32::from(index));
        self.0.write(QUEUE_SIZE, u32::from(size));
        for (register, address) in QUEUE_PARTS.into_iter().zip(parts) {
            self.0.write_address(register, address);
        }
        self.0.write(QUEUE_READY, 1_u32);
        Doorbell::Mmio(self.0.at(QUEUE_NOTIFY))
    }

    fn config(&self) -> Registers {
        self.0.at(CONFIG)
    }
}
