//! The host side of Bellows: it starts VMMs and pagers, and keeps watch over both.
//!
//! A `Block` is a purchase of DRAM and the pager that enforces it. A `Vm` is one guest in a block,
//! run by a `Driver`. Each has a thread of its own and a cached status, and neither knows of
//! terminals or signals, which belong to [`cli`].

mod analyze;
mod api;
mod block;
mod cgroup;
pub mod cli;
mod console;
mod cores;
mod cost;
mod daemon;
mod disk;
mod driver;
mod host;
mod model;
mod process;
mod rodata;
mod schema;
mod size;
mod spec;
mod state;
mod status;
mod vm;
mod wrap;
