//! The register window of one device.

use std::io;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::device::{Device, Features, Profile};
use crate::queue::{Layout, MAX_SIZE, Queue};
use crate::signals::Signals;
use crate::state::{MmioState, Registers};
use crate::to_usize;
use crate::worker::{Activation, Worker, lock};

/// The size of a device's register window.
pub const WINDOW_BYTES: u64 = 0x1000;

/// Where in the window a driver writes the 32-bit index of a queue that has work.
pub const NOTIFY_OFFSET: u64 = VIRTIO_MMIO_QUEUE_NOTIFY as u64;

const CONFIG_OFFSET: u64 = VIRTIO_MMIO_CONFIG as u64;
/// The bits of the status register that a driver can set.
const DRIVER_STATUS: u32 = 0xff & !NEEDS_RESET;

/// A running device. Dropping it waits for the request in progress and ends its thread.
pub struct Mmio {
    profile: Profile,
    registers: Mutex<Registers>,
    worker: Arc<Worker>,
    thread: Option<JoinHandle<()>>,
}

impl Mmio {
    /// Runs `device` on a new thread. Each write to `interrupt` is one edge.
    pub fn start(
        device: impl Into<Device>,
        memory: GuestMemoryMmap,
        interrupt: EventFd,
    ) -> io::Result<Self> {
        let Device(mut device) = device.into();
        let signals = Arc::new(Signals::new(interrupt));
        let mut profile = device.attach(&memory, &signals);
        profile.features.0 |= Features::of(&[
            VIRTIO_F_VERSION_1,
            VIRTIO_RING_F_EVENT_IDX,
            VIRTIO_RING_F_INDIRECT_DESC,
        ])
        .0;
        let events = (0..profile.queues).map(|_| EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC));
        let worker = Arc::new(Worker {
            name: profile.name,
            memory,
            signals,
            events: events.collect::<io::Result<_>>()?,
            activation: Mutex::new(None),
        });
        let thread = thread::Builder::new()
            .name(format!("virtio-{}", profile.name))
            .spawn({
                let worker = Arc::clone(&worker);
                move || worker.run(device.as_mut())
            })?;
        Ok(Self {
            registers: Mutex::new(Registers::new(profile.queues)),
            profile,
            worker,
            thread: Some(thread),
        })
    }

    /// One event for each queue, to be signalled when its index is written at [`NOTIFY_OFFSET`].
    pub fn queue_events(&self) -> &[EventFd] {
        &self.worker.events
    }

    /// Stops or resumes taking requests, without waiting for the one in progress.
    pub fn set_paused(&self, paused: bool) {
        self.worker.signals.paused.store(paused, SeqCst);
        self.worker.wake();
    }

    /// Pauses the device, waits for the request in progress, and returns the device's state.
    ///
    /// Until [`Self::set_paused`] resumes it, the device uses neither guest RAM nor its file. No
    /// vCPU may be running.
    pub fn save(&self) -> MmioState {
        self.set_paused(true);
        let signals = &self.worker.signals;
        let registers = lock(&self.registers);
        let activation = lock(&self.worker.activation);
        let live = activation.as_ref().filter(|_| signals.live.load(SeqCst));
        MmioState {
            id: self.profile.id,
            registers: registers.clone(),
            config: self.profile.config.bytes(),
            config_generation: signals.config_generation.load(SeqCst),
            causes: signals.causes.load(SeqCst),
            needs_reset: signals.needs_reset.load(SeqCst),
            live_queues: live.map(|it| it.queues.iter().map(Queue::save).collect()),
        }
    }

    /// Pauses a device that has just started and gives it `state`, without touching guest RAM.
    /// A state that no driver could have brought about is refused.
    ///
    /// Once resumed, the device looks at every queue. It starts over on a request that the saved
    /// one had taken and not completed.
    pub fn restore(&self, state: &MmioState) -> io::Result<()> {
        self.set_paused(true);
        self.take_state(state).map_err(|error| {
            io::Error::other(format!("the {} device's state: {error}", self.profile.name))
        })
    }

    /// Interrupts again if the driver has yet to acknowledge the last time. Call it once the
    /// interrupt controller is restored, since an edge may have been on its way there at the save.
    pub fn repeat_interrupt(&self) {
        self.worker.signals.repeat();
    }

    fn take_state(&self, state: &MmioState) -> io::Result<()> {
        let (saved, signals) = (&state.registers, &self.worker.signals);
        let mut queue_counts = (state.live_queues.iter().map(Vec::len)).chain([saved.queues.len()]);
        let works = saved.status & DRIVER_OK != 0 && !state.needs_reset;
        let refuse = |cause: String| Err(io::Error::other(cause));
        if state.id != self.profile.id {
            return refuse(format!("it is of a device of type {}", state.id));
        } else if let Some(count) = queue_counts.find(|&count| count != self.profile.queues) {
            return refuse(format!("it has {count} queues"));
        } else if saved.status & !DRIVER_STATUS != 0 || works != state.live_queues.is_some() {
            return refuse(format!("status {:#x} does not fit it", saved.status));
        } else if saved.status & FEATURES_OK != 0 && !self.can_agree(saved.accepted) {
            return refuse(format!("features {:#x} are not offered", saved.accepted.0));
        }
        let mut registers = lock(&self.registers);
        if let Some(queues) = &state.live_queues {
            self.activate(saved, queues.iter().copied())?;
        }
        *registers = saved.clone();
        let causes = state.causes & (VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG);
        signals.causes.store(causes, SeqCst);
        signals.needs_reset.store(state.needs_reset, SeqCst);
        (signals.config_generation).store(state.config_generation, SeqCst);
        self.profile.config.restore(&state.config)
    }

    /// Serves a guest's read at `offset` in the window. What is not defined reads as zero.
    pub fn read(&self, offset: u64, data: &mut [u8]) {
        data.fill(0);
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            let config = self.profile.config.bytes();
            let config = config.get(to_usize(offset)..).unwrap_or_default();
            let len = config.len().min(data.len());
            data[..len].copy_from_slice(&config[..len]);
        } else if let (Ok(register), 4) = (offset.try_into(), data.len()) {
            data.copy_from_slice(&self.read_register(register).to_le_bytes());
        }
    }

    /// Serves a guest's write at `offset` in the window. What is not defined is ignored.
    ///
    /// A reset waits for the request in progress, because the driver then frees its buffers.
    pub fn write(&self, offset: u64, data: &[u8]) {
        if let Some(offset) = offset.checked_sub(CONFIG_OFFSET) {
            self.profile.config.write(offset, data);
        } else if let (Ok(register), Ok(value)) = (offset.try_into(), data.try_into()) {
            self.write_register(register, u32::from_le_bytes(value));
        }
    }

    fn read_register(&self, register: u32) -> u32 {
        let signals = &self.worker.signals;
        let registers = || lock(&self.registers);
        match register {
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.profile.id,
            VIRTIO_MMIO_VENDOR_ID => u32::from_le_bytes(*b"BLWS"),
            VIRTIO_MMIO_DEVICE_FEATURES => match registers().offered_select {
                0 => (self.profile.features.0 & 0xffff_ffff) as u32,
                1 => (self.profile.features.0 >> 32) as u32,
                _ => 0,
            },
            VIRTIO_MMIO_QUEUE_NUM_MAX => registers().queue().map_or(0, |_| MAX_SIZE.into()),
            VIRTIO_MMIO_QUEUE_READY => registers().queue().map_or(0, |queue| queue.ready.into()),
            VIRTIO_MMIO_INTERRUPT_STATUS => signals.causes.load(SeqCst),
            VIRTIO_MMIO_STATUS if signals.needs_reset.load(SeqCst) => {
                registers().status | NEEDS_RESET
            }
            VIRTIO_MMIO_STATUS => registers().status,
            // A length of all ones says that there is no shared memory region.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            VIRTIO_MMIO_CONFIG_GENERATION => signals.config_generation.load(SeqCst),
            _ => 0,
        }
    }

    fn write_register(&self, register: u32, value: u32) {
        let registers = || lock(&self.registers);
        match register {
            VIRTIO_MMIO_QUEUE_NOTIFY => self.worker.wake(),
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.worker.signals.causes.fetch_and(!value, SeqCst);
            }
            VIRTIO_MMIO_DEVICE_FEATURES_SEL => registers().offered_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES_SEL => registers().accepted_select = value,
            VIRTIO_MMIO_DRIVER_FEATURES => {
                let mut registers = registers();
                match registers.accepted_select {
                    _ if registers.status & FEATURES_OK != 0 => {}
                    0 => set_low(&mut registers.accepted.0, value),
                    1 => set_high(&mut registers.accepted.0, value),
                    _ => {}
                }
            }
            VIRTIO_MMIO_QUEUE_SEL => registers().queue_select = value,
            VIRTIO_MMIO_STATUS if value == 0 => self.reset(&mut registers()),
            VIRTIO_MMIO_STATUS => self.add_status(&mut registers(), value),
            _ => {
                if let Some(queue) = registers().queue() {
                    write_queue_register(queue, register, value);
                }
            }
        }
    }

    /// Only a reset clears status bits, so a device is activated at most once between resets.
    fn add_status(&self, registers: &mut Registers, value: u32) {
        let mut added = value & DRIVER_STATUS & !registers.status;
        if !self.can_agree(registers.accepted) {
            added &= !FEATURES_OK;
        }
        registers.status |= added;
        let queues = registers.queues.iter().map(|&layout| (layout, 0));
        if added & DRIVER_OK != 0
            && let Err(error) = self.activate(registers, queues)
        {
            self.worker.fail(&error);
        }
    }

    fn can_agree(&self, accepted: Features) -> bool {
        accepted.0 & !self.profile.features.0 == 0 && accepted.has(VIRTIO_F_VERSION_1)
    }

    /// Starts each queue at its position.
    fn activate(
        &self,
        registers: &Registers,
        starts: impl Iterator<Item = (Layout, u16)>,
    ) -> io::Result<()> {
        let (worker, features) = (&self.worker, registers.accepted);
        if registers.status & FEATURES_OK == 0 {
            return Err(io::Error::other(format!(
                "features {:#x} were not agreed",
                features.0
            )));
        }
        let mut queues = Vec::new();
        for (layout, position) in starts {
            let mut queue = Queue::new(layout, worker.memory.clone(), Arc::clone(&worker.signals))?;
            queue.set_event_index(features.has(VIRTIO_RING_F_EVENT_IDX));
            queue.set_position(position);
            queues.push(queue);
        }
        *lock(&worker.activation) = Some(Activation {
            features: Some(features),
            queues,
        });
        worker.signals.live.store(true, SeqCst);
        worker.wake();
        Ok(())
    }

    fn reset(&self, registers: &mut Registers) {
        let signals = &self.worker.signals;
        signals.live.store(false, SeqCst);
        *lock(&self.worker.activation) = None;
        signals.needs_reset.store(false, SeqCst);
        signals.causes.store(0, SeqCst);
        self.profile.config.reset();
        *registers = Registers::new(self.profile.queues);
    }
}

