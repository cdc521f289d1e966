//! How a thread that has nothing to do hears that it has.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::{Condvar, Mutex};

/// Wakes one thread, which may wait for descriptors too.
pub(crate) struct Bell(EventFd);

impl Bell {
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(EventFd::from_flags(flags)?))
    }

    pub fn ring(&self) {
        self.0.write(1).expect("an eventfd takes 2^64 writes");
    }

    /// Whether it has rung since this was last asked.
    pub fn take(&self) -> bool {
        self.0.read().is_ok()
    }
}

impl AsFd for Bell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Returns when one of `sources` can be read, and says whether one can. A signal ends the wait too.
pub(crate) fn wait<'a>(
    sources: impl IntoIterator<Item = BorrowedFd<'a>>,
    timeout: Duration,
) -> bool {
    let watch = |fd| PollFd::new(fd, PollFlags::POLLIN);
    let mut sources: Vec<_> = sources.into_iter().map(watch).collect();
    // `poll` rounds down to milliseconds.
    let timeout = PollTimeout::try_from(timeout + Duration::from_micros(999));
    poll(&mut sources, timeout.unwrap_or(PollTimeout::MAX)).is_ok_and(|ready| ready > 0)
}

/// Tells any number of threads that some block's figures or some VM's state have changed.
#[derive(Default)]
pub struct News {
    count: Mutex<u64>,
    changed: Condvar,
}

impl News {
    /// Says so.
    pub fn tell(&self) {
        *self.count.lock() += 1;
        self.changed.notify_all();
    }

    /// Waits until there is more than the caller has `heard`, for `timeout` at most.
    pub fn wait(&self, heard: &mut u64, timeout: Duration) {
        let mut count = self.count.lock();
        (self.changed).wait_while_for(&mut count, |count| count == heard, timeout);
        *heard = *count;
    }
}
