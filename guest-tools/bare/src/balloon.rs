//! A polled virtio balloon. It holds the last pages of RAM, so a count is all its bookkeeping.

use core::ops::Range;

use bellows_workload::PAGE_BYTES;

use crate::clock::ticks;
use crate::convert::fit;
use crate::liar::Liar;
use crate::paging::{AddressSpace, Ram};
use crate::virtio::{Buffer, Device, Queue};

const DEVICE_ID: u16 = 5;
const MUST_TELL_HOST: u32 = 1 << 0;
const STATISTICS: u32 = 1 << 1;
const DEFLATE_ON_OOM: u32 = 1 << 2;
const FREE_PAGE_HINTS: u32 = 1 << 3;
const FREE_PAGE_REPORTING: u32 = 1 << 5;
const CONFIG_TARGET: usize = 0;
const CONFIG_ACTUAL: usize = 4;
const STATISTIC_FREE: u16 = 4;
const STATISTIC_TOTAL: u16 = 5;
const STATISTIC_AVAILABLE: u16 = 6;
/// As many as Linux sends.
const PAGES_PER_REQUEST: usize = 256;

#[repr(C, packed)]
struct Statistic(u16, u64);

pub struct Balloon {
    device: Device,
    inflate: Queue,
    deflate: Queue,
    statistics: Option<Queue>,
    reporting: Option<Queue>,
    page_numbers: *mut [u32; PAGES_PER_REQUEST],
    statistic_values: *mut [Statistic; 3],
    pages: usize,
    is_moving: bool,
    liar: Option<Liar>,
}

impl Balloon {
    pub fn find(space: &mut AddressSpace, ram: &Ram, liar: Option<Liar>) -> Option<Self> {
        let device = Device::find(DEVICE_ID, space)?;
        let offered =
            device.negotiate(MUST_TELL_HOST | STATISTICS | DEFLATE_ON_OOM | FREE_PAGE_REPORTING);
        // A queue has a number only if its feature is offered.
        let reporting_index = fit(2 + (offered & (STATISTICS | FREE_PAGE_HINTS)).count_ones());
        let mut balloon = Self {
            inflate: device.queue(0, space),
            deflate: device.queue(1, space),
            statistics: (offered & STATISTICS != 0).then(|| device.queue(2, space)),
            reporting: (offered & FREE_PAGE_REPORTING != 0)
                .then(|| device.queue(reporting_index, space)),
            page_numbers: space.allocate(1).cast(),
            statistic_values: space.allocate(1).cast(),
            pages: 0,
            is_moving: false,
            liar,
            device,
        };
        balloon.device.start();
        balloon.device.write_config(CONFIG_ACTUAL, 0);
        balloon.send_statistics(ram, ram.pages());
        Some(balloon)
    }

    pub fn pages(&self) -> usize {
        self.pages
    }

    /// Whether the last poll ran out of time.
    pub fn is_moving(&self) -> bool {
        self.is_moving
    }

    /// Moves towards the host's target, within the last `room` pages of RAM, until the clock reads
    /// `deadline`. Answers a request for statistics.
    pub fn poll(&mut self, ram: &Ram, room: usize, deadline: u64) {
        let target = room.min(self.device.read_config(CONFIG_TARGET) as usize);
        while self.pages != target {
            self.step_towards(ram, target);
            if ticks() >= deadline {
                break;
            }
        }
        self.is_moving = self.pages != target;
        let mut free_pages = room - self.pages;
        if let Some(liar) = &mut self.liar {
            liar.report();
            free_pages = liar.distort(free_pages);
            let actual = fit(liar.distort(self.pages) & 0xffff_ffff);
            self.device.write_config(CONFIG_ACTUAL, actual);
        }
        self.send_statistics(ram, free_pages);
    }

    /// Takes back all but the last `room` pages of RAM, whatever the host's target.
    pub fn shrink_to(&mut self, ram: &Ram, room: usize) {
        while self.pages > room {
            self.step_towards(ram, room);
        }
    }

    /// Tells the host that the contents of `pages` are no longer needed.
    pub fn report_free(&mut self, ram: &Ram, pages: Range<usize>) {
        if let Some(queue) = &mut self.reporting {
            for (address, bytes) in ram.pieces(pages) {
                queue.request(&[Buffer::for_writing(address, bytes)]);
            }
        }
    }

    fn step_towards(&mut self, ram: &Ram, target: usize) {
        let count = self.pages.abs_diff(target).min(PAGES_PER_REQUEST);
        let (queue, after) = if target > self.pages {
            (&mut self.inflate, self.pages + count)
        } else {
            (&mut self.deflate, self.pages - count)
        };
        let first = ram.pages() - self.pages.max(after);
        // SAFETY: the page is this driver's, and the device has finished the last request.
        let numbers = unsafe { &mut *self.page_numbers };
        for (number, page) in numbers.iter_mut().zip(first..first + count) {
            *number = fit(ram.physical(page) / PAGE_BYTES as u64);
        }
        queue.request(&[Buffer::for_reading(self.page_numbers as u64, count * 4)]);
        if let Some(liar) = self.liar.as_ref().filter(|_| after > self.pages) {
            (first..first + count)
                .step_by(16)
                .for_each(|page| liar.reuse(ram.base().wrapping_add(page).cast()));
        }
        self.pages = after;
        self.device.write_config(CONFIG_ACTUAL, fit(after));
    }

    /// The device keeps the buffer, and asks for new values by handing it back.
    fn send_statistics(&mut self, ram: &Ram, free_pages: usize) {
        let Some(queue) = self.statistics.as_mut().filter(|queue| queue.is_idle()) else {
            return;
        };
        let free = free_pages.wrapping_mul(PAGE_BYTES) as u64;
        let values = [
            Statistic(STATISTIC_FREE, free),
            Statistic(
                STATISTIC_TOTAL,
                (ram.pages() * PAGE_BYTES) as u64 + ram.reserved_bytes,
            ),
            Statistic(STATISTIC_AVAILABLE, free),
        ];
        let buffer = Buffer::for_reading(self.statistic_values as u64, size_of_val(&values));
        // SAFETY: the page is this driver's, and the queue is idle, so the device is not reading it.
        unsafe { self.statistic_values.write(values) };
        queue.submit(&[buffer]);
    }
}
