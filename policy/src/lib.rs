//! The decisions that keep a VM inside its DRAM.
//!
//! This is the DMU of "Memory Allocation under Hardware Compression" (MICRO 2024) in software.
//! Nothing here does I/O or reads a clock: callers pass in what they saw and carry out the answer.
//!
//! - [`ControlBlock`] holds the objectives and the balance, and climbs the ladder.
//! - [`Ledger`] divides a host's DRAM among blocks, and [`Ring`] its compression time.
//! - [`Recency`] orders a block's uncompressed pages from hot to cold.
//! - [`ReadAhead`] guesses which pages a fault announces.
//! - [`BalloonController`] turns a block's [`Pressure`] into a balloon size, and [`CacheLimit`]
//!   into a bound on the guest's page cache. [`SharedBalloon`] keeps it to what the operator allows.
//! - [`FillAhead`] and [`SplitCredit`] say when huge pages are made and split.
//! - [`Predictor`] guesses which pages will not compress.
//! - [`Survey`] says how much DRAM a guest needs, and [`Reclaimer`] how much it can lend.
//! - [`Convergence`] says when a copy of a running guest's memory has caught up.
//! - [`CrashLoop`] says when a block's pagers die too often for its VMs to run.
//! - [`tuning`] holds the pager's thresholds and paces.

#![forbid(unsafe_code)]

mod balloon;
mod cache_limit;
mod cold_age;
mod cold_credit;
mod control_block;
mod convergence;
mod crash_loop;
mod frames;
mod grace_clock;
mod ladder;
mod ledger;
mod predictor;
mod read_ahead;
mod recency;
mod reclaimer;
mod ring;
mod shared_balloon;
mod snapshot_cache;
mod survey;
pub mod tuning;
mod units;

pub use balloon::{BalloonController, BalloonDecision, BalloonReport, Hindrance, Pressure};
pub use cache_limit::CacheLimit;
pub use cold_age::ColdAge;
pub use cold_credit::ColdCredit;
pub use control_block::{ControlBlock, Objectives, Rung};
pub use convergence::{Convergence, Pass};
pub use crash_loop::{CrashLoop, Death};
pub use frames::{FillAhead, SplitCredit};
pub use grace_clock::GraceClock;
pub use ladder::{Step, Supply};
pub use ledger::{Claim, Ledger, Shortage};
pub use predictor::Predictor;
pub use read_ahead::{Guess, Holds, ReadAhead, Window};
pub use recency::{Node, PageId, Place, Recency};
pub use reclaimer::{Observation, Reclaimer};
pub use ring::Ring;
pub use shared_balloon::SharedBalloon;
pub use survey::{Estimate, SampledPage, Survey};
pub use units::{BATCH_PAGES, FRAME_PAGES, GRACE_BYTES, PAGE_BYTES, STRETCH_PAGES};
