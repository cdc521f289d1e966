//! A wrapped QEMU's RAM beyond its first file, and the back ends that map any of it.
//!
//! Each memory backend is a *bank*: a RAM file with a store of its own, which the block's pager takes
//! as it takes a VM. QEMU waits at a gate before it maps one, at launch and at hot-plug alike. The
//! VM's keeper then has it map a file of ours in its place. A back end waits at a gate of its own.

mod back_ends;
mod bank;
pub mod gates;
pub mod keeper;
mod ledger;
mod shelf;
mod swap;

pub use ledger::Ledger;
pub use shelf::Shelf;
pub use swap::stop_diverting;
