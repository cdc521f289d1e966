//! Snapshots, and all that is made of them: restores, clones, suspensions and migrations.

pub mod kills;
mod link;
pub mod linux;
pub mod moving;
pub mod refusals;
pub mod restoring;
mod site;
pub mod suspending;
