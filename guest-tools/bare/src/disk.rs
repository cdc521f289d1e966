//! Reads a virtio disk through one small buffer, so that an image of any size takes no other RAM.

use core::ops::Range;

use bellows_workload::{PAGE_BYTES, Page};

use crate::paging::AddressSpace;
use crate::power::refuse;
use crate::virtio::{Buffer, Device, Queue};

const DEVICE_ID: u16 = 2;
const CONFIG_SECTORS: usize = 0;
const SECTORS_PER_PAGE: usize = PAGE_BYTES / 512;
const BUFFER_PAGES: usize = 64;
const READ: u64 = 0;
const STATUS_OK: u8 = 0;

#[repr(C)]
struct Request {
    /// The kind of request and its first sector.
    header: [u64; 2],
    status: u8,
}

pub struct Disk {
    queue: Queue,
    request: *mut Request,
    buffer: *mut Page,
    buffered: Range<usize>,
    pages: usize,
}

impl Disk {
    /// The first disk.
    pub fn open(space: &mut AddressSpace) -> Self {
        let device =
            Device::find(DEVICE_ID, space).unwrap_or_else(|| refuse("load needs a virtio disk"));
        device.negotiate(0);
        let queue = device.queue(0, space);
        device.start();
        let [low, high] = [0, 4].map(|half| device.read_config(CONFIG_SECTORS + half) as usize);
        let pages = (high << 32 | low) / SECTORS_PER_PAGE;
        if pages == 0 {
            refuse("load needs a disk of at least one page");
        }
        Self {
            queue,
            request: space.allocate(1).cast(),
            buffer: space.allocate(BUFFER_PAGES),
            buffered: 0..0,
            pages,
        }
    }

    /// Past its end, the disk starts over.
    pub fn page(&mut self, number: usize) -> &Page {
        let number = number % self.pages;
        if !self.buffered.contains(&number) {
            self.read(number..self.pages.min(number + BUFFER_PAGES));
        }
        // SAFETY: the page is within the buffer, which the device writes only during `read`.
        unsafe { &*self.buffer.add(number - self.buffered.start) }
    }

    fn read(&mut self, pages: Range<usize>) {
        let header = [READ, (pages.start * SECTORS_PER_PAGE) as u64];
        let (address, header_bytes) = (self.request as u64, size_of_val(&header));
        // SAFETY: the page is this driver's, and the device has finished the last request.
        unsafe {
            self.request.write(Request {
                header,
                status: u8::MAX,
            })
        };
        self.queue.request(&[
            Buffer::for_reading(address, header_bytes),
            Buffer::for_writing(self.buffer as u64, pages.len() * PAGE_BYTES),
            Buffer::for_writing(address + header_bytes as u64, 1),
        ]);
        // SAFETY: the device has handed the request back.
        let status = unsafe { (*self.request).status };
        if status != STATUS_OK {
            refuse(format_args!(
                "cannot read the disk at page {}: status {status}",
                pages.start
            ));
        }
        self.buffered = pages;
    }
}
