//! Works on batches on a thread of their own, so that faults are served meanwhile.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use bellows_compressor::{Codec, Decoder, Encoded, Encoder, Page};
use bellows_policy::{BATCH_PAGES, PageId, Window};
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::Result;
use crate::error::During;
use crate::sys::buffer::PageBuffer;
use crate::sys::pins::PinTest;
use crate::sys::ram::Ram;
use crate::sys::thread_cpu_time;

/// Batches that the worker holds at most: one in hand and one ready.
const DEPTH: usize = 2;
const _: () = assert!(BATCH_PAGES <= u64::BITS as usize);

/// Starts a thread that does `work` on each job that it is sent, and then signals `finished`.
pub(super) fn spawn<J: Send + 'static, R: Send + 'static>(
    name: &str,
    finished: Arc<EventFd>,
    mut work: impl FnMut(J) -> R + Send + 'static,
) -> Result<(SyncSender<J>, Receiver<R>)> {
    let ((to_thread, jobs), (results, from_thread)) = (sync_channel(DEPTH), sync_channel(DEPTH));
    let run = move || {
        for job in jobs {
            if results.send(work(job)).is_ok() {
                finished.write(1).expect("an eventfd takes 2^64 writes");
            }
        }
    };
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.spawn(run).during("start a thread")?;
    Ok((to_thread, from_thread))
}

/// A run of protected pages to encode.
pub(super) struct Source {
    pub ram: Arc<Ram>,
    pub pages: Range<u32>,
    pub codecs: &'static [Codec],
}

/// What a batch is for.
#[derive(Clone, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Making room.
    Evict,
    /// The same for the host, whose ring is billed.
    Visit,
    /// Another try at incompressible pages.
    Recheck,
    /// A survey.
    Sample,
    /// The other way: decoding the pages of a window.
    Prefetch(Window),
}

/// Pages on their way to the store or from it, with the staging memory for them.
pub(super) struct Batch {
    pub purpose: Purpose,
    /// Sorted. `sources` covers the same pages in the same order, unless they are to be decoded.
    pub ids: Vec<PageId>,
    pub sources: Vec<Source>,
    pub encoded: Vec<Encoded>,
    /// One bit for each page that a device holds, and whose copy is therefore void.
    pub pinned: u64,
    /// For each page to decode, the eviction that its copy is from. None if that is damaged.
    pub evictions: [Option<u32>; BATCH_PAGES],
    /// What a visit's batch took on the worker.
    pub cpu: Duration,
    outcome: io::Result<()>,
}

impl Batch {
    pub fn new() -> Self {
        Self {
            purpose: Purpose::Evict,
            ids: Vec::with_capacity(BATCH_PAGES),
            sources: Vec::with_capacity(BATCH_PAGES),
            encoded: vec![Encoded::default(); BATCH_PAGES],
            pinned: 0,
            evictions: [None; BATCH_PAGES],
            cpu: Duration::ZERO,
            outcome: Ok(()),
        }
    }

    fn decode(&mut self, decoder: &mut Decoder) {
        let copies = self.encoded.iter_mut().zip(&mut self.evictions);
        for (encoded, eviction) in copies.take(self.ids.len()) {
            eviction.take_if(|_| !decoder.expand(encoded));
        }
    }

    /// The test comes first, since a device could write and let go between the two.
    fn encode(&mut self, test: Option<&PinTest>, encoder: &mut Encoder, buffer: &mut PageBuffer) {
        self.outcome = (test.map_or(Ok(()), |test| self.find_pinned(test)))
            .and_then(|()| self.read_and_encode(encoder, buffer));
        self.sources.clear();
    }

    fn find_pinned(&mut self, test: &PinTest) -> io::Result<()> {
        let mut slot = 0;
        for sources in self.sources.chunk_by(|a, b| Arc::ptr_eq(&a.ram, &b.ram)) {
            let runs = sources.iter().map(|source| source.pages.clone());
            self.pinned |= test.pinned(&sources[0].ram, runs.clone())? << slot;
            slot += runs.map(|run| run.len()).sum::<usize>();
        }
        Ok(())
    }

    fn read_and_encode(
        &mut self,
        encoder: &mut Encoder,
        buffer: &mut PageBuffer,
    ) -> io::Result<()> {
        let mut encoded = self.encoded.iter_mut();
        self.sources.iter().try_for_each(|source| {
            let pages = &mut buffer[..source.pages.len()];
            source.ram.read(source.pages.start, pages)?;
            pages
                .iter()
                .zip(&mut encoded)
                .for_each(|(page, out)| encoder.encode_with_first(source.codecs, page, out));
            Ok(())
        })
    }

    /// Whether `encoded` is complete.
    pub fn take_outcome(&mut self) -> io::Result<()> {
        std::mem::replace(&mut self.outcome, Ok(()))
    }
}

