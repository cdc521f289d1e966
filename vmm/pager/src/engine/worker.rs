//! Works on batches on a thread of their own, so that faults are served meanwhile.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use bellows_compressor::{Codec, Decoder, Encoded, Encoder, Page, PageIndex};
use bellows_policy::BATCH_PAGES;
use bellows_policy::tuning::WORKER_BATCHES;
use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::error::{During, Result};
use crate::pages::states::{PageStates, Picks};
use crate::pages::table::PageTable;
use crate::reach::Reach;
use crate::sys::buffer::PageBuffer;
use crate::sys::pins::{PinTest, Split};
use crate::sys::ram::Ram;
use crate::sys::thread_cpu_time;

#[derive(PartialEq)]
pub(super) enum Priority {
    Normal,
    /// It gets the CPU time that nothing else wants.
    Lowest,
}

/// Starts a thread that does `work` on each job that it is sent, and then signals `finished`.
pub(super) fn spawn<J: Send + 'static, R: Send + 'static>(
    name: &str,
    priority: Priority,
    finished: Arc<EventFd>,
    mut work: impl FnMut(J) -> R + Send + 'static,
) -> Result<(SyncSender<J>, Receiver<R>)> {
    let (to_thread, jobs) = sync_channel(WORKER_BATCHES);
    let (results, from_thread) = sync_channel(WORKER_BATCHES);
    let (started, thread_id) = sync_channel(1);
    let run = move || {
        let _ = started.send(rustix::thread::gettid());
        for job in jobs {
            if results.send(work(job)).is_ok() {
                finished.write(1).expect("an eventfd takes 2^64 writes");
            }
        }
    };
    let thread = std::thread::Builder::new().name(name.to_owned());
    thread.spawn(run).during("start a thread")?;
    // The sandbox would not let the thread do this later.
    if priority == Priority::Lowest {
        let thread = thread_id
            .recv()
            .expect("it is the first thing that it does");
        rustix::process::setpriority_process(Some(thread), 19)
            .during("lower a thread's priority")?;
    }
    Ok((to_thread, from_thread))
}

/// A run of protected pages to encode.
pub(super) struct Source {
    pub ram: Arc<Ram>,
    pub pages: Range<u32>,
    pub codecs: &'static [Codec],
    /// Its VMM's mapping, if the pages may be parts of huge ones.
    pub huge_in: Option<Arc<Reach>>,
}

/// What a batch is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// Making room.
    Evict,
    /// The same for the host, whose ring is billed.
    Visit,
    /// Another try at incompressible pages.
    Recheck,
    /// A survey.
    Sample,
    /// Decoding stored pages, and encoding them with zstd.
    Recode,
}

/// Pages on their way to the store, with the staging memory for them.
pub(super) struct Batch {
    pub purpose: Purpose,
    /// Sorted. `sources` covers the same pages in the same order, unless they are to be recoded.
    pub ids: Picks,
    pub sources: Vec<Source>,
    pub encoded: Vec<Encoded>,
    /// For each page to encode, whether `encoded` starts out with its old copy.
    pub kept: [bool; BATCH_PAGES],
    /// For each page to recode, the eviction that its copy is from. None if that is damaged.
    pub evictions: [Option<u32>; BATCH_PAGES],
    /// How many of its pages have been dealt with, since it came back.
    pub committed: usize,
    /// What a visit's batch took on the worker.
    cpu: Duration,
    outcome: io::Result<u64>,
}

impl Batch {
    fn new() -> Self {
        Self {
            purpose: Purpose::Evict,
            ids: Picks::new(),
            sources: Vec::with_capacity(BATCH_PAGES),
            encoded: vec![Encoded::default(); BATCH_PAGES],
            kept: [false; BATCH_PAGES],
            evictions: [None; BATCH_PAGES],
            committed: 0,
            cpu: Duration::ZERO,
            outcome: Ok(0),
        }
    }

