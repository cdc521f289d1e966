//! One attached VM: its parts, and whether it can go on.

use std::collections::VecDeque;
use std::fmt::Display;
use std::time::{Duration, Instant};

use bellows_policy::Window;

use super::arrivals::Arrivals;
use super::capture::Capture;
use super::cooling::Cooling;
use super::errand::Load;
use super::framing::Framing;
use super::prefetcher::Prefetcher;
use super::progress::Progress;
use super::sample::Sample;
use super::waits::{Cause, Waits};
use crate::mapping::Mapping;
use crate::pages::table::{Location, PageTable};
use crate::protocol::{FaultLatency, Format};
use crate::sys::uffd::Refusal;

pub(crate) struct Guest {
    pub name: String,
    pub pages: PageTable,
    pub mapping: Mapping,
    pub(super) format: Format,
    pub(super) faults: Faults,
    pub(super) arrivals: Arrivals,
    /// Spilled pages that have been read, and are yet to be installed.
    pub(super) loaded: Vec<Load>,
    pub(super) framing: Framing,
    pub(super) prefetcher: Prefetcher,
    pub(super) cooling: Cooling,
    /// How far its table has been searched for lz4 pages.
    pub(super) recoded_to: u32,
    pub(super) sample: Option<Sample>,
    /// How far the working set of its snapshot has been installed, while that goes on.
    pub(super) warmed_to: Option<u32>,
    pub(super) capture: Option<Capture>,
    /// The VMM has exited or dropped its mapping.
    gone: bool,
    failure: Option<String>,
}

#[derive(Default)]
pub(super) struct Faults {
    /// Those that have been read and not answered, oldest first. A thread has one at most.
    pub waiting: VecDeque<Fault>,
    pub latency: FaultLatency,
    pub waits: Waits,
    pub on_compressed_pages: u64,
}

/// A thread of the VMM or of a back end that waits for a page.
pub(super) struct Fault {
    pub page: u32,
    /// It ran into write protection, not a hole.
    pub protected: bool,
    /// The pages to install with it, once they have been chosen.
    pub window: Option<Window>,
    pub since: Instant,
    /// What it waited for when it was last tried.
    pub cause: Cause,
    /// Where its page was when that was sent for.
    pub found: Option<Found>,
}

#[derive(Clone, Copy)]
pub(super) struct Found {
    pub location: Location,
    pub away_for: Duration,
    pub would_have_stayed: bool,
}

impl Fault {
    pub fn new(page: u32, protected: bool, since: Instant) -> Self {
        Self {
            page,
            protected,
            window: None,
            since,
            cause: Cause::Other,
            found: None,
        }
    }
}

impl Guest {
    pub(super) fn new(name: String, pages: PageTable, mapping: Mapping, format: Format) -> Self {
        let mut faults = Faults::default();
        faults.waiting.reserve(256);
        Self {
            name,
            pages,
            mapping,
            format,
            faults,
            arrivals: Arrivals::default(),
            loaded: Vec::new(),
            framing: Framing::default(),
            prefetcher: Prefetcher::default(),
            cooling: Cooling::new(),
            recoded_to: 0,
            sample: None,
            warmed_to: None,
            capture: None,
            gone: false,
            failure: None,
        }
    }

    /// Whether nothing may be installed in the place of a page, until an errand is back.
    pub(super) fn is_with_courier(&self, page: u32) -> bool {
        self.arrivals.has(page) || self.mapping.joining.contains(&page)
    }

    /// Whether its RAM file may have pages that are not on the books yet.
    pub(super) fn is_ahead_of_books(&self) -> bool {
        self.arrivals.tickets().next().is_some() || !self.mapping.joining.is_empty()
    }

    /// Whether there is a point in moving its pages.
    pub(super) fn is_live(&self) -> bool {
        !self.gone && self.failure.is_none()
    }

    /// Why its memory cannot be copied, if it cannot.
    pub(super) fn obstacle_to_copy(&self) -> Option<String> {
        let obstacle = match () {
            () if self.gone => Some("its VMM has ended"),
            () if !self.mapping.views().is_empty() => Some("another process maps its memory"),
            () => None,
        };
        self.failure().or(obstacle.map(str::to_owned))
    }

    /// Whether it has to wait for a copy of its memory to catch up, before it changes another page.
    pub(super) fn is_held_for_copy(&self) -> bool {
        (self.capture.as_ref()).is_some_and(|it| it.holds_guest(self.pages.owed_pages()))
    }

    pub(super) fn failure(&self) -> Option<String> {
        self.failure.clone()
    }

    /// Stops serving the guest for good. Its faults wait until the supervisor stops it.
    pub(super) fn fail(&mut self, reason: impl Display) {
        self.failure.get_or_insert_with(|| reason.to_string());
    }

    /// An evicted page is in RAM although we never put it there, and the guest may have read it.
    pub(super) fn fail_for_replaced(&mut self, page: u32) {
        self.fail(format_args!(
            "something other than its VMM has reached into its RAM, and put a new page in the \
             place of evicted page {page}"
        ));
    }

    /// Takes note of a refusal that the caller has no answer to.
    pub(super) fn refused(&mut self, refusal: Refusal) -> Progress {
        match refusal {
            Refusal::Busy | Refusal::Present => return Progress::Busy,
            Refusal::Gone => self.gone = true,
            Refusal::Failed(errno) => self.fail(format!("userfaultfd failed: {}", errno.desc())),
        }
        Progress::Made
    }
}
