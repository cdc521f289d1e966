//! An unmodified Firecracker.

mod config;
pub(crate) mod driver;
mod kernel;
pub(crate) mod line;
mod loading;
mod monitor;
mod ram;
mod saving;
mod setup;
#[cfg(test)]
mod tests;

pub use kernel::unpack;
pub use ram::Ram;
pub use setup::Setup;
