//! What one VM's frames are waiting for: to be filled, joined, or searched for bloat.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::ops::Range;
use std::time::{Duration, Instant};

use bellows_policy::FillAhead;
use bellows_policy::tuning::JOIN_AFTER;

/// A frame is known by its first page.
#[derive(Default)]
pub(super) struct Framing {
    /// Its RAM may be put on huge pages.
    pub is_on: bool,
    pub ahead: FillAhead,
    /// The pages of the frames to fill next.
    pub to_fill: Range<u32>,
    /// No frame is filled before then, since the host had no huge page.
    pub fill_at: Option<Instant>,
    /// Nor is one joined before then.
    pub join_at: Option<Instant>,
    /// Whole frames that are not huge, by when each is looked at, and how long each last had to wait.
    queue: BinaryHeap<Reverse<(Instant, u32)>>,
    pauses: BTreeMap<u32, Duration>,
    /// Frames that may hold zeros which the guest never asked for.
    pub unexamined: BTreeSet<u32>,
    /// Such pages that have been found.
    pub bloat: Vec<u32>,
}

impl Framing {
    /// Has a frame that has become whole looked at soon, unless it is waiting already.
    pub fn consider(&mut self, frame: u32, now: Instant) {
        if !self.pauses.contains_key(&frame) {
            self.put_off(frame, JOIN_AFTER.start / 2, now);
        }
    }

    /// Has it looked at again, after twice the `last` pause.
    pub fn put_off(&mut self, frame: u32, last: Duration, now: Instant) {
        let pause = (2 * last).min(JOIN_AFTER.end);
        if self.pauses.insert(frame, pause).is_none() {
            self.queue.push(Reverse((now + pause, frame)));
        }
    }

    /// When [`Self::next_due`] will have something.
    pub fn due_at(&self) -> Option<Instant> {
        let Reverse((due, _)) = self.queue.peek()?;
        Some(*due).max(self.join_at)
    }

    /// A frame whose time has come, with the pause that it has had.
    pub fn next_due(&mut self, now: Instant) -> Option<(u32, Duration)> {
        self.due_at().filter(|&due| due <= now)?;
        let Reverse((_, frame)) = self.queue.pop()?;
        self.pauses.remove_entry(&frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_waits_once_and_longer_each_time() {
        let (mut framing, now, pause) = (Framing::default(), Instant::now(), JOIN_AFTER.start);
        (0..2).for_each(|_| framing.consider(512, now));
        assert_eq!(framing.next_due(now), None);
        assert_eq!(framing.next_due(now + pause), Some((512, pause)));
        assert_eq!(framing.due_at(), None);
        framing.put_off(512, pause, now);
        assert_eq!(framing.due_at(), Some(now + 2 * pause));
        framing.join_at = Some(now + 9 * pause);
        assert_eq!(framing.next_due(now + 8 * pause), None);
    }
}
