//! An unmodified QEMU.

pub mod driver;
pub mod line;
mod monitor;
mod qmp;
