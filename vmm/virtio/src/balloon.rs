//! The memory balloon.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use virtio_bindings::virtio_ids::VIRTIO_ID_BALLOON;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

use crate::buffer::{Buffer, Span};
use crate::device::{Backend, Config, Features, Profile, Wait};
use crate::discard::{PAGE_BYTES, discard};
use crate::queue::Queue;
use crate::signals::Signals;
use crate::warn::warn;
use crate::worker::lock;

// `virtio-bindings` does not cover the balloon.
const F_STATISTICS: u32 = 1;
const F_DEFLATE_ON_OOM: u32 = 2;
const F_PAGE_POISON: u32 = 4;
const F_REPORTING: u32 = 5;
const CONFIG_ACTUAL: u64 = 4;
const CONFIG_POISON: u64 = 12;
const STATISTIC_AVAILABLE: u16 = 6;
const STATISTIC_BYTES: usize = 10;

const INFLATE_QUEUE: usize = 0;
const DEFLATE_QUEUE: usize = 1;
const STATISTICS_QUEUE: usize = 2;

const STATISTICS_INTERVAL: Duration = Duration::from_secs(1);
const MAX_STATISTICS: usize = 64;
/// Page numbers sorted at a time. Linux sends 256 in a request.
const BATCH_PAGES: usize = 4096;

/// What the guest last said about its balloon. It may be lying.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct BalloonReport {
    /// The memory in the balloon, at most the guest's RAM.
    pub size_bytes: u64,
    /// The memory the guest could use without swapping, at most its RAM, once it has said.
    pub available_bytes: Option<u64>,
    /// How long ago `available_bytes` arrived, or zero if it has not.
    pub available_age: Duration,
}

/// The host's end of a balloon. Its target outlives resets and reboots.
#[derive(Clone, Default)]
pub struct BalloonHandle(Arc<Mutex<State>>);

/// Never locked across a system call or an access to guest RAM.
#[derive(Default)]
struct State {
    target_pages: u32,
    ram_pages: u64,
    signals: Weak<Signals>,
    guest: GuestState,
}

#[derive(Default)]
struct GuestState {
    actual_pages: u32,
    poison: u32,
    available: Option<(u64, Instant)>,
}

impl BalloonHandle {
    /// Asks the guest to hold `bytes` in its balloon, rounded down to whole pages.
    pub fn set_target(&self, bytes: u64) {
        let pages = u32::try_from(bytes / PAGE_BYTES).unwrap_or(u32::MAX);
        let previous = std::mem::replace(&mut lock(&self.0).target_pages, pages);
        // An unchanged target is announced too: a guest that deflated on OOM waits to be told.
        if previous != 0 || pages != 0 {
            self.announce_target();
        }
    }

    /// The balloon's state now.
    pub fn report(&self) -> BalloonReport {
        let (ram_pages, actual_pages, available) = {
            let state = lock(&self.0);
            (
                state.ram_pages,
                state.guest.actual_pages,
                state.guest.available,
            )
        };
        BalloonReport {
            size_bytes: ram_pages.min(actual_pages.into()) * PAGE_BYTES,
            available_bytes: available.map(|(bytes, _)| bytes.min(ram_pages * PAGE_BYTES)),
            available_age: available.map_or(Duration::ZERO, |(_, at)| at.elapsed()),
        }
    }

    fn announce_target(&self) {
        let signals = lock(&self.0).signals.upgrade();
        if let Some(signals) = signals {
            signals.config_changed();
        }
    }
}

impl Config for BalloonHandle {
    fn bytes(&self) -> Vec<u8> {
        let state = lock(&self.0);
        let fields = [
            state.target_pages,
            state.guest.actual_pages,
            0,
            state.guest.poison,
        ];
        fields.map(u32::to_le_bytes).concat()
    }

    fn write(&self, offset: u64, data: &[u8]) {
        let guest = &mut lock(&self.0).guest;
        match (offset, data.try_into().map(u32::from_le_bytes)) {
            (CONFIG_ACTUAL, Ok(value)) => guest.actual_pages = value,
            (CONFIG_POISON, Ok(value)) => guest.poison = value,
            _ => {}
        }
    }

    fn reset(&self) {
        lock(&self.0).guest = GuestState::default();
    }

    fn restore(&self, bytes: &[u8]) -> io::Result<()> {
        let (&[target, actual, _, poison], []) = bytes.as_chunks() else {
            let message = format!("its configuration has {} bytes", bytes.len());
            return Err(io::Error::other(message));
        };
        {
            let mut state = lock(&self.0);
            state.target_pages = u32::from_le_bytes(target);
            state.guest.actual_pages = u32::from_le_bytes(actual);
            state.guest.poison = u32::from_le_bytes(poison);
        }
        // The save may have come between a new target and its announcement.
        if target != actual {
            self.announce_target();
        }
        Ok(())
    }
}

/// A balloon with statistics, deflate-on-OOM and free page reporting.
///
/// Pages are discarded before their request is acknowledged, so never after the guest reuses them.
pub struct Balloon {
    handle: BalloonHandle,
    features: Features,
    /// The statistics buffer, and when to hand it back to be filled again.
    held: Option<(u16, Instant)>,
}