    /// Adds the copy of an away page, if it is compressed by itself.
    pub fn add_stored(&mut self, states: &PageStates, table: &PageTable, page: u32) {
        let (id, slot) = (table.id(page), self.ids.len());
        if states.is_away(id) && (table.store()).export(PageIndex(page), &mut self.encoded[slot]) {
            self.ids.push(id);
            self.evictions[slot] = Some(states.recency().eviction(id));
        }
    }

    /// Gives up a page that is damaged or would not shrink.
    fn recode(&mut self, codecs: &mut Codecs) {
        let copies = self.encoded.iter_mut().zip(&mut self.evictions);
        for (encoded, eviction) in copies.take(self.ids.len()) {
            let (before, sound) = (encoded.arena_bytes(), codecs.decoder.expand(encoded));
            let page = *encoded.expanded();
            codecs.encoder.encode(Codec::Zstd, &page, encoded);
            eviction.take_if(|_| !sound || encoded.arena_bytes() >= before);
        }
    }

    /// The test comes first, since a device could write and let go between the two.
    fn encode(&mut self, test: &MaybePinTest, codecs: &mut Codecs, buffer: &mut PageBuffer) {
        self.outcome = find_pinned(test, &self.sources).and_then(|pinned| {
            let mut encoded = self.encoded.iter_mut().zip(self.kept);
            for source in &self.sources {
                let pages = &mut buffer[..source.pages.len()];
                source.ram.read(source.pages.start, pages)?;
                for (page, (out, kept)) in pages.iter().zip(&mut encoded) {
                    if !(kept && codecs.decoder.matches(out, page)) {
                        codecs.encoder.encode_with_first(source.codecs, page, out);
                    }
                }
            }
            Ok(pinned)
        });
        self.sources.clear();
    }

    /// If `encoded` is complete, a bit for each page that a device holds, and whose copy is void.
    pub fn outcome(&mut self) -> io::Result<u64> {
        let pinned = std::mem::replace(&mut self.outcome, Ok(0))?;
        self.outcome = Ok(pinned);
        Ok(pinned)
    }
}

/// One thread's contexts.
struct Codecs {
    encoder: Encoder,
    decoder: Decoder,
}

impl Codecs {
    fn new() -> Result<Self> {
        let (encoder, decoder) = (Encoder::new()?, Decoder::new()?);
        Ok(Self { encoder, decoder })
    }
}

/// The means to tell pinned pages, or why the host has none.
type MaybePinTest = Result<Arc<PinTest>, String>;

