//! What each way of running a guest provides.

use anyhow::Result;

use crate::Status;

/// The way to a guest's console and status: through `bellows run`, or through a daemon.
pub trait Link {
    /// Fails if there is no point in waiting any longer.
    fn keep_waiting(&mut self, awaited: &str) -> Result<()>;
    /// Takes note that the guest has just become ready.
    fn mark_ready(&mut self) {}
    /// The console's next line.
    fn next_line(&mut self, awaited: &str) -> Result<String>;
    /// Types a line.
    fn send(&mut self, line: &str) -> Result<()>;
    /// The live status.
    fn status(&mut self) -> Result<Status>;
}
