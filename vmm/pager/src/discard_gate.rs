//! The discards of a VMM that takes its RAM for anonymous memory.
//!
//! Its calls to free pages would leave them in the RAM file, and punching them afterwards could hit a
//! page that the guest uses again. So each such call waits at a gate. The pager punches the hole in
//! the VMM's stead, drops its copies, and only then has the call return.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use bellows_process::gate::{Held, Listener};

use crate::sys::journal::CallLog;

pub(crate) struct DiscardGate {
    listener: Listener,
    log: CallLog,
}

/// A `madvise`, or an `mmap` of fresh memory over guest RAM.
pub(crate) struct Discard(Held);

impl Discard {
    pub fn addresses(&self) -> Range<u64> {
        let [start, bytes, ..] = self.0.arguments;
        start..start.saturating_add(bytes)
    }
}

impl DiscardGate {
    pub fn open(listener: OwnedFd, journal: &File) -> io::Result<Self> {
        Ok(Self {
            listener: listener.into(),
            log: CallLog::open(journal)?,
        })
    }

    /// The discard that waits, which may be one that the last pager was killed over.
    pub fn next(&mut self) -> io::Result<Option<Discard>> {
        Ok(self.listener.next_call_into(self.log.slot())?.map(Discard))
    }

    pub fn finish(&self, Discard(call): &Discard) {
        let is_mapping = call.number == libc::SYS_mmap;
        let result = if is_mapping { call.arguments[0] } else { 0 };
        self.listener.pretend(call, result.cast_signed());
    }
}

impl AsFd for DiscardGate {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