/// Our record of a batch that the worker has.
struct Ticket {
    ids: [PageId; BATCH_PAGES],
    len: usize,
    /// One bit for each page that has changed or gone since it was protected.
    cancelled: u64,
}

/// The worker thread, and the batches that go round between it and the engine.
pub(super) struct Pipeline {
    to_worker: SyncSender<Batch>,
    from_worker: Receiver<Batch>,
    event: Arc<EventFd>,
    tickets: VecDeque<Ticket>,
    spare: Vec<Batch>,
    /// For batches that the engine encodes itself.
    encoder: Encoder,
    pin_test: Option<Arc<PinTest>>,
}

impl Pipeline {
    /// The staging memory that a pipeline holds.
    pub const BYTES: usize = ((DEPTH + 1) * BATCH_PAGES * size_of::<Encoded>())
        .next_multiple_of(4096)
        + PageBuffer::BYTES;

    pub fn start(pin_test: Option<Arc<PinTest>>) -> Result<Self> {
        let event =
            Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC).during("create an eventfd")?);
        let (mut encoder, mut decoder) = (Encoder::new()?, Decoder::new()?);
        let mut buffer = PageBuffer::new().during("allocate a staging buffer")?;
        let test = pin_test.clone();
        let (to_worker, from_worker) =
            spawn("encoder", Arc::clone(&event), move |mut batch: Batch| {
                let before = (batch.purpose == Purpose::Visit).then(thread_cpu_time);
                match batch.purpose {
                    Purpose::Prefetch(_) => batch.decode(&mut decoder),
                    _ => batch.encode(test.as_deref(), &mut encoder, &mut buffer),
                }
                batch.cpu = before.map_or(Duration::ZERO, |before| thread_cpu_time() - before);
                batch
            })?;
        let spare = std::iter::repeat_with(Batch::new).take(DEPTH + 1).collect();
        Ok(Self {
            to_worker,
            from_worker,
            event,
            tickets: VecDeque::with_capacity(DEPTH),
            spare,
            encoder: Encoder::new()?,
            pin_test,
        })
    }

    pub fn event(&self) -> &Arc<EventFd> {
        &self.event
    }

    pub fn is_full(&self) -> bool {
        self.tickets.len() == DEPTH
    }

    pub fn pages_in_flight(&self) -> u64 {
        self.tickets.iter().map(|ticket| ticket.len as u64).sum()
    }

    pub fn empty_batch(&mut self) -> Batch {
        self.spare
            .pop()
            .expect("there is one batch more than the worker can hold")
    }

    pub fn recycle(&mut self, mut batch: Batch) {
        batch.ids.clear();
        (batch.cpu, batch.pinned) = (Duration::ZERO, 0);
        self.spare.push(batch);
    }

    /// Encodes a batch on the calling thread.
    pub fn encode_here(&mut self, batch: &mut Batch, buffer: &mut PageBuffer) {
        batch.encode(self.pin_test.as_deref(), &mut self.encoder, buffer);
    }

    /// What a page would take in the store.
    pub fn stored_bytes(&mut self, codecs: &[Codec], page: &Page) -> usize {
        let mut encoded = Encoded::default();
        self.encoder.encode_with_first(codecs, page, &mut encoded);
        encoded.arena_bytes()
    }

    /// Hands a batch to the worker, which is not full.
    pub fn submit(&mut self, batch: Batch) {
        let leaving = match batch.purpose {
            Purpose::Prefetch(_) => &[],
            _ => &batch.ids[..],
        };
        let mut ticket = Ticket {
            ids: [PageId(0); BATCH_PAGES],
            len: leaving.len(),
            cancelled: 0,
        };
        ticket.ids[..ticket.len].copy_from_slice(leaving);
        self.tickets.push_back(ticket);
        self.to_worker
            .send(batch)
            .expect("the worker outlives the pipeline");
    }

    /// Voids every copy of a page that is in flight.
    pub fn cancel(&mut self, id: PageId) {
        for ticket in &mut self.tickets {
            if let Ok(slot) = ticket.ids[..ticket.len].binary_search(&id) {
                ticket.cancelled |= 1 << slot;
            }
        }
    }

    /// A batch that is done, and which of its pages were cancelled.
    pub fn finished(&mut self) -> Option<(Batch, u64)> {
        let batch = self.from_worker.try_recv().ok()?;
        Some((batch, self.tickets.pop_front()?.cancelled))
    }

    /// Like [`Self::finished`], but waits if a batch is in flight.
    pub fn wait(&mut self) -> Option<(Batch, u64)> {
        let ticket = self.tickets.pop_front()?;
        Some((self.from_worker.recv().ok()?, ticket.cancelled))
    }
}
