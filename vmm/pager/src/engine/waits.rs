//! Shares out the time in which a guest waited for its pager.

use std::ops::Range;
use std::time::Instant;

use crate::pages::table::Location;
use crate::protocol::FaultWaits;
use crate::units::narrow;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cause {
    Compressed,
    Spilled,
    Room,
    Other,
}

impl Cause {
    /// Of a fault that has room for its page.
    pub fn of(location: Location) -> Self {
        match location {
            Location::Absent => Self::Other,
            Location::Filled | Location::Compressed | Location::Inherited => Self::Compressed,
            Location::Spilled(_) => Self::Spilled,
        }
    }
}

#[derive(Default)]
pub(super) struct Waits {
    totals: FaultWaits,
    counted_to: Option<Instant>,
}

impl Waits {
    /// Counts the part of a wait that no earlier call has covered. Each ends no sooner than the last.
    pub fn count(&mut self, cause: Cause, wait: Range<Instant>) {
        let counted_to = self.counted_to.replace(wait.end).unwrap_or(wait.start);
        let total = match cause {
            Cause::Compressed => &mut self.totals.compressed_ns,
            Cause::Spilled => &mut self.totals.spilled_ns,
            Cause::Room => &mut self.totals.room_ns,
            Cause::Other => &mut self.totals.other_ns,
        };
        *total += narrow::<u64>((wait.end - wait.start.max(counted_to)).as_nanos());
    }

    pub fn totals(&self) -> FaultWaits {
        self.totals
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn an_instant_counts_once_and_a_gap_not_at_all() {
        let (start, mut waits) = (Instant::now(), Waits::default());
        let at = |nanos| start + Duration::from_nanos(nanos);
        waits.count(Cause::Room, at(0)..at(100));
        waits.count(Cause::Spilled, at(0)..at(130));
        waits.count(Cause::Compressed, at(50)..at(137));
        waits.count(Cause::Other, at(1000)..at(1002));
        let expected = FaultWaits {
            room_ns: 100,
            spilled_ns: 30,
            compressed_ns: 7,
            other_ns: 2,
        };
        assert_eq!(waits.totals(), expected);
    }
}
