//! An unmodified QEMU.

mod alignment;
mod balloon;
mod cpu;
mod devices;
pub mod driver;
mod header;
pub mod line;
mod memory;
mod migration;
mod monitor;
mod qmp;
mod register;
mod request;
mod state_file;
mod statistics;
mod survey;
mod target;
