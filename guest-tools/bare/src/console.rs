//! COM1, polled.

use core::fmt::{self, Display, Write};

use crate::port::Port;

const DATA: Port = Port(0x3f8);
const MODEM_CONTROL: Port = Port(0x3fc);
const READY_FOR_INPUT: u8 = 0x03;
const LINE_STATUS: Port = Port(0x3fd);
const DATA_READY: u8 = 0x01;
const ROOM_TO_SEND: u8 = 0x20;
const ALL_SENT: u8 = 0x40;

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            while LINE_STATUS.read8() & ROOM_TO_SEND == 0 {}
            DATA.write8(byte);
        }
        Ok(())
    }
}

/// Prints a line, and returns once it has left.
pub fn say(line: impl Display) {
    let _never_fails = write!(Console, "{line}\r\n");
    while LINE_STATUS.read8() & ALL_SENT == 0 {}
}

/// Reads lines, which may end with CR, LF or both.
pub struct Input {
    previous: u8,
}

impl Input {
    /// Raises DTR and RTS, until which a VMM may hold input back.
    pub fn open() -> Self {
        MODEM_CONTROL.write8(READY_FOR_INPUT);
        Self { previous: 0 }
    }

    /// Reads what has arrived, up to the end of a line, and says whether there was one.
    pub fn line_ended(&mut self) -> bool {
        while LINE_STATUS.read8() & DATA_READY != 0 {
            let byte = DATA.read8();
            let previous = core::mem::replace(&mut self.previous, byte);
            if byte == b'\r' || byte == b'\n' && previous != b'\r' {
                return true;
            }
        }
        false
    }
}
