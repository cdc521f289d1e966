//! The VMs that other daemons have announced, by ticket.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use bellows_api::NewVm;
use parking_lot::Mutex;

use crate::booking::Booking;
use crate::snapshots::files::NewFile;
use crate::snapshots::source::Opened;
use crate::state::OwnDisk;
use crate::transfers::Claim;

pub struct Arrival {
    pub request: NewVm,
    pub own_disks: Vec<OwnDisk>,
    pub booking: Booking,
    pub claim: Claim,
    pub heard_at: Instant,
    pub received: Option<(Opened, NewFile)>,
}

/// A request keeps it locked while it works. It is empty once the arrival is decided.
pub type Slot = Arc<Mutex<Option<Arrival>>>;

#[derive(Default)]
pub struct Arrivals(Mutex<HashMap<String, Slot>>);

impl Arrivals {
    pub fn add(&self, ticket: String, arrival: Arrival) {
        (self.0.lock()).insert(ticket, Arc::new(Mutex::new(Some(arrival))));
    }

    pub fn find(&self, ticket: &str) -> Option<Slot> {
        self.0.lock().get(ticket).cloned()
    }

    /// Takes out those that are due, unless a request is at work on them.
    pub fn take_idle(&self, is_due: impl Fn(&Arrival) -> bool) -> Vec<Arrival> {
        let mut taken = Vec::new();
        self.0.lock().retain(|_, slot| {
            slot.try_lock().is_none_or(|mut slot| {
                taken.extend(slot.take_if(|arrival| is_due(arrival)));
                slot.is_some()
            })
        });
        taken
    }
}
