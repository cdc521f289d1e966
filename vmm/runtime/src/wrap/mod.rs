//! Puts a VMM that someone else runs under Bellows.
//!
//! The wrapping process itself becomes the VMM, so that its id, parent, descriptors, signals and
//! exit status need no forwarding. It first forks a tracer, which is no child of the VMM. The VM's
//! memory comes from a host: from a daemon, or else from the tracer.

mod driver;
mod firecracker;
mod guard;
mod host;
mod protocol;
mod tracer;
mod wrapper;

pub use driver::Wrapped;
pub use host::Host;
pub use protocol::{Request, conclude, socket_beside};
pub use wrapper::exec;
