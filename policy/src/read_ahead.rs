//! Spots runs of faults, so that one round trip installs many pages.

use std::ops::Range;

use crate::BATCH_PAGES;

/// Runs followed at once: several vCPUs, each with a source and a destination.
const STREAMS: usize = 16;
/// Resident pages raise no fault, so a run may step over this many.
const GAP: u32 = 4;
/// First touches are filled in aligned groups of at least this many pages.
const FIRST_TOUCH_PAGES: u32 = 16;

/// The pages that a run's latest fault installed.
#[derive(Clone, Copy, Default)]
struct Stream {
    start: u32,
    end: u32,
}

/// Predicts, for one VM, which pages to install along with a faulting one.
#[derive(Default)]
pub struct ReadAhead {
    /// Most recently continued first.
    streams: [Stream; STREAMS],
}

impl ReadAhead {
    /// The pages to install for a fault on `page`: always that page, and at most a batch.
    ///
    /// `roomy_first_touch` says that the page holds nothing yet and the block has DRAM to spare.
    /// The window may reach past the end of memory.
    pub fn window(&mut self, page: u32, roomy_first_touch: bool) -> Range<u32> {
        let found = self.streams.iter().enumerate().find_map(|(index, stream)| {
            let len = ((stream.end - stream.start) * 4).min(BATCH_PAGES as u32);
            if len == 0 {
                None
            } else if page >= stream.end && page - stream.end < GAP {
                Some((index, page..page.saturating_add(len)))
            } else if page < stream.start && stream.start - page <= GAP {
                Some((index, (page + 1).saturating_sub(len)..page + 1))
            } else {
                None
            }
        });
        let (index, window) = found.unwrap_or_else(|| {
            let len = if roomy_first_touch {
                FIRST_TOUCH_PAGES
            } else {
                1
            };
            let start = page - page % len;
            (STREAMS - 1, start..start.saturating_add(len))
        });
        self.streams[..=index].rotate_right(1);
        self.streams[0] = Stream {
            start: window.start,
            end: window.end,
        };
        window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_widens_to_a_batch_in_either_direction() {
        let mut ahead = ReadAhead::default();
        let up = [100, 101, 105, 121, 185].map(|page| ahead.window(page, false));
        assert_eq!(up, [100..101, 101..105, 105..121, 121..185, 185..249]);
        let down = [900, 899, 895].map(|page| ahead.window(page, false));
        assert_eq!(down, [900..901, 896..900, 880..896]);
    }

    #[test]
    fn scattered_faults_install_one_page_and_do_not_end_a_run() {
        let mut ahead = ReadAhead::default();
        ahead.window(10, false);
        for page in [5000, 70, 9000, 400] {
            assert_eq!(ahead.window(page, false), page..page + 1);
        }
        assert_eq!(ahead.window(11, false), 11..15);
    }

    #[test]
    fn first_touches_are_grouped_only_while_there_is_room() {
        assert_eq!(ReadAhead::default().window(37, true), 32..48);
        assert_eq!(ReadAhead::default().window(37, false), 37..38);
    }
}
