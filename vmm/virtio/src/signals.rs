//! State that vCPU threads and a device's thread share without a lock.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};

use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_INT_CONFIG, VIRTIO_MMIO_INT_VRING};
use vmm_sys_util::eventfd::EventFd;

pub(crate) struct Signals {
    interrupt: EventFd,
    /// The interrupt status register.
    pub causes: AtomicU32,
    pub config_generation: AtomicU32,
    /// Set from `DRIVER_OK` until a reset or a failure.
    pub live: AtomicBool,
    pub needs_reset: AtomicBool,
    pub paused: AtomicBool,
    pub stopped: AtomicBool,
}

impl Signals {
    pub fn new(interrupt: EventFd) -> Self {
        Self {
            interrupt,
            causes: 0.into(),
            config_generation: 0.into(),
            live: false.into(),
            needs_reset: false.into(),
            paused: false.into(),
            stopped: false.into(),
        }
    }

    /// Whether the device may begin another request.
    pub fn may_run(&self) -> bool {
        self.live.load(SeqCst) && !self.paused.load(SeqCst) && !self.stopped.load(SeqCst)
    }

    pub fn buffer_used(&self) {
        self.raise(VIRTIO_MMIO_INT_VRING);
    }

    pub fn config_changed(&self) {
        self.config_generation.fetch_add(1, SeqCst);
        if self.live.load(SeqCst) {
            self.raise(VIRTIO_MMIO_INT_CONFIG);
        }
    }

    /// Halts the device until its driver resets it.
    pub fn fail(&self) {
        self.live.store(false, SeqCst);
        self.needs_reset.store(true, SeqCst);
        self.raise(VIRTIO_MMIO_INT_CONFIG);
    }

    /// Sends another edge if the driver has yet to acknowledge a cause.
    pub fn repeat(&self) {
        if self.causes.load(SeqCst) != 0 {
            self.raise(0);
        }
    }

    fn raise(&self, cause: u32) {
        self.causes.fetch_or(cause, SeqCst);
        // This fails only when the counter is full, and then an edge is already pending.
        let _ = self.interrupt.write(1);
    }
}
