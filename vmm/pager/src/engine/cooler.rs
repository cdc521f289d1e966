//! Encodes one cluster at a time, on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use bellows_compressor::{Cluster, ClusterEncoder};
use nix::sys::eventfd::EventFd;

use super::worker::spawn;
use crate::Result;
use crate::sys::thread_cpu_time;

/// A cluster that has been gathered and not yet committed.
#[derive(Clone, Copy)]
pub(super) struct Job {
    /// The first page id of its guest.
    pub owner: u32,
    pub since: Instant,
    /// The host has asked for it, so its CPU time goes on the ring's bill.
    pub for_host: bool,
}

pub(super) struct Cooler {
    to_thread: SyncSender<Cluster>,
    from_thread: Receiver<(Cluster, Duration)>,
    /// Absent while the thread has it.
    cluster: Option<Cluster>,
    pub job: Option<Job>,
    /// Pages that the ring has allowed the host to have made denser.
    pub allowance: usize,
    unbilled: Duration,
}

impl Cooler {
    /// `finished` is signalled whenever a cluster has been encoded.
    pub fn start(finished: Arc<EventFd>) -> Result<Self> {
        let mut encoder = ClusterEncoder::new()?;
        let (to_thread, from_thread) = spawn("cooler", finished, move |mut cluster: Cluster| {
            let before = thread_cpu_time();
            encoder.encode(&mut cluster);
            (cluster, thread_cpu_time() - before)
        })?;
        Ok(Self {
            to_thread,
            from_thread,
            cluster: Some(Cluster::default()),
            job: None,
            allowance: 0,
            unbilled: Duration::ZERO,
        })
    }

    /// The cluster, unless the thread is at work on it.
    pub fn cluster(&mut self) -> Option<&mut Cluster> {
        if self.cluster.is_none() {
            let (cluster, cpu) = self.from_thread.try_recv().ok()?;
            self.cluster = Some(cluster);
            if self.job.is_some_and(|job| job.for_host) {
                self.unbilled += cpu;
            }
        }
        self.cluster.as_mut()
    }

    /// Has the thread encode the cluster, which has just been gathered.
    pub fn submit(&mut self, job: Job) {
        let cluster = self.cluster.take().expect("it has just been gathered");
        if job.for_host {
            self.allowance = self.allowance.saturating_sub(cluster.len());
        }
        self.job = Some(job);
        self.to_thread
            .send(cluster)
            .expect("the cooler's thread outlives it");
    }

    /// Takes a new allowance, and returns the CPU time that the last one cost.
    pub fn allow(&mut self, pages: usize) -> Duration {
        self.allowance = pages;
        std::mem::take(&mut self.unbilled)
    }
}
