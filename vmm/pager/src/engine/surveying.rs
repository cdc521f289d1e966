//! Evicts a sample of a guest's pages and times their refaults, for [`Survey::curve`].

use std::time::{Duration, Instant};

use bellows_compressor::{Location, PageIndex};
use bellows_policy::{BATCH_PAGES, PAGE_BYTES, Place, SampledPage, Survey};

use super::{Engine, Guest, Progress, STAGING_BYTES};
use crate::{Error, FaultLatency, Format, Result};

const SAMPLE_PAGES: u32 = 2048;
/// A denser sample of a small guest would slow it, and look like a run to read-ahead.
const MIN_STRIDE: u32 = 16;
/// The density of the cold tier over that of zstd page by page: the least in `docs/performance.md`.
const COLD_TIER_PERCENT: usize = 120;

struct Watched {
    page: u32,
    /// Since when it has been away.
    left: Option<Instant>,
    outcome: SampledPage,
}

/// A survey that is under way.
pub(super) struct Watch {
    stride: u32,
    /// In order.
    pages: Vec<Watched>,
    /// How many of them have been dealt with.
    started: usize,
    since: Instant,
    faults_before: FaultLatency,
}

impl Watch {
    /// Notes that a page has been installed.
    pub fn installed(&mut self, page: u32) {
        if let Ok(at) = self.pages.binary_search_by_key(&page, |page| page.page)
            && let Some(left) = self.pages[at].left.take()
        {
            self.pages[at].outcome.refault = Some(left.elapsed());
        }
    }
}

impl Engine {
    /// Picks one page at random from each stride, among those that hold something.
    pub fn start_survey(&mut self, name: &str) -> Result<()> {
        let index = self.position(name)?;
        let guest = &mut self.guests[index];
        let usage = guest.store.usage();
        let away = usage.compressed_pages + usage.filled_pages + usage.spilled_pages;
        let stride = ((guest.resident + away as u32) / SAMPLE_PAGES).max(MIN_STRIDE);
        let mut rng = fastrand::Rng::with_seed(self.started.elapsed().as_nanos() as u64);
        let pages = (0..guest.pages())
            .step_by(stride as usize)
            .map(|first| first.saturating_add(rng.u32(..stride)))
            .filter(|&page| page < guest.pages())
            .filter(|&page| {
                self.recency.place(guest.id(page)) != Place::Away
                    || guest.location(page) != Location::Absent
            })
            .map(|page| Watched {
                page,
                left: None,
                outcome: SampledPage {
                    stored_bytes: PAGE_BYTES as u32,
                    refault: None,
                },
            });
        guest.watch = Some(Watch {
            stride,
            pages: pages.collect(),
            started: 0,
            since: Instant::now(),
            faults_before: guest.fault_latency,
        });
        Ok(())
    }

    /// Evicts one more batch of a sample. A page that stays in RAM counts at its full size.
    pub(super) fn continue_survey(&mut self) -> Result<Progress> {
        let unfinished = |guest: &Guest| {
            let watch = guest.watch.as_ref();
            guest.is_live() && watch.is_some_and(|watch| watch.started < watch.pages.len())
        };
        let Some(index) = self.guests.iter().position(unfinished) else {
            return Ok(Progress::Idle);
        };
        self.drain_batches()?;
        let mut watch = self.guests[index].watch.take().expect("it is unfinished");
        let batch = watch.started..watch.pages.len().min(watch.started + BATCH_PAGES);
        self.picks.chosen.clear();
        for watched in &watch.pages[batch.clone()] {
            let id = self.guests[index].id(watched.page);
            if let Place::Fresh | Place::Watched | Place::Hot = self.recency.place(id) {
                self.recency.put(id, Place::Leaving);
                self.picks.chosen.push(id);
            }
        }
        let progress = self.evict_sample()?;
        for watched in &mut watch.pages[batch.clone()] {
            if self.recency.place(self.guests[index].id(watched.page)) == Place::Away {
                watched.outcome.stored_bytes = self.cold_bytes(index, watched.page);
                watched.left = Some(Instant::now());
            }
        }
        watch.started = batch.end;
        self.guests[index].watch = Some(watch);
        Ok(progress)
    }

    /// What an away page will take once it is cold, whatever form it is in now.
    fn cold_bytes(&mut self, index: usize, page: u32) -> u32 {
        let (guest, contents) = (&mut self.guests[index], &mut self.buffer[0]);
        match guest.location(page) {
            Location::Absent => return 0,
            Location::Spilled(_) => return PAGE_BYTES as u32,
            Location::Filled | Location::Compressed => {}
        }
        if let Err(error) = guest.store.read(PageIndex(page), contents) {
            guest.fail(error);
        }
        let (format, percent) = match guest.options.format {
            Format::Auto => (Format::Zstd, COLD_TIER_PERCENT),
            format => (format, 100),
        };
        (self.pipeline.stored_bytes(format.codecs(), contents) * 100 / percent) as u32
    }

    pub fn end_survey(&mut self, name: &str) -> Result<Survey> {
        let index = self.position(name)?;
        let guest = &mut self.guests[index];
        let watch = guest.watch.take().ok_or_else(|| {
            Error::Refused("it rebooted, or its pager was replaced, during the survey".to_owned())
        })?;
        let (before, after) = (watch.faults_before, guest.fault_latency);
        let count = |latency: FaultLatency| latency.buckets.iter().sum::<u64>();
        Ok(Survey {
            stride: watch.stride,
            pages: watch.pages.iter().map(|page| page.outcome).collect(),
            window: watch.since.elapsed(),
            faults: count(after) - count(before),
            fault_time: Duration::from_nanos(after.total_ns - before.total_ns),
            fixed_bytes: guest.metadata_bytes() + STAGING_BYTES,
        })
    }
}
