//! A 16550 serial port on a pair of streams, with flow control in both directions.

use std::fs::File;
use std::io::{self, ErrorKind, Read};

use anyhow::{Result, ensure};
use parking_lot::{Condvar, Mutex};
use serde::{Deserialize, Serialize};
use vm_superio::serial::{NoEvents, SerialState};
use vm_superio::{Serial, Trigger};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

const MODEM_CONTROL: u8 = 4;
const REQUEST_TO_SEND: u8 = 1 << 1;
const FIFO_BYTES: usize = 64;

struct Interrupt(EventFd);

impl Trigger for Interrupt {
    type E = io::Error;

    fn trigger(&self) -> io::Result<()> {
        self.0.write(1)
    }
}

type Uart = Serial<Interrupt, NoEvents, File>;

/// The registers and the FIFO. Input that has not reached the FIFO is the host's.
#[derive(Serialize, Deserialize)]
pub(crate) struct UartState(#[serde(with = "Fields")] SerialState);

#[derive(Serialize, Deserialize)]
#[serde(remote = "SerialState")]
struct Fields {
    baud_divisor_low: u8,
    baud_divisor_high: u8,
    interrupt_enable: u8,
    interrupt_identification: u8,
    line_control: u8,
    line_status: u8,
    modem_control: u8,
    modem_status: u8,
    scratch: u8,
    in_buffer: Vec<u8>,
}

impl UartState {
    pub fn check(&self) -> Result<()> {
        let bytes = self.0.in_buffer.len();
        ensure!(
            bytes <= FIFO_BYTES,
            "the serial port's FIFO cannot hold {bytes} bytes"
        );
        Ok(())
    }
}

pub(crate) struct SerialPort {
    input: File,
    output: File,
    uart: Mutex<Uart>,
    has_room: Condvar,
}

impl SerialPort {
    pub fn new(input: File, output: File) -> io::Result<Self> {
        let unconnected = Interrupt(EventFd::new(EFD_NONBLOCK)?);
        Ok(Self {
            uart: Mutex::new(Serial::new(unconnected, output.try_clone()?)),
            input,
            output,
            has_room: Condvar::new(),
        })
    }

    /// Returns to the state at power-on. Input that has not reached the FIFO is kept.
    pub fn reset(&self, interrupt: EventFd) -> io::Result<()> {
        *self.uart.lock() = Serial::new(Interrupt(interrupt), self.output.try_clone()?);
        Ok(())
    }

    pub fn save(&self) -> UartState {
        UartState(self.uart.lock().state())
    }

    /// Raises the interrupt again if the state has one pending.
    pub fn load(&self, UartState(state): &UartState) -> Result<()> {
        self.access(|uart| {
            let interrupt = Interrupt(uart.interrupt_evt().0.try_clone()?);
            *uart = Serial::from_state(state, interrupt, NoEvents, self.output.try_clone()?)?;
            Ok(())
        })
    }

    pub fn read(&self, register: u8) -> u8 {
        self.access(|uart| uart.read(register))
    }

    /// Waits while the output is full.
    pub fn write(&self, register: u8, value: u8) {
        // A reader that went away must not stop the guest.
        let _ = self.access(|uart| uart.write(register, value));
    }

    fn access<T>(&self, operation: impl FnOnce(&mut Uart) -> T) -> T {
        let mut uart = self.uart.lock();
        let result = operation(&mut uart);
        if accepts_input(&mut uart) {
            self.has_room.notify_one();
        }
        result
    }

    /// Feeds the FIFO as fast as the guest empties it, until the input ends.
    pub fn carry_input(&self) -> Result<()> {
        let mut buffer = [0; 256];
        loop {
            let mut input = match (&self.input).read(&mut buffer) {
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Ok(0) | Err(_) => return Ok(()),
                Ok(length) => &buffer[..length],
            };
            let mut uart = self.uart.lock();
            while !input.is_empty() {
                self.has_room
                    .wait_while(&mut uart, |uart| !accepts_input(uart));
                match uart.enqueue_raw_bytes(input)? {
                    // The guest has the port in loopback.
                    0 => self.has_room.wait(&mut uart),
                    taken => input = &input[taken..],
                }
            }
        }
    }
}

/// Linux empties the FIFO while it sets the port up, and raises RTS only afterwards.
fn accepts_input(uart: &mut Uart) -> bool {
    uart.fifo_capacity() > 0 && uart.read(MODEM_CONTROL) & REQUEST_TO_SEND != 0
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::fd::OwnedFd;
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;

    const LINE_STATUS: u8 = 5;

    #[test]
    fn early_input_of_many_fifos_arrives_whole() {
        let (input, mut host) = io::pipe().unwrap();
        let (input, output) = (OwnedFd::from(input).into(), tempfile::tempfile().unwrap());
        let port = std::sync::Arc::new(SerialPort::new(input, output).unwrap());
        let sent: Vec<u8> = (0..5000u32).map(|n| (n % 251) as u8).collect();
        host.write_all(&sent).unwrap();
        let carrier = port.clone();
        thread::spawn(move || carrier.carry_input());
        for _ in 0..1000 {
            // As a driver does that clears the FIFO.
            port.read(0);
            thread::yield_now();
        }
        port.write(MODEM_CONTROL, REQUEST_TO_SEND);
        let (mut received, start) = (Vec::new(), Instant::now());
        while received.len() < sent.len() && start.elapsed() < Duration::from_secs(30) {
            match port.read(LINE_STATUS) & 1 {
                0 => thread::yield_now(),
                _ => received.push(port.read(0)),
            }
        }
        assert_eq!(received, sent);
    }
}
