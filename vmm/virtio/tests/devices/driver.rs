//! A guest's side of a device, working only through registers and RAM.

#![expect(
    clippy::cast_possible_truncation,
    reason = "its RAM and rings are small, and registers take half a word each"
)]

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::sleep;
use std::time::{Duration, Instant};

use bellows_virtio::{Device, Mmio, MmioState};
use nix::sys::memfd::{MFdFlags, memfd_create};
use virtio_bindings::virtio_mmio::*;
use vm_memory::{Bytes, FileOffset, GuestAddress, GuestMemoryMmap};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

/// RAM is two regions of this size, at zero and at `HIGH`, back to back in one file.
pub const REGION: u64 = 4 << 20;
pub const HIGH: u64 = 4 << 30;
/// The rings lie below this address.
pub const DATA: u64 = 1 << 20;
pub const SIZE: u16 = 256;
pub const NEXT: u16 = 1;
pub const WRITE: u16 = 2;
pub const INDIRECT: u16 = 4;
pub const NEEDS_RESET: u32 = 0x40;

/// An address, a length and flags.
pub type Part = (u64, u32, u16);

pub struct Driver {
    pub mmio: Mmio,
    pub ram: File,
    pub interrupt: EventFd,
    pub thread: PathBuf,
    memory: GuestMemoryMmap,
    offered: [u16; 4],
    seen: [u16; 4],
}

/// The addresses of a queue's descriptor table, available ring and used ring.
pub fn rings(queue: usize) -> [u64; 3] {
    [0x1000, 0x2000, 0x3000].map(|offset| queue as u64 * 0x4000 + offset)
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        sleep(Duration::from_micros(200));
    }
}

impl Driver {
    /// Starts a device, and accepts all its features.
    pub fn new(device: impl Into<Device>) -> Self {
        let ram = File::from(memfd_create("ram", MFdFlags::MFD_CLOEXEC).unwrap());
        ram.set_len(2 * REGION).unwrap();
        let regions = [(0, 0), (HIGH, REGION)].map(|(address, offset)| {
            let file = FileOffset::new(ram.try_clone().unwrap(), offset);
            (GuestAddress(address), REGION as usize, Some(file))
        });
        let memory = GuestMemoryMmap::from_ranges_with_files(regions).unwrap();
        let (mmio, interrupt, thread) = start(device, &memory);
        let mut driver = Self {
            mmio,
            ram,
            interrupt,
            thread,
            memory,
            offered: [0; 4],
            seen: [0; 4],
        };
        driver.restart(0);
        driver
    }

    /// Puts a new device with `state` in the old one's place, over the same RAM.
    pub fn replace(&mut self, device: impl Into<Device>, state: &MmioState) -> std::io::Result<()> {
        (self.mmio, self.interrupt, self.thread) = start(device, &self.memory);
        self.mmio.restore(state)
    }

    pub fn get(&self, register: u32) -> u32 {
        let mut bytes = [0; 4];
        self.mmio.read(register.into(), &mut bytes);
        u32::from_le_bytes(bytes)
    }

    pub fn set(&self, register: u32, value: u32) {
        self.mmio.write(register.into(), &value.to_le_bytes());
    }

    /// Resets the device and sets it up, short of `DRIVER_OK`, without the `refused` feature bits.
    pub fn prepare(&mut self, refused: u64) {
        self.set(VIRTIO_MMIO_STATUS, 0);
        self.poke(0, &[0; 0x10000]);
        (self.offered, self.seen) = ([0; 4], [0; 4]);
        self.set(VIRTIO_MMIO_STATUS, 3);
        for half in 0..2 {
            self.set(VIRTIO_MMIO_DEVICE_FEATURES_SEL, half);
            self.set(VIRTIO_MMIO_DRIVER_FEATURES_SEL, half);
            let offered = self.get(VIRTIO_MMIO_DEVICE_FEATURES);
            self.set(
                VIRTIO_MMIO_DRIVER_FEATURES,
                offered & !(refused >> (32 * half)) as u32,
            );
        }
        self.set(VIRTIO_MMIO_STATUS, 11);
        for queue in (0..self.mmio.queue_events().len()).rev() {
            let [descriptors, available, used] = rings(queue);
            self.set(VIRTIO_MMIO_QUEUE_SEL, queue as u32);
            assert_eq!(self.get(VIRTIO_MMIO_QUEUE_READY), 0);
            self.set(VIRTIO_MMIO_QUEUE_NUM, self.get(VIRTIO_MMIO_QUEUE_NUM_MAX));
            self.set(VIRTIO_MMIO_QUEUE_DESC_LOW, descriptors as u32);
            self.set(VIRTIO_MMIO_QUEUE_AVAIL_LOW, available as u32);
            self.set(VIRTIO_MMIO_QUEUE_USED_LOW, used as u32);
            self.set(VIRTIO_MMIO_QUEUE_READY, 1);
        }
    }

