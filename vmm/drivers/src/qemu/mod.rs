//! An unmodified QEMU.

mod alignment;
mod balloon;
mod devices;
pub mod driver;
pub mod line;
mod memory;
mod monitor;
mod qmp;
mod register;
mod request;
mod statistics;
mod target;
