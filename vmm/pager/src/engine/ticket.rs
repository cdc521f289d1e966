//! Keeps a courier's install and a discard of its pages in order, with no lock.
//!
//! The kernel refuses installs from when a VMM raises a remove event until that event is read. A courier
//! that installed after the read would bring back discarded bytes. So the pager's first thread holds
//! each open ticket while it reads, and cancels them if it has read a discard. While one is taken, it
//! leaves the events unread and does other work. This is all the state that the two threads share.

#[cfg(not(test))]
use std::{sync::atomic::AtomicU8, thread::yield_now};

#[cfg(test)]
use loom::{sync::atomic::AtomicU8, thread::yield_now};

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

const OPEN: u8 = 0;
const HELD: u8 = 1;
const TAKEN: u8 = 2;
const CANCELLED: u8 = 3;

/// The right to install one errand's pages.
pub(super) struct Ticket(AtomicU8);

impl Ticket {
    pub fn new() -> Self {
        Self(AtomicU8::new(OPEN))
    }

    /// For the courier: says whether it may install.
    pub fn take(&self) -> bool {
        loop {
            match self.0.compare_exchange(OPEN, TAKEN, AcqRel, Acquire) {
                Err(HELD) => yield_now(),
                taken => return taken.is_ok(),
            }
        }
    }

    /// False if it is taken.
    fn hold(&self) -> bool {
        self.0.compare_exchange(OPEN, HELD, AcqRel, Acquire) != Err(TAKEN)
    }

    fn let_go(&self, to: u8) {
        // No other thread changes one that is held.
        if self.0.load(Acquire) == HELD {
            self.0.store(to, Release);
        }
    }
}

/// Runs `read` while none of `tickets` is or can be taken, or else not at all. If it says that there was
/// a discard, none can be taken afterwards.
pub(super) fn between_installs<'a, E>(
    tickets: impl Iterator<Item = &'a Ticket> + Clone,
    read: impl FnOnce() -> Result<bool, E>,
) -> Option<Result<bool, E>> {
    let outcome = tickets.clone().all(Ticket::hold).then(read);
    let to = match outcome {
        None | Some(Ok(false)) => OPEN,
        Some(_) => CANCELLED,
    };
    tickets.for_each(|ticket| ticket.let_go(to));
    outcome
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicU8 as Tally;

    use loom::cell::UnsafeCell;
    use loom::sync::Arc;

    use super::*;

    const INSTALLED: u8 = 0b10;
    const NOT_INSTALLED: u8 = 0b01;

    /// Runs a courier against some reads in every order, and returns the outcomes that there were.
    /// Couriers share nothing with each other, so a second errand is a ticket in a given state.
    fn explore(discards: &'static [bool], other_is_taken: bool) -> u8 {
        let seen = std::sync::Arc::new(Tally::new(0));
        let tally = seen.clone();
        loom::model(move || {
            // Loom fails any access to the cell that is not ordered with another thread's write.
            let shared = Arc::new((Ticket::new(), UnsafeCell::new(false)));
            let (theirs, other) = (shared.clone(), Ticket::new());
            assert!(!other_is_taken || other.take());
            let courier = loom::thread::spawn(move || {
                let (ticket, is_discarded) = &*theirs;
                let installs = ticket.take();
                // SAFETY: loom checks it.
                assert!(!(installs && is_discarded.with(|it| unsafe { *it })));
                installs
            });
            let mut discarded = false;
            for &discard in discards {
                let read = || {
                    // SAFETY: loom checks it.
                    shared.1.with_mut(|it| unsafe { *it |= discard });
                    Ok::<_, ()>(discard)
                };
                let outcome = between_installs([&shared.0, &other].into_iter(), read);
                discarded |= outcome == Some(Ok(true));
            }
            let installed = courier.join().unwrap();
            assert_eq!(installed, !discarded);
            assert!(other_is_taken || other.take() != discarded);
            tally.fetch_or(if installed { INSTALLED } else { NOT_INSTALLED }, AcqRel);
        });
        seen.load(Acquire)
    }

    #[test]
    fn in_every_order_an_install_comes_before_a_discard_or_not_at_all() {
        for discards in [&[true][..], &[false, true], &[true, false]] {
            assert_eq!(explore(discards, false), INSTALLED | NOT_INSTALLED);
        }
    }

    #[test]
    fn neither_a_read_of_faults_nor_one_that_is_put_off_loses_an_install() {
        assert_eq!(explore(&[false, false], false), INSTALLED);
        assert_eq!(explore(&[true], true), INSTALLED);
    }
}
