//! A device's thread.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::EventFd;

use crate::device::{Backend, Features, Wait};
use crate::queue::Queue;
use crate::signals::Signals;
use crate::warn::warn;

/// What lasts from `DRIVER_OK` to the next reset.
pub(crate) struct Activation {
    /// Taken when the device has been told of them.
    pub features: Option<Features>,
    pub queues: Vec<Queue>,
}

pub(crate) struct Worker {
    pub name: &'static str,
    pub memory: GuestMemoryMmap,
    pub signals: Arc<Signals>,
    /// Non-blocking, one for each queue. Any of them has all queues served.
    pub events: Vec<EventFd>,
    /// Held while guest RAM is in use, so that a reset can wait for the request in progress.
    pub activation: Mutex<Option<Activation>>,
}

impl Worker {
    pub fn wake(&self) {
        // This fails only when the counter is full, and then the thread wakes anyway.
        let _ = self.events[0].write(1);
    }

    pub fn fail(&self, error: &io::Error) {
        warn(self.name, format_args!("needs a reset: {error}"));
        self.signals.fail();
    }

    pub fn run(&self, device: &mut dyn Backend) {
        while !self.signals.stopped.load(SeqCst) {
            let wait = self.turn(device);
            if let Err(error) = self.sleep(device, wait) {
                return self.fail(&error);
            }
        }
    }

    fn turn(&self, device: &mut dyn Backend) -> Wait {
        let mut guard = lock(&self.activation);
        let Some(activation) = guard.as_mut().filter(|_| self.signals.may_run()) else {
            return Wait::NOTHING;
        };
        if let Some(features) = activation.features.take() {
            device.activate(features);
        }
        let mut wait = device
            .serve(&mut activation.queues, &self.memory)
            .unwrap_or_else(|error| {
                self.fail(&error);
                Wait::NOTHING
            });
        for queue in &mut activation.queues {
            if queue.next_turn() {
                wait.until = Some(Instant::now());
            }
        }
        wait
    }

    fn sleep(&self, device: &dyn Backend, wait: Wait) -> io::Result<()> {
        // SAFETY: `self.events` keeps these descriptors open for longer than this call.
        let borrow = |event: &EventFd| unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) };
        let mut files: Vec<_> = self
            .events
            .iter()
            .map(|event| PollFd::new(borrow(event), PollFlags::POLLIN))
            .collect();
        // A hang-up is reported even if nothing is asked for, so an unwanted file is left out.
        if !wait.events.is_empty() {
            files.extend(device.file().map(|file| PollFd::new(file, wait.events)));
        }
        let timeout = wait.until.map_or(PollTimeout::NONE, |until| {
            let left = until.saturating_duration_since(Instant::now());
            PollTimeout::try_from(left.as_micros().div_ceil(1000)).unwrap_or(PollTimeout::MAX)
        });
        match poll(&mut files, timeout) {
            Ok(_) | Err(Errno::EINTR) => {}
            Err(errno) => return Err(errno.into()),
        }
        for (event, file) in self.events.iter().zip(&files) {
            if file.any() == Some(true) {
                let _ = event.read();
            }
        }
        Ok(())
    }
}

/// Locks despite poison: whatever a panic left behind, a guest could have caused as well.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
