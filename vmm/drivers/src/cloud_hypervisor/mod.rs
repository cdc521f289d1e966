//! An unmodified Cloud Hypervisor.

pub mod driver;
pub mod gate;
pub mod line;
mod monitor;
pub mod sharing;
#[cfg(test)]
mod tests;
