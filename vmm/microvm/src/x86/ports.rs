//! The I/O ports: COM1, an empty PCI bus, and the ways to reset and power off. The others float.

use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::serial::{SerialPort, UartState};

/// The first of eight ports, whose low three bits choose a register.
pub(super) const COM1: u16 = 0x3f8;
const COM1_LAST: u16 = COM1 + 7;
/// ACPI's sleep control, sleep status and reset register in one.
pub(super) const POWER: u16 = 0x600;
pub(super) const POWER_RESET: u8 = 1;
pub(super) const SLEEP_TYPE_OFF: u8 = 5;
const SLEEP_ENABLE: u8 = 1 << 5;
const POWER_OFF: u8 = SLEEP_TYPE_OFF << 2 | SLEEP_ENABLE;
const I8042_COMMAND: u16 = 0x64;
const I8042_RESET: u8 = 0xfe;

// There is no PCI device, but Linux prints "PCI: Fatal" unless it finds a host bridge's class.
const PCI_ADDRESS: u16 = 0xcf8;
const PCI_DATA_HIGH: u16 = 0xcfe;
const PCI_FIRST_CLASS: u32 = 0x8000_0008;
const PCI_HOST_BRIDGE: u16 = 0x0600;

/// Real-mode code that resets: `mov dx, POWER; mov al, POWER_RESET; out dx, al; hlt`.
/// Without EFI, a hardware-reduced Linux reboots by jumping to the firmware's reset vector.
pub(super) const RESET_CODE: [u8; 7] = {
    let [low, high] = POWER.to_le_bytes();
    [0xba, low, high, 0xb0, POWER_RESET, 0xee, 0xf4]
};

/// How one boot of the guest ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    PowerOff,
    Reset,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct PortsState {
    pub serial: UartState,
    pci_address: u32,
}

pub(crate) struct Ports {
    serial: Arc<SerialPort>,
    pci_address: AtomicU32,
}

impl Ports {
    pub fn new(serial: Arc<SerialPort>) -> Self {
        let pci_address = AtomicU32::new(0);
        Self {
            serial,
            pci_address,
        }
    }

    pub fn save(&self) -> PortsState {
        PortsState {
            serial: self.serial.save(),
            pci_address: self.pci_address.load(Relaxed),
        }
    }

    pub fn load(&self, state: &PortsState) -> Result<()> {
        self.pci_address.store(state.pci_address, Relaxed);
        self.serial.load(&state.serial)
    }

    pub fn read(&self, port: u16, data: &mut [u8]) {
        let pci_address = self.pci_address.load(Relaxed);
        match (port, data.len()) {
            (COM1..=COM1_LAST, _) => data.fill_with(|| self.serial.read((port % 8) as u8)),
            // The i8042 is always ready for its one command.
            (POWER | I8042_COMMAND, _) => data.fill(0),
            (PCI_ADDRESS, 4) => data.copy_from_slice(&pci_address.to_le_bytes()),
            (PCI_DATA_HIGH, 2) if pci_address == PCI_FIRST_CLASS => {
                data.copy_from_slice(&PCI_HOST_BRIDGE.to_le_bytes());
            }
            _ => data.fill(0xff),
        }
    }

    pub fn write(&self, port: u16, data: &[u8]) -> Option<Ending> {
        match (port, data) {
            (POWER, [POWER_OFF, ..]) => return Some(Ending::PowerOff),
            (POWER, [POWER_RESET, ..]) | (I8042_COMMAND, [I8042_RESET, ..]) => {
                return Some(Ending::Reset);
            }
            (COM1..=COM1_LAST, _) => {
                for &byte in data {
                    self.serial.write((port % 8) as u8, byte);
                }
            }
            (PCI_ADDRESS, &[a, b, c, d]) => {
                self.pci_address
                    .store(u32::from_le_bytes([a, b, c, d]), Relaxed);
            }
            _ => {}
        }
        None
    }
}
