//! Logging of what a guest can cause.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::Mutex;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_secs(1);

/// Writes a line to standard error, unless one was written in the last second.
pub(crate) fn warn(what: &str, cause: impl Display) {
    static LAST: Mutex<Option<Instant>> = Mutex::new(None);
    // Whoever holds the lock is already logging.
    let Ok(mut last) = LAST.try_lock() else {
        return;
    };
    if last.is_none_or(|last| last.elapsed() >= INTERVAL) {
        *last = Some(Instant::now());
        let _ = writeln!(io::stderr(), "virtio: {what}: {cause}");
    }
}
