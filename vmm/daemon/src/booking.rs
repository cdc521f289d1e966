//! What a start is given: a new VM's place on the books, and any snapshot that it goes on from.

use std::sync::Arc;

use bellows_runtime::{Kinship, Snapshot};

use crate::serial::{Serial, Writer};
use crate::transfers::Claim;

/// A new VM's name and DRAM. It is to be started, or else released.
pub struct Booking {
    pub name: String,
    pub block: String,
    /// The size of the block that was made for it, if one was.
    pub bought_bytes: Option<u64>,
    pub serial: Arc<Serial>,
    pub output: Writer,
}

/// What a VM goes on from, instead of booting. It is then held until it is let go.
pub struct Resumption {
    pub snapshot: Arc<Snapshot>,
    pub kinship: Kinship,
    /// Its operator had paused it.
    pub paused: bool,
    /// That of the migration which brings it.
    pub ticket: Option<String>,
    pub claim: Claim,
}
