//! An unmodified Cloud Hypervisor.

pub mod driver;
pub mod gate;
pub mod line;
mod loading;
mod monitor;
mod saving;
pub mod sharing;
#[cfg(test)]
mod tests;
