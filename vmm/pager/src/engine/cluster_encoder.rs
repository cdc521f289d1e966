//! Encodes one cluster at a time, on a thread of its own.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender};
use std::time::{Duration, Instant};

use bellows_compressor::Cluster;
use bellows_policy::PageId;
use nix::sys::eventfd::EventFd;

use super::worker::{Priority, spawn};
use crate::error::Result;
use crate::sys::thread_cpu_time;

/// A cluster that has been gathered and not yet committed.
#[derive(Clone, Copy)]
pub(super) struct Job {
    /// The first page of its guest.
    pub owner: PageId,
    pub since: Instant,
    /// The host has asked for it, so its CPU time goes on the ring's bill.
    pub for_host: bool,
}

pub(super) struct ClusterEncoder {
    to_thread: SyncSender<Cluster>,
    from_thread: Receiver<(Cluster, Duration)>,
    /// Absent while the thread has it.
    cluster: Option<Cluster>,
    job: Option<Job>,
    /// Pages that the ring has allowed the host to have made denser.
    allowance: usize,
    unbilled: Duration,
}

impl ClusterEncoder {
    /// `finished` is signalled whenever a cluster has been encoded.
    pub fn start(finished: Arc<EventFd>) -> Result<Self> {
        let mut encoder = bellows_compressor::ClusterEncoder::new()?;
        // Operators' tools know the thread by this name.
        let (to_thread, from_thread) = spawn(
            "clusters",
            Priority::Normal,
            finished,
            move |mut cluster: Cluster| {
                let before = thread_cpu_time();
                encoder.encode(&mut cluster);
                (cluster, thread_cpu_time() - before)
            },
        )?;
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
            .expect("its thread outlives it");
    }

    pub fn job(&self) -> Option<Job> {
        self.job
    }

    /// Forgets the job if it is this guest's: it has been committed, or never will be.
    pub fn end_job_of(&mut self, owner: PageId) {
        self.job.take_if(|job| job.owner == owner);
    }

    pub fn allow(&mut self, pages: usize) {
        self.allowance = pages;
    }

    pub fn has_allowance(&self) -> bool {
        self.allowance > 0
    }

    /// The CPU time that the host's jobs have cost since the last call.
    pub fn take_unbilled(&mut self) -> Duration {
        std::mem::take(&mut self.unbilled)
    }
}
