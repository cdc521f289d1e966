//! The entropy device.

use std::io;
use std::sync::Arc;

use rustix::rand::{GetRandomFlags, getrandom};
use virtio_bindings::virtio_ids::VIRTIO_ID_RNG;
use vm_memory::GuestMemoryMmap;

use crate::buffer::Buffer;
use crate::device::{Backend, Features, Profile, Wait};
use crate::queue::Queue;
use crate::signals::Signals;
use crate::warn::warn;

/// Gives the guest random bytes from the host's kernel.
#[derive(Default)]
pub struct Rng(());

impl Rng {
    /// Creates the device.
    pub fn new() -> Self {
        Self(())
    }
}

impl Backend for Rng {
    fn attach(&mut self, _: &GuestMemoryMmap, _: &Arc<Signals>) -> Profile {
        Profile {
            name: "rng",
            id: VIRTIO_ID_RNG,
            features: Features::default(),
            queues: 1,
            config: Box::new(Vec::new()),
        }
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> io::Result<Wait> {
        while let Some(request) = queues[0].pop()? {
            let written = fill(request.writable, memory).inspect_err(|error| warn("rng", error));
            queues[0].complete(request.head, written.unwrap_or(0))?;
        }
        Ok(Wait::NOTHING)
    }
}

fn fill(mut buffer: Buffer, memory: &GuestMemoryMmap) -> io::Result<usize> {
    // No signal interrupts a `getrandom` of up to 256 bytes.
    let mut bytes = [0u8; 256];
    let len = buffer.len().min(bytes.len());
    let got = getrandom(&mut bytes[..len], GetRandomFlags::empty())?;
    buffer.put(memory, &bytes[..got])?;
    Ok(got)
}
