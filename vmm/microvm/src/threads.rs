//! Threads that fail together: none can go on without the others.

use std::fmt::Display;
use std::io::{self, Write};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};

pub(crate) fn fail(cause: impl Display) -> ! {
    let _ = writeln!(io::stderr(), "{cause:#}");
    // SAFETY: `_exit` runs no code of ours, so the other threads may be in any state.
    unsafe { libc::_exit(1) }
}

/// Starts a thread whose failure ends the process.
pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<()>> {
    thread::Builder::new()
        .name(name.to_owned())
        .spawn(|| work().unwrap_or_else(|error| fail(error)))
        .with_context(|| format!("cannot start thread {name}"))
}
