//! Turns the signals that ask a process to end into a flag, so that it can clean up first.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use anyhow::Result;
use nix::sys::signal::Signal;
use procfs_core::FromRead;
use procfs_core::process::Status;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

static RECEIVED: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// The error of a command that was ended by a signal.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("interrupted by {0}")]
pub(super) struct Interrupted(Signal);

impl Interrupted {
    /// The status by which shells report this signal.
    pub(super) fn exit_code(self) -> u8 {
        128 + self.0 as u8
    }
}

pub(super) fn catch() -> Result<()> {
    let ignored = Status::from_file("/proc/self/status")?.sigign;
    let under_nohup = ignored >> (SIGHUP - 1) & 1 == 1;
    for signal in [SIGINT, SIGTERM, SIGQUIT, SIGHUP] {
        if signal != SIGHUP || !under_nohup {
            signal_hook::flag::register_usize(signal, RECEIVED.clone(), signal.try_into()?)?;
        }
    }
    Ok(())
}

/// Fails once a signal has arrived.
pub(super) fn check() -> Result<(), Interrupted> {
    let number = i32::try_from(RECEIVED.load(Ordering::Relaxed)).unwrap_or(0);
    Signal::try_from(number).map_or(Ok(()), |signal| Err(Interrupted(signal)))
}
