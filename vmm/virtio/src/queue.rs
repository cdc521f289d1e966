//! A virtqueue as a source of requests.

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use virtio_queue::{DescriptorChain, QueueOwnedT, QueueT};
use vm_memory::{GuestAddress, GuestMemoryMmap};

use crate::buffer::{Buffer, Span};
use crate::signals::Signals;
use crate::warn::warn;

/// The most entries in a queue, and the most descriptors in a chain.
pub(crate) const MAX_SIZE: u16 = 256;

/// Requests taken from one queue before the others get their turn.
const TURN: u16 = 64;

/// A queue's registers, as the driver wrote them.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Layout {
    pub ready: bool,
    pub size: u32,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// A descriptor chain. A malformed one has empty buffers, so that it fails as too short.
#[derive(Default)]
pub(crate) struct Request {
    pub head: u16,
    pub readable: Buffer,
    pub writable: Buffer,
}

impl Request {
    /// Unlike `virtio_queue::Reader`, this notices a chain that loops or is cut short.
    fn parse(chain: DescriptorChain<&GuestMemoryMmap>) -> Self {
        let head = chain.head_index();
        let mut request = Self {
            head,
            ..Self::default()
        };
        for descriptor in chain.take(MAX_SIZE.into()) {
            let span = Span {
                start: descriptor.addr().0,
                len: descriptor.len() as usize,
            };
            if descriptor.is_write_only() {
                request.writable.push(span);
            } else if request.writable.is_empty() {
                request.readable.push(span);
            } else {
                break;
            }
            if !descriptor.has_next() {
                return request;
            }
        }
        warn("malformed chain at descriptor", head);
        Self {
            head,
            ..Self::default()
        }
    }
}

pub(crate) struct Queue {
    layout: Layout,
    ring: virtio_queue::Queue,
    memory: GuestMemoryMmap,
    signals: Arc<Signals>,
    taken: u16,
}

impl Queue {
    /// Checks a layout. A queue that is not ready is valid, and always empty.
    pub fn new(layout: Layout, memory: GuestMemoryMmap, signals: Arc<Signals>) -> io::Result<Self> {
        let ring = || {
            let mut ring = virtio_queue::Queue::new(MAX_SIZE).ok()?;
            if layout.ready {
                ring.try_set_size(layout.size.try_into().ok()?).ok()?;
                ring.try_set_desc_table_address(GuestAddress(layout.descriptors))
                    .ok()?;
                ring.try_set_avail_ring_address(GuestAddress(layout.available))
                    .ok()?;
                ring.try_set_used_ring_address(GuestAddress(layout.used))
                    .ok()?;
                ring.set_ready(true);
            }
            (!layout.ready || ring.is_valid(&memory)).then_some(ring)
        };
        let Some(ring) = ring() else {
            return Err(io::Error::other(format!(
                "a queue cannot have {} entries with its rings at {:#x}, {:#x} and {:#x}",
                layout.size, layout.descriptors, layout.available, layout.used
            )));
        };
        Ok(Self {
            layout,
            ring,
            memory,
            signals,
            taken: 0,
        })
    }

    pub fn set_event_index(&mut self, enabled: bool) {
        self.ring.set_event_idx(enabled);
    }

    /// The layout, and the position of the first request that has not been completed.
    pub fn save(&self) -> (Layout, u16) {
        (self.layout, self.ring.next_used())
    }

    /// Any position is safe: one that does not fit the ring fails as a driver's wrong index does.
    pub fn set_position(&mut self, position: u16) {
        self.ring.set_next_avail(position);
        self.ring.set_next_used(position);
    }

    /// The next request. After `None`, the device is served again when there is more to do.
    pub fn pop(&mut self) -> io::Result<Option<Request>> {
        if !self.ring.ready() || self.taken == TURN || !self.signals.may_run() {
            return Ok(None);
        }
        let mut request = self.next()?;
        // Look again after asking to be notified, or a request added in between would be missed.
        if request.is_none()
            && self
                .ring
                .enable_notification(&self.memory)
                .map_err(io::Error::other)?
        {
            request = self.next()?;
        }
        self.taken += u16::from(request.is_some());
        Ok(request)
    }

    /// Undoes the last successful [`Self::pop`].
    pub fn put_back(&mut self) {
        self.ring.go_to_previous_position();
        self.taken -= 1;
    }

    /// Returns a chain to the driver, with `written` bytes filled in.
    pub fn complete(&mut self, head: u16, written: usize) -> io::Result<()> {
        let written = u32::try_from(written).map_err(io::Error::other)?;
        self.ring
            .add_used(&self.memory, head, written)
            .map_err(io::Error::other)?;
        if self
            .ring
            .needs_notification(&self.memory)
            .map_err(io::Error::other)?
        {
            self.signals.buffer_used();
        }
        Ok(())
    }

    /// Starts a new turn, and says whether the last one may have left requests behind.
    pub fn next_turn(&mut self) -> bool {
        std::mem::take(&mut self.taken) == TURN
    }

    fn next(&mut self) -> io::Result<Option<Request>> {
        let mut chains = self.ring.iter(&self.memory).map_err(io::Error::other)?;
        Ok(chains.next().map(Request::parse))
    }
}