/// One bit for each page of `sources`, set if it is pinned.
fn find_pinned(test: &MaybePinTest, sources: &[Source]) -> io::Result<u64> {
    let Ok(test) = test else { return Ok(0) };
    let (mut pinned, mut slot) = (0, 0);
    for sources in sources.chunk_by(|a, b| Arc::ptr_eq(&a.ram, &b.ram)) {
        let runs = sources.iter().map(|source| source.pages.clone());
        let split = (sources[0].huge_in.as_ref()).map(|reach| |page| reach.split(page));
        let split = split.as_ref().map(|split| split as Split<'_>);
        pinned |= test.pinned(&sources[0].ram, runs.clone(), split)? << slot;
        slot += runs.map(|run| run.len()).sum::<usize>();
    }
    Ok(pinned)
}

/// The worker thread, and the batches that go round between it and the caller, in order.
pub(super) struct Worker {
    to_thread: SyncSender<Batch>,
    from_thread: Receiver<Batch>,
    event: Arc<EventFd>,
    /// How many batches the thread has.
    held: usize,
    spare: Vec<Batch>,
    own_cores: bool,
    unbilled: Duration,
    /// These are for the calling thread.
    codecs: Codecs,
    pin_test: MaybePinTest,
}

impl Worker {
    /// The staging memory that a worker holds.
    pub const BYTES: usize = ((WORKER_BATCHES + 1) * BATCH_PAGES * size_of::<Encoded>())
        .next_multiple_of(4096)
        + PageBuffer::BYTES;

    pub fn start(pin_test: Result<PinTest>) -> Result<Self> {
        let pin_test = pin_test.map(Arc::new).map_err(|why| why.to_string());
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC).during("create an eventfd")?;
        let mut codecs = Codecs::new()?;
        let mut buffer = PageBuffer::new().during("allocate a staging buffer")?;
        let (event, test) = (Arc::new(event), pin_test.clone());
        let work = move |mut batch: Batch| {
            let before = (batch.purpose == Purpose::Visit).then(thread_cpu_time);
            match batch.purpose {
                Purpose::Recode => batch.recode(&mut codecs),
                _ => batch.encode(&test, &mut codecs, &mut buffer),
            }
            batch.cpu = before.map_or(Duration::ZERO, |before| thread_cpu_time() - before);
            batch
        };
        let (to_thread, from_thread) =
            spawn("encoder", Priority::Normal, Arc::clone(&event), work)?;
        Ok(Self {
            to_thread,
            from_thread,
            event,
            held: 0,
            spare: (0..=WORKER_BATCHES).map(|_| Batch::new()).collect(),
            own_cores: false,
            unbilled: Duration::ZERO,
            codecs: Codecs::new()?,
            pin_test,
        })
    }

    pub fn event(&self) -> &Arc<EventFd> {
        &self.event
    }

    pub fn is_full(&self) -> bool {
        self.held == WORKER_BATCHES
    }

    pub fn is_idle(&self) -> bool {
        self.held == 0
    }

    pub fn note_own_cores(&mut self) {
        self.own_cores = true;
    }

    pub fn has_own_cores(&self) -> bool {
        self.own_cores
    }

    /// The CPU time that visits have cost the thread since the last call.
    pub fn take_unbilled(&mut self) -> Duration {
        std::mem::take(&mut self.unbilled)
    }

    pub fn empty_batch(&mut self, purpose: Purpose) -> Batch {
        let batch = self.spare.pop().expect("one more than the thread can hold");
        Batch { purpose, ..batch }
    }

    pub fn recycle(&mut self, mut batch: Batch) {
        batch.ids.clear();
        batch.committed = 0;
        self.unbilled += std::mem::take(&mut batch.cpu);
        self.spare.push(batch);
    }

    /// Encodes a batch on the calling thread.
    pub fn encode_here(&mut self, batch: &mut Batch, buffer: &mut PageBuffer) {
        batch.encode(&self.pin_test, &mut self.codecs, buffer);
    }

    pub fn can_test_pins(&self) -> Result<(), String> {
        self.pin_test.clone().map(drop)
    }

    pub fn sees_huge_pages(&self) -> bool {
        (self.pin_test.as_ref()).is_ok_and(|test| test.sees_huge_pages())
    }

    pub fn find_pinned_here(&self, sources: &[Source]) -> io::Result<u64> {
        find_pinned(&self.pin_test, sources)
    }

    /// What a page would take in the store.
    pub fn stored_bytes(&mut self, codecs: &[Codec], page: &Page) -> usize {
        let mut encoded = Encoded::default();
        self.codecs
            .encoder
            .encode_with_first(codecs, page, &mut encoded);
        encoded.arena_bytes()
    }

    /// Hands a batch to the thread, which is not full.
    pub fn submit(&mut self, batch: Batch) {
        self.held += 1;
        self.to_thread.send(batch).expect("its thread outlives it");
    }

    /// A batch that is done.
    pub fn finished(&mut self) -> Option<Batch> {
        self.from_thread.try_recv().ok().inspect(|_| self.held -= 1)
    }

    /// Like [`Self::finished`], but waits if the thread has one.
    pub fn wait(&mut self) -> Option<Batch> {
        self.held = self.held.checked_sub(1)?;
        self.from_thread.recv().ok()
    }
}
