//! What a device is saved as. Its fields' names are part of the VMM's stored format.

use serde::{Deserialize, Serialize};

use crate::device::Features;
use crate::queue::Layout;

/// All that a device knows and guest RAM does not. It holds nothing of the host's.
#[derive(Clone, Serialize, Deserialize)]
pub struct MmioState {
    pub(crate) id: u32,
    pub(crate) registers: Registers,
    pub(crate) config: Vec<u8>,
    pub(crate) config_generation: u32,
    pub(crate) causes: u32,
    pub(crate) needs_reset: bool,
    /// The queues of a device at work, each with its position. A driver may have changed their
    /// registers since it started them.
    pub(crate) live_queues: Option<Vec<(Layout, u16)>>,
}

/// What the driver has written.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Registers {
    pub status: u32,
    pub offered_select: u32,
    pub accepted_select: u32,
    pub accepted: Features,
    pub queue_select: u32,
    pub queues: Vec<Layout>,
}

impl Registers {
    pub fn new(queues: usize) -> Self {
        Self {
            queues: vec![Layout::default(); queues],
            ..Self::default()
        }
    }

    pub fn queue(&mut self) -> Option<&mut Layout> {
        self.queues.get_mut(self.queue_select as usize)
    }
}
