//! Installs pages ahead of the guest, and finds out whether the guesses behind them are good.

use std::time::{Duration, Instant};

use bellows_policy::{BATCH_PAGES, Guess, PAGE_BYTES, Place, Window};

use super::aging::can_unmap;
use super::faults::Wanted;
use super::{Engine, Guest, Progress};

/// How long the guest has to touch a probe. Also the least time between probes.
const PROBE_TIME: Duration = Duration::from_millis(25);
/// Pages installed between probes, so that guesses made only to be probed add little.
const PROBE_SPACING: u64 = 256;

/// A page that was installed on a guess and then unmapped, so that a touch shows.
pub(super) struct Probe {
    page: u32,
    guess: Guess,
    due: Instant,
}

impl Guest {
    /// Whether pages may be installed ahead of its faults now.
    pub(super) fn takes_guesses(&mut self) -> bool {
        self.is_live() && !self.is_discarding()
    }
}

impl Engine {
    /// Guesses leave room for a fault.
    pub(super) fn has_room_to_guess(&self) -> bool {
        self.block.room() >= 2 * BATCH_PAGES as u64 * PAGE_BYTES
    }

    /// Installs one more window of a long run, while its guest works through the last.
    pub(super) fn lead(&mut self) -> Progress {
        let mut progress = Progress::Idle;
        for index in 0..self.guests.len() {
            if !self.has_room_to_guess() {
                break;
            }
            let guest = &mut self.guests[index];
            let Some(window) = guest.read_ahead.next_ahead() else {
                continue;
            };
            progress = Progress::Made;
            let inside = guest.takes_guesses() && window.span.start < guest.pages();
            let window = inside.then(|| {
                window
                    .clone()
                    .within(&guest.region(window.span.start).pages)
            });
            if window.is_none_or(|window| {
                !self.offload_window(index, &window)
                    && (self.install_guess(index, &window, Wanted::All, None)).is_err()
            }) {
                self.guests[index].read_ahead.stop_leading();
            }
        }
        progress
    }

    /// Judges the guest's probe if it is due. Says whether another can be placed.
    pub(super) fn can_probe(&mut self, index: usize, now: Instant) -> bool {
        let guest = &mut self.guests[index];
        if let Some(Probe { page, guess, .. }) = guest.probe.take_if(|probe| now >= probe.due)
            // Once it has been armed or evicted, its touch no longer shows.
            && matches!(self.recency.place(guest.id(page)), Place::Fresh | Place::Hot)
        {
            let used = guest
                .tracker
                .mapped(guest.host_range(page..page + 1))
                .is_ok_and(|bits| bits == 1);
            guest.read_ahead.report(guess, used);
        }
        guest.probe.is_none()
            && guest.promoted_pages >= guest.next_probe
            && guest.tracking == crate::Tracking::ReadsAndWrites
    }

    /// The page of a window to judge its guess by, before the window is installed: one of those in
    /// the middle, as the guest is quick to reach the near end and runs stop before the far end.
    pub(super) fn pick_probe(
        &self,
        index: usize,
        window: &Window,
        wanted: Wanted,
        fault: u32,
    ) -> Option<u32> {
        let guessed = || {
            window
                .pages()
                .filter(|&page| page != fault && self.wants(index, page, wanted))
        };
        guessed().nth(guessed().count() / 2)
    }

    pub(super) fn place_probe(&mut self, index: usize, page: u32, guess: Guess, now: Instant) {
        let guest = &mut self.guests[index];
        guest.next_probe = guest.promoted_pages + PROBE_SPACING;
        let installed = self.recency.place(guest.id(page)) != Place::Away;
        if installed
            && can_unmap(guest)
            && guest
                .tracker
                .unmap(&[guest.host_range(page..page + 1)])
                .is_ok()
        {
            guest.probe = Some(Probe {
                page,
                guess,
                due: now + PROBE_TIME,
            });
        }
    }
}
