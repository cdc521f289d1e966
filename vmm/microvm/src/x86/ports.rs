//! The I/O ports: COM1, and the ways to reset and power off. The others float.

use crate::serial::SerialPort;
use crate::vcpu::Ending;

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

/// Real-mode code that resets: `mov dx, POWER; mov al, POWER_RESET; out dx, al; hlt`.
/// Without EFI, a hardware-reduced Linux reboots by jumping to the firmware's reset vector.
pub(super) const RESET_CODE: [u8; 7] = {
    let [low, high] = POWER.to_le_bytes();
    [0xba, low, high, 0xb0, POWER_RESET, 0xee, 0xf4]
};

pub(crate) fn read_port(serial: &SerialPort, port: u16, data: &mut [u8]) {
    match port {
        COM1..=COM1_LAST => data.fill_with(|| serial.read((port - COM1) as u8)),
        // The i8042 is always ready for its one command.
        POWER | I8042_COMMAND => data.fill(0),
        _ => data.fill(0xff),
    }
}

pub(crate) fn write_port(serial: &SerialPort, port: u16, data: &[u8]) -> Option<Ending> {
    match (port, data) {
        (POWER, [POWER_OFF, ..]) => return Some(Ending::PowerOff),
        (POWER, [POWER_RESET, ..]) | (I8042_COMMAND, [I8042_RESET, ..]) => {
            return Some(Ending::Reset);
        }
        (COM1..=COM1_LAST, _) => {
            for &byte in data {
                serial.write((port - COM1) as u8, byte);
            }
        }
        _ => {}
    }
    None
}
