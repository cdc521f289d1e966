//! Power-off and reset, at the ports that each VMM's ACPI tables would name.

use core::fmt::Display;

use bellows_workload::PREFIX;

use crate::console::say;
use crate::idle;
use crate::pci::Function;
use crate::port::Port;

const Q35_HOST_BRIDGE: (u16, u16) = (0x8086, 0x29c0);
const Q35_POWER_CONTROL: Port = Port(0x604);
const Q35_RESET_CONTROL: Port = Port(0xcf9);
/// The built-in VMM's and Cloud Hypervisor's register for both.
const SLEEP_CONTROL: Port = Port(0x600);
const KEYBOARD_COMMAND: Port = Port(0x64);
/// The ACPI root pointer's OEM id.
const OEM_ID: usize = 0xe_0009;

/// Ends a guest that cannot go on.
pub fn crash(why: impl Display) -> ! {
    say(format_args!("bellows-guest: error: {why}"));
    off()
}

/// Ends a guest whose command line asks for what it cannot do.
pub fn refuse(why: impl Display) -> ! {
    say(format_args!("{PREFIX}error: {why}"));
    exit(2)
}

pub fn exit(status: u8) -> ! {
    say(format_args!("bellows-guest: exit {status}"));
    off()
}

fn off() -> ! {
    if is_q35() {
        Q35_POWER_CONTROL.write16(0x2000);
    } else if is_firecracker() {
        // It has no way to power off, so this ends as Linux does there.
        say("reboot: System halted");
        idle::halt();
    } else {
        SLEEP_CONTROL.write8(0x34);
    }
    await_the_end()
}

pub fn reset() -> ! {
    if is_q35() {
        Q35_RESET_CONTROL.write8(0x06);
    } else if is_firecracker() {
        say("reboot: Restarting system");
        KEYBOARD_COMMAND.write8(0xfe);
    } else {
        SLEEP_CONTROL.write8(0x01);
    }
    await_the_end()
}

pub fn is_firecracker() -> bool {
    // SAFETY: the first 4 GiB are mapped, and this is in the BIOS area, which is no workload's.
    unsafe { (OEM_ID as *const [u8; 6]).read_volatile() == *b"FIRECK" }
}

fn is_q35() -> bool {
    Function::HOST_BRIDGE.identity() == Q35_HOST_BRIDGE
}

fn await_the_end() -> ! {
    loop {
        core::hint::spin_loop();
    }
}
