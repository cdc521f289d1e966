//! Evicts a sample of a guest's pages and times their refaults, for [`Survey::curve`].

use arrayvec::ArrayVec;
use bellows_policy::tuning::{COLD_TIER_PERCENT, SURVEY_MIN_STRIDE, SURVEY_PAGES};
use bellows_policy::{BATCH_PAGES, PAGE_BYTES, Survey};

use super::block::{Block, STAGING_BYTES};
use super::eviction::{Encode, Evictor};
use super::guest::Guest;
use super::progress::Progress;
use super::sample::Sample;
use super::worker::Purpose;
use crate::error::{Error, Result};
use crate::pages::states::State;
use crate::protocol::Format;
use crate::units::narrow;

/// Picks one page at random from each stride, among those that hold something.
pub(super) fn start(block: &mut Block, name: &str) -> Result<()> {
    let mut rng = fastrand::Rng::with_seed(narrow(block.clock().as_nanos()));
    let index = block.guests.named(name)?;
    let guest = &mut block.guests[index];
    let (table, usage) = (&guest.pages, guest.pages.store().usage());
    let away: u32 = narrow(usage.compressed_pages + usage.filled_pages + usage.spilled_pages);
    let stride = ((table.counts().resident - table.counts().kept + away) / SURVEY_PAGES)
        .max(SURVEY_MIN_STRIDE);
    let pages = ((0..table.len()).step_by(stride as usize))
        .map(|first| first.saturating_add(rng.u32(..stride)))
        .filter(|&page| page < table.len() && block.states.state(table, page) != State::Absent);
    guest.sample = Some(Sample::new(stride, pages.collect(), guest.faults.latency));
    Ok(())
}

/// Evicts one more batch of a sample.
pub(super) fn step(block: &mut Block, evictor: &mut Evictor) -> Result<Progress> {
    let unfinished = |(guest, index): (&Guest, usize)| {
        let sample = guest.sample.as_ref().filter(|_| guest.is_live())?;
        let pages: ArrayVec<_, BATCH_PAGES> = sample.next_batch().collect();
        (!pages.is_empty()).then_some((index, pages))
    };
    let Some((index, pages)) = block.guests.iter().zip(0..).find_map(unfinished) else {
        return Ok(Progress::Idle);
    };
    evictor.collect_all(block)?;
    let ids = pages.iter().map(|&page| block.guests[index].pages.id(page));
    let chosen = ids.filter(|&id| block.states.pick(id)).collect();
    let progress = evictor.evict(block, chosen, Purpose::Sample, Encode::Here)?;
    for page in pages {
        let bytes = cold_bytes(block, index, page);
        let sample = block.guests[index].sample.as_mut();
        sample.expect("it is unfinished").record(bytes);
    }
    Ok(progress)
}

/// What a page will take once it is cold, whatever form it is in now. None if it is in RAM.
fn cold_bytes(block: &mut Block, index: usize, page: u32) -> Option<u32> {
    let (guest, contents) = (&mut block.guests[index], &mut block.buffer[0]);
    match block.states.state(&guest.pages, page) {
        State::Stored => {}
        State::Absent | State::Inherited => return Some(0),
        State::Spilled => return Some(narrow(PAGE_BYTES)),
        _ => return None,
    }
    if let Err(error) = guest.pages.read_stored(page, contents) {
        guest.fail(error);
    }
    let (format, percent) = match guest.format {
        Format::Auto => (Format::Zstd, COLD_TIER_PERCENT),
        format => (format, 100),
    };
    let bytes = block.worker.stored_bytes(format.codecs(), contents);
    Some(narrow(bytes * 100 / percent))
}

pub(super) fn end(block: &mut Block, name: &str) -> Result<Survey> {
    let index = block.guests.named(name)?;
    let guest = &mut block.guests[index];
    let sample = guest.sample.take().ok_or_else(|| {
        Error::Refused("it rebooted, or its pager was replaced, during the survey".to_owned())
    })?;
    let fixed_bytes = guest.pages.metadata_bytes() + STAGING_BYTES;
    Ok(sample.finish(guest.faults.latency, fixed_bytes))
}
