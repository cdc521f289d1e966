//! Saves VMs to snapshots, and makes VMs from them: restores, clones, suspensions and migrations.
//!
//! The runtime copies memory and device state. What is here adds the VM's definition, looks after
//! files, and orders each step so that a kill leaves one VM that can go on.

mod cards;
mod cloning;
mod drain;
mod files;
mod fingerprint;
mod manifest;
mod moving;
mod restoring;
mod saving;
mod source;
mod suspension;

pub use moving::{Arrivals, Credentials, NewArrival, Receipt, SILENCE, Ticket, Verdict};
