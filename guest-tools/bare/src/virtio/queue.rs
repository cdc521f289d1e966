//! A split virtqueue in one page.

use core::mem::offset_of;
use core::sync::atomic::{Ordering::SeqCst, fence};

use super::transport::{Doorbell, Transport};
use crate::convert::fit;
use crate::paging::AddressSpace;

const SIZE: usize = 8;
const HAS_NEXT: u16 = 1;
const DEVICE_WRITES: u16 = 2;
const NO_INTERRUPT: u16 = 1;

/// A descriptor: physical memory that the device reads or writes.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Buffer {
    address: u64,
    bytes: u32,
    flags: u16,
    next: u16,
}

impl Buffer {
    pub fn for_reading(address: u64, bytes: usize) -> Self {
        Self {
            address,
            bytes: fit(bytes),
            flags: 0,
            next: 0,
        }
    }

    pub fn for_writing(address: u64, bytes: usize) -> Self {
        Self {
            flags: DEVICE_WRITES,
            ..Self::for_reading(address, bytes)
        }
    }
}

#[repr(C)]
struct Ring<Entry> {
    flags: u16,
    index: u16,
    entries: [Entry; SIZE],
    event: u16,
}

#[repr(C)]
struct Shared {
    descriptors: [Buffer; SIZE],
    /// Its entries stay zero, since every request starts at the first descriptor.
    available: Ring<u16>,
    used: Ring<[u32; 2]>,
}

pub struct Queue {
    shared: *mut Shared,
    doorbell: Doorbell,
    index: u16,
    submitted: u16,
}

impl Queue {
    pub(super) fn new(transport: &dyn Transport, index: u16, space: &mut AddressSpace) -> Self {
        let shared = space.allocate(1).cast::<Shared>();
        // SAFETY: the page is new and zeroed, and the device does not know of it yet.
        unsafe { (*shared).available.flags = NO_INTERRUPT };
        let offsets = [0, offset_of!(Shared, available), offset_of!(Shared, used)];
        let parts = offsets.map(|offset| shared as u64 + offset as u64);
        Self {
            shared,
            doorbell: transport.enable_queue(index, fit(SIZE), parts),
            index,
            submitted: 0,
        }
    }

    /// Whether the device has handed back the last request.
    pub fn is_idle(&self) -> bool {
        // SAFETY: the page is this queue's for good. The device writes the field at any time.
        let used = unsafe { (&raw const (*self.shared).used.index).read_volatile() };
        fence(SeqCst);
        used == self.submitted
    }

    /// Hands a request to the device. The queue must be idle.
    pub fn submit(&mut self, buffers: &[Buffer]) {
        for (position, mut buffer) in buffers.iter().copied().enumerate() {
            if position + 1 < buffers.len() {
                buffer.flags |= HAS_NEXT;
                buffer.next = fit(position + 1);
            }
            // SAFETY: the page is this queue's, and an idle device reads no descriptors.
            unsafe { (*self.shared).descriptors[position] = buffer };
        }
        self.submitted = self.submitted.wrapping_add(1);
        fence(SeqCst);
        // SAFETY: the page is this queue's, and the device only reads this field.
        unsafe { (&raw mut (*self.shared).available.index).write_volatile(self.submitted) };
        fence(SeqCst);
        self.doorbell.ring(self.index);
    }

    /// Hands a request to the device, and waits until it is done.
    pub fn request(&mut self, buffers: &[Buffer]) {
        self.submit(buffers);
        while !self.is_idle() {
            core::hint::spin_loop();
        }
    }
}
