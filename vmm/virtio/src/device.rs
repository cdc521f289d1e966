//! What the transport asks of a device.

use std::io;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::time::Instant;

use nix::poll::PollFlags;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;

use crate::queue::Queue;
use crate::signals::Signals;

/// Any of this crate's devices, each of which converts into it.
pub struct Device(pub(crate) Box<dyn Backend>);

impl<B: Backend> From<B> for Device {
    fn from(backend: B) -> Self {
        Self(Box::new(backend))
    }
}

/// The half of a device that runs on its thread.
pub(crate) trait Backend: Send + 'static {
    /// Called once, before the thread starts.
    fn attach(&mut self, memory: &GuestMemoryMmap, signals: &Arc<Signals>) -> Profile;

    /// A driver has started. Requests held for an earlier one must be forgotten.
    fn activate(&mut self, _features: Features) {}

    /// Works on each queue until it yields nothing or the returned [`Wait`] covers it.
    /// An error makes the device need a reset.
    ///
    /// Requests are completed in the order of their queue. A restored device relies on that to be
    /// given again what the saved one held.
    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> io::Result<Wait>;

    /// The file that [`Wait::events`] refers to.
    fn file(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// The half of a device that its driver sees in the registers.
pub(crate) struct Profile {
    pub name: &'static str,
    pub id: u32,
    pub features: Features,
    pub queues: usize,
    pub config: Box<dyn Config>,
}

/// A configuration space. It is used from vCPU threads and never waits for the device's.
pub(crate) trait Config: Send + Sync {
    fn bytes(&self) -> Vec<u8>;
    fn write(&self, _offset: u64, _data: &[u8]) {}
    fn reset(&self) {}
    /// Takes back what has changed since the start, from the [`Self::bytes`] of a saved device.
    fn restore(&self, _bytes: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

impl Config for Vec<u8> {
    fn bytes(&self) -> Vec<u8> {
        self.clone()
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Features(pub u64);

impl Features {
    pub fn of(bits: &[u32]) -> Self {
        Self(bits.iter().fold(0, |all, bit| all | 1 << bit))
    }

    pub fn has(self, bit: u32) -> bool {
        self.0 & 1 << bit != 0
    }
}

/// What should wake a device, besides its driver.
#[derive(Clone, Copy)]
pub(crate) struct Wait {
    pub events: PollFlags,
    pub until: Option<Instant>,
}

impl Wait {
    pub const NOTHING: Self = Self::file(PollFlags::empty());

    pub const fn file(events: PollFlags) -> Self {
        Self {
            events,
            until: None,
        }
    }
}
