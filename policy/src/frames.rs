//! When huge pages are made ahead of a guest, and when one that is in use is split.

use std::ops::Range;

/// The most frames that are filled ahead in one go.
const MOST_AHEAD: u32 = 32;
/// Splitting a frame, and joining it again if all of it is hot, takes as long as this many faults.
const FAULTS_PER_SPLIT: u32 = 64;
const MOST_FAULTS: u32 = 64 * FAULTS_PER_SPLIT;

/// Follows a guest that touches new frames in ascending order. Frames are counted by number.
///
/// A frame that is filled raises no fault. So one is left out before each run that is filled ahead,
/// and the guest's fault on that one starts the next run.
#[derive(Clone, Debug, Default)]
pub struct FillAhead {
    expected: Option<u32>,
    frames: u32,
}

impl FillAhead {
    /// Notes a first touch of `frame`, after which `next_empty` is the first with nothing in it.
    /// Returns the frames to fill ahead, `limit` at most.
    pub fn touched(&mut self, frame: u32, next_empty: u32, limit: u32) -> Range<u32> {
        self.frames = match self.expected.replace(next_empty) == Some(frame) {
            true => (2 * self.frames).clamp(1, MOST_AHEAD).min(limit),
            false => 0,
        };
        next_empty + 1..next_empty + 1 + self.frames
    }

    /// How far past a frame it is worth looking for an empty one.
    pub fn reach(&self) -> u32 {
        self.frames + 1
    }
}

/// One touch makes all of a huge page look hot. Splitting it shows which part is, and that pays only
/// while the guest faults on pages that more room would have kept.
#[derive(Clone, Debug, Default)]
pub struct SplitCredit {
    faults: u32,
}

impl SplitCredit {
    /// Notes such a fault.
    pub fn earn(&mut self) {
        self.faults = (self.faults + 1).min(MOST_FAULTS);
    }

    /// Whether a frame should be split, which is then paid for.
    pub fn spend(&mut self) -> bool {
        let left = self.faults.checked_sub(FAULTS_PER_SPLIT);
        left.inspect(|&left| self.faults = left).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_doubles_its_lead_and_a_jump_ends_it() {
        let mut ahead = FillAhead::default();
        let touches = [(0, 1), (1, 2), (2, 4), (4, 7), (7, 12), (40, 41)];
        let filled = touches.map(|(frame, next_empty)| ahead.touched(frame, next_empty, 6));
        assert_eq!(filled, [2..2, 3..4, 5..7, 8..12, 13..19, 42..42]);
    }

    #[test]
    fn only_faults_pay_for_splits_and_a_storm_is_soon_forgotten() {
        let mut credit = SplitCredit::default();
        (1..FAULTS_PER_SPLIT).for_each(|_| credit.earn());
        assert!(!credit.spend());
        (0..1_000_000).for_each(|_| credit.earn());
        assert_eq!((0..).take_while(|_| credit.spend()).count(), 64);
    }
}
