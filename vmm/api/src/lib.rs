//! What Bellows says to the world: the API's types and errors, sizes and names as people write
//! them, and the HTTP client. It starts no process, and knows no VMM and no pager.

mod boot;
mod choice;
mod disk;
mod header;
pub mod http;
mod label;
mod model;
mod name;
mod net;
mod period;
mod refusal;
mod schema;
mod size;
mod spec;
mod status;
mod transfer;
mod usage;

pub use boot::{Firmware, Mistaken};
pub use choice::{Format, VmmChoice};
pub use disk::{Aio, Cache, DIRECT_IO, Disk, DiskFormat};
pub use label::{Label, LabelChanges, Labels};
pub use model::*;
pub use name::Name;
pub use net::{Forward, Link, Mac, Net};
pub use period::period;
pub use refusal::{Refusal, conflict, failed, invalid};
pub use size::{MIB, Size};
pub use spec::{DEFAULT_CMDLINE, VmSpec, check_absolute, check_file, guest_memory};
pub use status::{FaultLatency, State, Tracking, VmStatus};
pub use transfer::*;
pub use usage::{Account, AccountKind, Usage, UsageRow};

/// Where the daemon listens, unless it is told otherwise.
pub const DEFAULT_SOCKET: &str = "/run/bellows/bellows.sock";
