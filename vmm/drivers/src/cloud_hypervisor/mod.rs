//! An unmodified Cloud Hypervisor.

pub mod driver;
pub mod gate;
pub mod line;
mod monitor;
#[cfg(test)]
mod tests;