    pub fn restart(&mut self, refused: u64) {
        self.prepare(refused);
        self.set(VIRTIO_MMIO_STATUS, 15);
        assert_eq!(self.get(VIRTIO_MMIO_STATUS), 15);
    }

    pub fn needs_reset(&self) -> bool {
        self.get(VIRTIO_MMIO_STATUS) & NEEDS_RESET != 0
    }

    pub fn poke(&self, address: u64, bytes: &[u8]) {
        self.memory
            .write_slice(bytes, GuestAddress(address))
            .unwrap();
    }

    pub fn peek(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.memory
            .read_slice(&mut bytes, GuestAddress(address))
            .unwrap();
        bytes
    }

    pub fn describe(&self, table: u64, index: u16, (address, len, flags): Part, next: u16) {
        let fields = [
            &address.to_le_bytes()[..],
            &len.to_le_bytes(),
            &flags.to_le_bytes(),
            &next.to_le_bytes(),
        ];
        self.poke(table + u64::from(index) * 16, &fields.concat());
    }

    pub fn chain(&self, table: u64, parts: &[Part]) {
        for (index, &(address, len, flags)) in (0..).zip(parts) {
            let more = if usize::from(index) + 1 < parts.len() {
                NEXT
            } else {
                0
            };
            self.describe(table, index, (address, len, flags | more), index + 1);
        }
    }

    /// Makes a chain available. Like Linux, it notifies only if the device asked for that.
    pub fn offer(&mut self, queue: usize, head: u16) {
        let [_, available, used] = rings(queue);
        let index = self.offered[queue];
        self.poke(
            available + 4 + u64::from(index % SIZE) * 2,
            &head.to_le_bytes(),
        );
        self.offered[queue] = index.wrapping_add(1);
        self.store(available + 2, self.offered[queue]);
        if self.load(used + 4 + u64::from(SIZE) * 8) == index {
            self.mmio.queue_events()[queue].write(1).unwrap();
        }
    }

    pub fn submit(&mut self, queue: usize, parts: &[Part]) {
        self.chain(rings(queue)[0], parts);
        self.offer(queue, 0);
    }

    pub fn has_used(&self, queue: usize) -> bool {
        self.load(rings(queue)[2] + 2) != self.seen[queue]
    }

    /// Waits for the next used chain, and returns the length written to it.
    pub fn used(&mut self, queue: usize) -> u32 {
        eventually("a used buffer", || self.has_used(queue));
        let [_, available, used] = rings(queue);
        let entry = used + 4 + u64::from(self.seen[queue] % SIZE) * 8;
        self.seen[queue] = self.seen[queue].wrapping_add(1);
        let len = self.memory.read_obj(GuestAddress(entry + 4)).unwrap();
        self.store(available + 4 + u64::from(SIZE) * 2, self.seen[queue]);
        len
    }

    pub fn request(&mut self, queue: usize, parts: &[Part]) -> u32 {
        self.submit(queue, parts);
        self.used(queue)
    }

    /// Waits until the device's thread is seen asleep many times in a row.
    pub fn assert_sleeps(&self) {
        self.wait_for_sleep(50);
    }

    pub fn wait_for_sleep(&self, times: u32) {
        let mut streak = 0;
        eventually("the device to sleep", || {
            let status = fs::read_to_string(self.thread.join("status")).unwrap();
            streak = if status.contains("State:\tS") {
                streak + 1
            } else {
                0
            };
            streak == times
        });
    }

    fn load(&self, address: u64) -> u16 {
        self.memory.load(GuestAddress(address), SeqCst).unwrap()
    }

    fn store(&self, address: u64, value: u16) {
        self.memory
            .store(value, GuestAddress(address), SeqCst)
            .unwrap();
    }
}

/// Also returns the device's interrupt and its thread's `/proc` entry.
fn start(device: impl Into<Device>, memory: &GuestMemoryMmap) -> (Mmio, EventFd, PathBuf) {
    let interrupt = EventFd::new(EFD_NONBLOCK).unwrap();
    // Devices start one at a time, so that the new thread can be told from other tests'.
    static STARTING: Mutex<()> = Mutex::new(());
    let _starting = STARTING.lock().unwrap();
    let others = device_threads();
    let mmio = Mmio::start(device, memory.clone(), interrupt.try_clone().unwrap()).unwrap();
    let mut thread = None;
    eventually("the device's thread", || {
        thread = device_threads().difference(&others).next().cloned();
        thread.is_some()
    });
    (mmio, interrupt, thread.unwrap())
}

/// The `/proc` entries of this process's device threads.
fn device_threads() -> HashSet<PathBuf> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    tasks
        .map(|task| task.path())
        .filter(|task| {
            fs::read_to_string(task.join("comm")).is_ok_and(|name| name.starts_with("virtio-"))
        })
        .collect()
}