impl Balloon {
    /// Creates the device. Once started, it replaces any earlier one on `handle`.
    pub fn new(handle: BalloonHandle) -> Self {
        Self {
            handle,
            features: Features::default(),
            held: None,
        }
    }

    fn inflate(&self, mut numbers: Buffer, memory: &GuestMemoryMmap) -> io::Result<()> {
        let count = numbers.len() / 4;
        if count as u64 > lock(&self.handle.0).ram_pages {
            return Err(io::Error::other(format!(
                "{count} pages are more than the guest has"
            )));
        }
        let mut batch = [0; BATCH_PAGES * 4];
        for done in (0..count).step_by(BATCH_PAGES) {
            let batch = &mut batch[..BATCH_PAGES.min(count - done) * 4];
            numbers.get(memory, batch)?;
            let pages = batch
                .as_chunks()
                .0
                .iter()
                .map(|&bytes| u64::from(u32::from_le_bytes(bytes)));
            discard(memory, pages.map(|page| page..page + 1).collect())?;
        }
        Ok(())
    }

    fn discard_free(&self, free: &Buffer, memory: &GuestMemoryMmap) -> io::Result<()> {
        // A discarded page reads as zeros, which a guest that checks its poison calls corruption.
        if self.features.has(F_PAGE_POISON) && lock(&self.handle.0).guest.poison != 0 {
            return Ok(());
        }
        free.check(memory)?;
        let whole_pages = |span: &Span| {
            span.start.div_ceil(PAGE_BYTES)..(span.start + span.len as u64) / PAGE_BYTES
        };
        discard(memory, free.spans().iter().map(whole_pages).collect())
    }

    fn poll_statistics(&mut self, queue: &mut Queue, memory: &GuestMemoryMmap) -> io::Result<()> {
        if let Some((head, _)) = self.held.take_if(|(_, due)| *due <= Instant::now()) {
            queue.complete(head, 0)?;
        }
        if self.held.is_none()
            && let Some(request) = queue.pop()?
        {
            log_failure(self.record_statistics(request.readable, memory));
            self.held = Some((request.head, Instant::now() + STATISTICS_INTERVAL));
        }
        Ok(())
    }

    fn record_statistics(&self, mut entries: Buffer, memory: &GuestMemoryMmap) -> io::Result<()> {
        for _ in 0..MAX_STATISTICS.min(entries.len() / STATISTIC_BYTES) {
            let mut entry = [0; STATISTIC_BYTES];
            entries.get(memory, &mut entry)?;
            let [low, high, value @ ..] = entry;
            if u16::from_le_bytes([low, high]) == STATISTIC_AVAILABLE {
                let available = (u64::from_le_bytes(value), Instant::now());
                lock(&self.handle.0).guest.available = Some(available);
            }
        }
        Ok(())
    }
}

impl Backend for Balloon {
    fn attach(&mut self, memory: &GuestMemoryMmap, signals: &Arc<Signals>) -> Profile {
        let mut state = lock(&self.handle.0);
        state.ram_pages = memory.iter().map(|region| region.len() / PAGE_BYTES).sum();
        state.signals = Arc::downgrade(signals);
        state.guest = GuestState::default();
        Profile {
            name: "balloon",
            id: VIRTIO_ID_BALLOON,
            // Without page poison, Linux turns reporting off when it runs with `init_on_free`.
            features: Features::of(&[F_STATISTICS, F_DEFLATE_ON_OOM, F_PAGE_POISON, F_REPORTING]),
            queues: 4,
            config: Box::new(self.handle.clone()),
        }
    }

    fn activate(&mut self, features: Features) {
        self.features = features;
        self.held = None;
        // The target may have been set after the driver read it, but before it took interrupts.
        if lock(&self.handle.0).target_pages != 0 {
            self.handle.announce_target();
        }
    }

    fn serve(&mut self, queues: &mut [Queue], memory: &GuestMemoryMmap) -> io::Result<Wait> {
        while let Some(request) = queues[INFLATE_QUEUE].pop()? {
            log_failure(self.inflate(request.readable, memory));
            queues[INFLATE_QUEUE].complete(request.head, 0)?;
        }
        // A deflated page comes back by itself, when the guest next touches it.
        while let Some(request) = queues[DEFLATE_QUEUE].pop()? {
            queues[DEFLATE_QUEUE].complete(request.head, 0)?;
        }
        let statistics = self.features.has(F_STATISTICS);
        if statistics {
            self.poll_statistics(&mut queues[STATISTICS_QUEUE], memory)?;
        }
        if self.features.has(F_REPORTING) {
            // Linux numbers only the queues whose features were agreed.
            let queue = &mut queues[STATISTICS_QUEUE + usize::from(statistics)];
            while let Some(request) = queue.pop()? {
                log_failure(self.discard_free(&request.writable, memory));
                queue.complete(request.head, 0)?;
            }
        }
        Ok(Wait {
            until: self.held.map(|(_, due)| due),
            ..Wait::NOTHING
        })
    }
}

/// Balloon requests carry no status, so one that fails is acknowledged like any other.
fn log_failure(result: io::Result<()>) {
    if let Err(error) = result {
        warn("balloon", error);
    }
}
