//! Connects standard input to a guest's console.

use std::io::{self, IsTerminal, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use nix::sys::termios::{
    self, _POSIX_VDISABLE, LocalFlags, SetArg, SpecialCharacterIndices, Termios,
};
use nix::unistd::{getpgrp, tcgetpgrp};
use parking_lot::Mutex;

/// Keeps a terminal raw until it is dropped.
pub(super) struct RawTerminal(Termios);

/// What Ctrl-C does on a raw terminal.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum CtrlC {
    Interrupts,
    IsInput,
}

impl RawTerminal {
    /// Does nothing if standard input is not a terminal.
    pub(super) fn enter(ctrl_c: CtrlC) -> Result<Option<Self>> {
        let raw = io::stdin().is_terminal().then(|| Self::try_enter(ctrl_c));
        raw.transpose()
            .context("cannot put the terminal in raw mode")
    }

    fn try_enter(ctrl_c: CtrlC) -> nix::Result<Self> {
        let saved = termios::tcgetattr(io::stdin())?;
        let mut raw = saved.clone();
        termios::cfmakeraw(&mut raw);
        // Our own messages end in a bare newline.
        raw.output_flags = saved.output_flags;
        raw.local_flags
            .set(LocalFlags::ISIG, ctrl_c == CtrlC::Interrupts);
        for key in [
            SpecialCharacterIndices::VSUSP,
            SpecialCharacterIndices::VQUIT,
        ] {
            raw.control_chars[key as usize] = _POSIX_VDISABLE;
        }
        termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &raw)?;
        Ok(Self(saved))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        // This fails only for a terminal that has hung up.
        let _ = termios::tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}

/// Sends standard input to whichever `console` there is, from now on. Its end does not end the guest.
pub(super) fn forward_input(console: Arc<Mutex<UnixStream>>) -> Result<Option<RawTerminal>> {
    // A background job that touches its terminal is stopped, supervisor and all.
    if in_background() {
        return Ok(None);
    }
    let raw = RawTerminal::enter(CtrlC::Interrupts)?;
    thread::Builder::new().name("stdin".into()).spawn(move || {
        let mut buffer = [0; 1024];
        while let Ok(length @ 1..) = io::stdin().read(&mut buffer) {
            // What is typed between two boots is lost.
            let _ = console.lock().write_all(&buffer[..length]);
        }
    })?;
    Ok(raw)
}

/// Whether standard input is a terminal that another job has.
pub(super) fn in_background() -> bool {
    tcgetpgrp(io::stdin()).is_ok_and(|foreground| foreground != getpgrp())
}
