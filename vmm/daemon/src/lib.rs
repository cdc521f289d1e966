//! A host with many VMs: admission, the state directory and the HTTP server.
//!
//! One lock guards the books. It is held for arithmetic only, so admission is exact and no request
//! waits on another's VMM, pager or disk. Reading methods never block beyond that lock; those that
//! create, change or delete may, and belong on a blocking thread.
//!
//! A change holds the state directory's lock from before it touches the books until its record is
//! in force, so the records never hold more than the books could grant.

mod admission;
mod adoption;
mod advice;
mod blocks;
mod booking;
mod books;
mod config;
mod daemon;
mod entries;
mod http;
mod log;
mod metering;
mod reclaiming;
mod restarting;
mod serial;
mod serve;
mod snapshots;
mod starting;
mod state;
mod stopping;
mod terms;
mod transfers;
mod upgrade;
mod usage;
mod vms;
mod watch;
mod wrapped;

pub use config::Options;
pub use http::{Socket, serve_status};
pub use serve::serve;
