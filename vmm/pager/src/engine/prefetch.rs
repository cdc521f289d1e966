//! Installs the windows of a long run ahead of the guest.

use bellows_policy::Window;
use bellows_policy::tuning::GUESS_ROOM_BYTES;

use super::block::Block;
use super::install::{self, Installer, Wanted};
use super::progress::Progress;
use super::{fetching, loading};

/// Installs one more window of each guest's run, while the guest works through the last.
pub(super) fn lead(block: &mut Block) -> Progress {
    let mut progress = Progress::Idle;
    for index in 0..block.guests.len() {
        if block.states.budget.room() < GUESS_ROOM_BYTES {
            break;
        }
        let guest = &mut block.guests[index];
        if guest.is_held_for_copy() {
            continue;
        }
        let Some(window) = guest.prefetcher.read_ahead.next_ahead() else {
            continue;
        };
        progress = Progress::Made;
        let start = window.span.start;
        let inside = guest.is_live() && !guest.mapping.is_discarding() && start < guest.pages.len();
        let window = inside.then(|| window.within(guest.mapping.region(start)));
        if !window.is_some_and(|window| install(block, index, &window)) {
            block.guests[index].prefetcher.read_ahead.stop_leading();
        }
    }
    progress
}

fn install(block: &mut Block, guest: usize, window: &Window) -> bool {
    let (access, wanted) = (install::access_to(block, guest, window), Wanted::All);
    let installed = fetching::start(block, guest, window, wanted, access)
        || (Installer::new(block, guest, wanted).install(window, access)).is_ok();
    if installed && block.states.budget.room() >= GUESS_ROOM_BYTES {
        loading::start(block, guest, window, wanted);
    }
    installed
}
