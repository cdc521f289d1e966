//! Has the worker decode windows that are read ahead, where it has cores of its own.
//!
//! The worker gets copies. Which pages are installed is decided only when they are back, and a
//! copy is used only if its page has not been evicted again since.

use bellows_compressor::{Page, PageIndex};
use bellows_policy::{PageId, Window};

use super::faults::Wanted;
use super::worker::{Batch, Purpose};
use super::{Engine, owner};

impl Batch {
    /// The contents of an away page whose latest eviction is `eviction`, if they are here.
    pub fn decoded(&self, id: PageId, eviction: u32) -> Option<&Page> {
        let slot = self.ids.binary_search(&id).ok()?;
        (self.evictions[slot] == Some(eviction)).then(|| self.encoded[slot].expanded())
    }
}

impl Engine {
    pub fn offload(&mut self) {
        self.offloading = true;
    }

    /// Queues a window for the worker. False if this thread must see to it.
    pub(super) fn offload_window(&mut self, index: usize, window: &Window) -> bool {
        if !self.offloading {
            return false;
        }
        if self.pipeline.is_full() {
            self.work.offload_fallbacks += 1;
            return false;
        }
        let (guest, mut batch) = (&self.guests[index], self.pipeline.empty_batch());
        for page in window.pages() {
            let (id, slot) = (guest.id(page), batch.ids.len());
            if self.wants(index, page, Wanted::All)
                && (guest.store).export(PageIndex(page), &mut batch.encoded[slot])
            {
                batch.ids.push(id);
                batch.evictions[slot] = Some(self.recency.eviction(id));
            }
        }
        if batch.ids.is_empty() {
            self.pipeline.recycle(batch);
            return false;
        }
        batch.purpose = Purpose::Prefetch(window.clone());
        self.work.offloaded_batches += 1;
        self.pipeline.submit(batch);
        true
    }

    /// Installs a window that has come back, if it is still a good time for guesses.
    pub(super) fn install_decoded(&mut self, batch: Batch, window: &Window) {
        let index = owner(&self.guests, batch.ids[0]);
        self.decoded = Some(batch);
        let welcome = self.guests[index].takes_guesses() && self.has_room_to_guess();
        if !welcome || (self.install_guess(index, window, Wanted::All, None)).is_err() {
            self.guests[index].read_ahead.stop_leading();
        }
        let batch = self.decoded.take().expect("it was put there above");
        self.pipeline.recycle(batch);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_from_before_the_latest_eviction_is_not_used() {
        let mut batch = Batch::new();
        batch.ids.extend([PageId(5), PageId(6)]);
        batch.evictions[..2].copy_from_slice(&[Some(40), None]);
        let found = [(5, 40), (5, 41), (6, 40), (7, 40)]
            .map(|(id, eviction)| batch.decoded(PageId(id), eviction).is_some());
        assert_eq!(found, [true, false, false, false]);
    }
}
