//! Turns the signals that ask a process to end into a flag, so that it can clean up first.

use std::sync::atomic::{AtomicI32, Ordering};

use anyhow::Result;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

static RECEIVED: AtomicI32 = AtomicI32::new(0);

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

extern "C" fn record(signal: libc::c_int) {
    RECEIVED.store(signal, Ordering::Relaxed);
}

pub(super) fn catch() -> Result<()> {
    let action = SigAction::new(
        SigHandler::Handler(record),
        SaFlags::SA_RESTART,
        SigSet::empty(),
    );
    for signal in [
        Signal::SIGINT,
        Signal::SIGTERM,
        Signal::SIGQUIT,
        Signal::SIGHUP,
    ] {
        // SAFETY: the handler only stores to an atomic, which is async-signal-safe.
        let previous = unsafe { sigaction(signal, &action) }?;
        if signal == Signal::SIGHUP && matches!(previous.handler(), SigHandler::SigIgn) {
            // SAFETY: this puts back nohup's SIG_IGN, which runs no code.
            unsafe { sigaction(signal, &previous) }?;
        }
    }
    Ok(())
}

/// Fails once a signal has arrived.
pub(super) fn check() -> Result<(), Interrupted> {
    match Signal::try_from(RECEIVED.load(Ordering::Relaxed)) {
        Ok(signal) => Err(Interrupted(signal)),
        Err(_) => Ok(()),
    }
}
