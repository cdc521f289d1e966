//! The threads that run errands, so that no fault waits for another's decoding, copying or disk.
//!
//! Each sleeps until it is handed an errand, and hands it back when it is done.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use bellows_policy::tuning::{CORES_WITHOUT_SPARE, COURIERS};
use nix::sys::eventfd::EventFd;

use super::errand::Errand;
use crate::error::{During, Result};

pub(super) struct Couriers {
    threads: Vec<SyncSender<Box<Errand>>>,
    /// The one that came back last is last.
    idle: Vec<usize>,
    returns: Receiver<(usize, Box<Errand>)>,
    /// There are cores that neither the pager's first thread nor one vCPU needs.
    pub have_cores: bool,
}

impl Couriers {
    /// `finished` is signalled whenever an errand is done.
    pub fn start(finished: &Arc<EventFd>) -> Result<Self> {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let count = cores.clamp(COURIERS.start, COURIERS.end);
        let (done, returns) = sync_channel(count);
        let spawn = |number| {
            let (to_thread, errands) = sync_channel::<Box<Errand>>(1);
            let (done, finished) = (done.clone(), Arc::clone(finished));
            let run = move || {
                for mut errand in errands {
                    errand.run();
                    if done.send((number, errand)).is_ok() {
                        finished.write(1).expect("an eventfd takes 2^64 writes");
                    }
                }
            };
            let thread = thread::Builder::new().name("courier".to_owned());
            thread.spawn(run).during("start a thread")?;
            Ok(to_thread)
        };
        Ok(Self {
            threads: (0..count).map(spawn).collect::<Result<_>>()?,
            idle: (0..count).collect(),
            returns,
            have_cores: cores > CORES_WITHOUT_SPARE,
        })
    }

    pub fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// One must be idle.
    pub fn send(&mut self, errand: Errand) {
        let thread = &self.threads[self.idle.pop().expect("the caller has asked")];
        (thread.send(Box::new(errand))).expect("its thread outlives it");
    }

    /// An errand that is done.
    pub fn finished(&mut self) -> Option<Errand> {
        let (number, errand) = self.returns.try_recv().ok()?;
        self.idle.push(number);
        Some(*errand)
    }

    /// Like [`Self::finished`], but waits if any is under way.
    pub fn wait(&mut self) -> Option<Errand> {
        (self.idle.len() < self.threads.len()).then_some(())?;
        let (number, errand) = self.returns.recv().ok()?;
        self.idle.push(number);
        Some(*errand)
    }
}
