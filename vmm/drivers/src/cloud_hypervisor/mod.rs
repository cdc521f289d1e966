//! An unmodified Cloud Hypervisor.

pub mod api;
pub mod driver;
pub mod gate;
pub mod line;
mod monitor;
mod relay;
