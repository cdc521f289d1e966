//! What one VM has shown about its accesses: which guesses are good, and whether its scans write.

use std::time::Instant;

use bellows_policy::tuning::{LEND_BAN_WINDOWS, PROBE_SPACING, PROBE_TIME};
use bellows_policy::{Guess, Place, ReadAhead};

use crate::mapping::Mapping;
use crate::pages::states::PageStates;
use crate::pages::table::PageTable;
use crate::protocol::Tracking;

#[derive(Default)]
pub(super) struct Prefetcher {
    pub read_ahead: ReadAhead,
    probe: Option<Probe>,
    /// What the count of promoted pages must reach before the next probe.
    next_probe: u64,
    /// How many more windows of its scans are not to be lent.
    lending_ban: u32,
}

/// A page that was installed on a guess and then unmapped, so that a touch shows.
struct Probe {
    page: u32,
    guess: Guess,
    due: Instant,
}

impl Prefetcher {
    /// Judges the probe if it is due. Says whether another can be placed.
    pub fn can_probe(
        &mut self,
        states: &PageStates,
        table: &PageTable,
        mapping: &Mapping,
        now: Instant,
    ) -> bool {
        if let Some(Probe { page, guess, .. }) = self.probe.take_if(|probe| now >= probe.due)
            // Once it has been armed or evicted, its touch no longer shows.
            && let Place::Fresh | Place::Hot = states.recency().place(table.id(page))
        {
            (self.read_ahead).report(guess, mapping.mapped(page..page + 1) == 1);
        }
        self.probe.is_none()
            && table.counts().promoted_pages >= self.next_probe
            && mapping.tracking() == Tracking::ReadsAndWrites
    }

    /// Notes a try at a probe, and the page if it could be unmapped.
    pub fn probed(&mut self, table: &PageTable, page: Option<u32>, guess: Guess, now: Instant) {
        self.next_probe = table.counts().promoted_pages + PROBE_SPACING;
        let due = now + PROBE_TIME;
        self.probe = page.map(|page| Probe { page, guess, due });
    }

    pub fn ban_lending(&mut self) {
        self.lending_ban = LEND_BAN_WINDOWS;
    }

    /// Counts a window of a scan, and says whether it may be lent.
    pub fn may_lend(&mut self) -> bool {
        let banned = self.lending_ban > 0;
        self.lending_ban = self.lending_ban.saturating_sub(1);
        !banned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_bans_lending_for_a_while() {
        let mut prefetcher = Prefetcher::default();
        assert!(prefetcher.may_lend());
        prefetcher.ban_lending();
        assert_eq!(
            (0..).find(|_| prefetcher.may_lend()),
            Some(LEND_BAN_WINDOWS)
        );
    }
}
