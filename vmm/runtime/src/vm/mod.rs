//! One guest: its VMM, its memory, and the thread that watches over both.

pub mod adoption;
pub mod agent;
pub mod console;
pub mod descriptor_store;
mod freezer;
pub mod handle;
pub mod host_cache;
pub mod pace;
pub mod run_state;
pub mod saver;
pub mod status;
pub mod supervisor;
mod vhost_user;
