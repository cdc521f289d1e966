//! A hostile guest: it misreports its balloon, uses the pages in it, and forges its agent's reports.

use bellows_workload::PAGE_BYTES;

use crate::paging::AddressSpace;
use crate::power::crash;
use crate::virtio::{Buffer, Device, Queue};

const CONSOLE_ID: u16 = 3;
const TRANSMIT_QUEUE: u16 = 1;
/// Two reports with good checksums and absurd figures, and what is no report at all.
const LINES: [&str; 3] = [
    "$bellows/1 report available_bytes=18446744073709551615 stall_percent=0*463db38f\n",
    "$bellows/1 report available_bytes=0 stall_percent=9999*3b590988\n",
    "$bellows/1 report available_bytes=-1\0\u{1b}[2J$$$",
];

pub struct Liar {
    port: Queue,
    turn: usize,
}

impl Liar {
    pub fn new(space: &mut AddressSpace) -> Self {
        let Some(device) = Device::find(CONSOLE_ID, space) else {
            crash("there is no agent's port to lie on");
        };
        device.negotiate(0);
        let port = device.queue(TRANSMIT_QUEUE, space);
        device.start();
        Self { port, turn: 0 }
    }

    /// Sends the next line, unless the last is still on its way.
    pub fn report(&mut self) {
        self.turn += 1;
        if self.port.is_idle() {
            let line = LINES[self.turn % LINES.len()];
            let buffer = Buffer::for_reading(line.as_ptr() as u64, line.len());
            self.port.submit(&[buffer]);
        }
    }

    /// The truth, nothing, half or everything, by turns.
    pub fn distort(&self, truth: usize) -> usize {
        [truth, 0, truth / 2, usize::MAX - 1][self.turn / 8 % 4]
    }

    /// Uses a page that has just gone into the balloon, which must read as zeros.
    pub fn reuse(&self, page: *mut u8) {
        // SAFETY: the page is mapped RAM that nothing else uses while it is in the balloon.
        unsafe {
            if page.add(PAGE_BYTES - 1).read_volatile() != 0 {
                crash("a ballooned page kept its contents");
            }
            page.add(PAGE_BYTES - 1).write_volatile(0xff);
        }
    }
}
