//! What two daemons say to each other.

use std::time::Duration;

use bellows_api::{Labels, NewVm, Size};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::snapshots::manifest::Home;
use crate::state::OwnDisk;

/// After this long without a word, either side takes the other for gone.
pub const SILENCE: Duration = Duration::from_secs(20);

/// A VM that another daemon wants to send.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewArrival {
    /// What it is started from.
    pub definition: NewVm,
    /// Its labels.
    pub labels: Labels,
    /// Where its DRAM comes from there.
    pub home: Home,
    /// DRAM to buy instead.
    pub dram: Option<Size>,
    /// A block to join instead.
    pub block: Option<String>,
    /// The disks that are deleted with it.
    pub own_disks: Vec<OwnDisk>,
}

/// The DRAM is booked.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Ticket {
    /// The arrival's name in the routes that follow.
    pub ticket: String,
}

/// What has passed of a snapshot. Both sides count it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Receipt {
    /// Its length.
    pub bytes: u64,
    /// Its checksum.
    pub crc32: u32,
}

impl Receipt {
    pub fn add(&mut self, bytes: &[u8]) {
        let mut hasher = crc32fast::Hasher::new_with_initial(self.crc32);
        hasher.update(bytes);
        self.crc32 = hasher.finalize();
        self.bytes += bytes.len() as u64;
    }
}

/// The answer to a commit, which is the same however often it is asked for.
pub enum Verdict {
    /// The VM is the destination's now.
    Arrived,
    /// It has not run there, and never will.
    Refused(String),
}
