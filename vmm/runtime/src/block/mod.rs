//! A purchase of DRAM and the pager that enforces it, replaced whenever it dies.
//!
//! One thread talks to the pager. Everyone else leaves it orders and reads what it last heard.

mod figures;
pub mod handle;
pub mod launcher;
pub mod shared;
mod supervisor;
mod totals;
