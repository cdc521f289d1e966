//! Moves a running VM between two daemons that see the same disks.
//!
//! Only a commit lets the destination run the VM, and the source sends none before its record says
//! that the VM is handed over. Only the destination's word that it never will run the VM, or the
//! operator's, takes that mark off. So the two never run it at once.

mod address;
mod arrival;
mod departure;
mod expected;
mod peer;
mod protocol;
mod trust;
mod upload;

pub use expected::Arrivals;
pub use peer::{Credentials, Peer};
pub use protocol::{NewArrival, Receipt, SILENCE, Ticket, Verdict};