impl Drop for Mmio {
    fn drop(&mut self) {
        self.worker.signals.stopped.store(true, SeqCst);
        self.worker.wake();
        if let Some(thread) = self.thread.take() {
            // A panic has been reported by its own thread.
            let _ = thread.join();
        }
    }
}

fn write_queue_register(queue: &mut Layout, register: u32, value: u32) {
    match register {
        VIRTIO_MMIO_QUEUE_NUM => queue.size = value,
        VIRTIO_MMIO_QUEUE_READY => queue.ready = value == 1,
        VIRTIO_MMIO_QUEUE_DESC_LOW => set_low(&mut queue.descriptors, value),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => set_high(&mut queue.descriptors, value),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => set_low(&mut queue.available, value),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => set_high(&mut queue.available, value),
        VIRTIO_MMIO_QUEUE_USED_LOW => set_low(&mut queue.used, value),
        VIRTIO_MMIO_QUEUE_USED_HIGH => set_high(&mut queue.used, value),
        _ => {}
    }
}

fn set_low(word: &mut u64, value: u32) {
    *word = (*word & !0xffff_ffff) | u64::from(value);
}

fn set_high(word: &mut u64, value: u32) {
    *word = (*word & 0xffff_ffff) | (u64::from(value) << 32);
}
