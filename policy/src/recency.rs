//! A block's recency list.
//!
//! Hardware sees every access; software must arm a page to learn of its next touch, and each touch
//! of an armed page costs the guest a minor fault. So the list has three segments, and only the
//! coldest is armed:
//!
//! ```text
//! fault ──► Fresh ──► Watched ──► untouched: Leaving ──► Away, or Incompressible
//!                      ▲   │ touched
//!                      │   ▼
//!  quick refault ────►  Hot
//! ```
//!
//! A scan passes through Fresh and Watched without disturbing Hot. A long one that only reads gets
//! no further than Lent.

use std::ops::{DerefMut, Range};
use std::time::Duration;

use bytemuck::{Pod, Zeroable};

use crate::units::STRETCH_PAGES;

/// A page's number within its block. The pages of each VM are one range of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PageId(pub u32);

/// Where a page is. All but `Away` are resident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Not in RAM.
    Away,
    /// Installed lately, and not yet watched.
    Fresh,
    /// Armed, so that a touch will show.
    Watched,
    /// Seen in use.
    Hot,
    /// Failed the 1.15x rule. Off the recency list proper, and first in line for the spill file.
    Incompressible,
    /// Chosen for eviction. A page that is [pinned](Recency::pin) waits here.
    Leaving,
    /// Installed for a scan, read-only and with its stored copy kept. Off the recency list proper.
    Lent,
}

/// The place of the pages in each queue.
const PLACES: [Place; 8] = [
    Place::Away,
    Place::Fresh,
    Place::Watched,
    Place::Hot,
    Place::Incompressible,
    Place::Leaving,
    Place::Lent,
    Place::Leaving,
];
const PINNED: u8 = 7;

/// One page's recency node. All zeros is a page that has never been resident.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, packed(2))]
pub struct Node {
    /// While the page is away, this is the time of its leaving instead, in ticks.
    newer: u32,
    /// While the page is away, this is the eviction clock at its leaving instead.
    older: u32,
    place: u8,
    /// How many watches in a row have found the page touched. While it is incompressible, whether
    /// it has yet to be tried.
    heat: u8,
}

const MAX_HEAT: u8 = 3;
/// At first one page in this many that are armed comes from Hot, so that a past hot set fades.
const HOT_SAMPLING: u32 = 16;
/// Hot pages that prove hot again raise the trust in Hot by one, and each that does not lowers it
/// by `DISTRUST`. Each `TRUST_STEP` halves the sampling of Hot and shortens Watched.
const TRUST_STEP: u32 = 1024;
const MAX_TRUST: u32 = 4 * TRUST_STEP;
const DISTRUST: u32 = 16;
/// Pages evicted within this many of each other were evicted together.
const TOGETHER: u32 = 128;
/// Bounds on how many pages stay lent. One scan is read ahead by up to seven batches.
pub(crate) const LENT_PAGES: Range<u32> = 512..4096;
const TICK_MILLIS: u32 = 100;

#[expect(clippy::cast_possible_truncation, reason = "ticks wrap")]
fn ticks(time: Duration) -> u32 {
    (time.as_millis() / u128::from(TICK_MILLIS)) as u32
}

/// A queue threaded through the nodes. Its ends mean something only while `len` is not zero.
#[derive(Clone, Copy, Default)]
struct Queue {
    newest: u32,
    oldest: u32,
    len: u32,
}

/// A walk over the incompressible pages, oldest first, that leaves them in their order.
#[derive(Default)]
struct RecheckRound {
    next: Option<u32>,
    /// It ends after as many pages as it began with, however many keep joining the queue.
    left: u32,
}

/// The recency list of one block, over nodes that the caller provides, zeroed.
pub struct Recency<N> {
    nodes: N,
    queues: [Queue; PLACES.len()],
    round: RecheckRound,
    evictions: u32,
    armed: u32,
    trust: u32,
    /// For each stretch of ids, whether its nodes must not be touched. Those past the end may be.
    vacant: Vec<bool>,
}

impl<N: DerefMut<Target = [Node]>> Recency<N> {
    /// A list with every page away.
    pub fn new(nodes: N) -> Self {
        Self {
            nodes,
            queues: Default::default(),
            round: RecheckRound::default(),
            evictions: 0,
            armed: 0,
            trust: 0,
            vacant: Vec::new(),
        }
    }

    /// The storage, so that its owner can allocate and release ranges of away pages.
    pub fn storage(&mut self) -> &mut N {
        &mut self.nodes
    }

    /// Says whether the stretches that `ids` touch have no memory behind their nodes. The pages of such
    /// a stretch count as never resident, and must stay away.
    pub fn set_vacant(&mut self, ids: Range<u32>, vacant: bool) {
        let stretches =
            (ids.start / STRETCH_PAGES) as usize..ids.end.div_ceil(STRETCH_PAGES) as usize;
        (self.vacant).resize(self.vacant.len().max(stretches.end), false);
        self.vacant[stretches].fill(vacant);
    }

    fn is_vacant(&self, page: PageId) -> bool {
        self.vacant.get((page.0 / STRETCH_PAGES) as usize) == Some(&true)
    }

    fn node(&self, page: PageId) -> Node {
        match self.is_vacant(page) {
            true => Node::zeroed(),
            false => self.nodes[page.0 as usize],
        }
    }

    /// Where `page` is.
    pub fn place(&self, page: PageId) -> Place {
        PLACES[usize::from(self.node(page).place)]
    }

    /// How many pages are in `place`. Away pages are not counted.
    pub fn count(&self, place: Place) -> u32 {
        self.queues[place as usize].len
    }

    /// How many pages are on the recency list proper.
    pub fn listed(&self) -> u32 {
        self.count(Place::Fresh) + self.count(Place::Watched) + self.count(Place::Hot)
    }

    /// The page that has been in `place` longest.
    pub fn oldest(&self, place: Place) -> Option<PageId> {
        let queue = &self.queues[place as usize];
        (queue.len > 0).then_some(PageId(queue.oldest))
    }

    /// Notes that an away page was installed.
    ///
    /// If it was evicted, returns its refault distance: how many pages were evicted since.
    pub fn admit(&mut self, page: PageId) -> Option<u32> {
        debug_assert_eq!(self.place(page), Place::Away);
        let distance = self.refault_distance(page);
        // A page that comes back this soon would have stayed, had the cold pages made way for it.
        let soon = distance.is_some_and(|distance| distance < self.listed() / 2);
        self.nodes[page.0 as usize].heat = u8::from(soon);
        self.put(page, if soon { Place::Hot } else { Place::Fresh });
        distance
    }

    fn refault_distance(&self, page: PageId) -> Option<u32> {
        let left = self.eviction(page);
        (self.place(page) == Place::Away && left != 0).then(|| self.evictions.wrapping_sub(left))
    }

    /// Whether a page left so lately that the list could have held it all the while.
    pub fn would_have_stayed(&self, page: PageId) -> bool {
        self.refault_distance(page)
            .is_some_and(|distance| distance < self.listed())
    }

    /// Whether more pages are lent than scans can still be reading.
    pub fn has_loans_due(&self) -> bool {
        self.count(Place::Lent) > (self.listed() / 8).clamp(LENT_PAGES.start, LENT_PAGES.end)
    }

    /// Notes that a resident page was touched.
    pub fn touched(&mut self, page: PageId) {
        match self.place(page) {
            Place::Away | Place::Lent => {}
            // Its contents may have changed, so it earns another try but no favour.
            Place::Incompressible => self.put(page, Place::Fresh),
            _ => {
                let node = &mut self.nodes[page.0 as usize];
                self.trust = (self.trust + u32::from(node.heat > 0)).min(MAX_TRUST);
                node.heat = (node.heat + 1).min(MAX_HEAT);
                self.put(page, Place::Hot);
            }
        }
    }

    /// Moves one more page to Watched, if that segment is short. The caller arms it.
    pub fn next_to_watch(&mut self) -> Option<PageId> {
        let listed = self.listed();
        if self.watch_shortfall() == 0 {
            return None;
        }
        self.armed = self.armed.wrapping_add(1);
        // Runs of 32 from one segment keep neighbours together, and so system calls few.
        let hot_turn = (self.armed / 32).is_multiple_of(HOT_SAMPLING << (self.trust / TRUST_STEP));
        let page = if hot_turn || self.count(Place::Fresh) <= listed / 16 {
            self.oldest(Place::Hot).or(self.oldest(Place::Fresh))
        } else {
            self.oldest(Place::Fresh)
        }?;
        self.put(page, Place::Watched);
        Some(page)
    }

    /// Has the listed ones of `pages` watched with the one that [`Self::next_to_watch`] gave, since one
    /// touch shows for all of them. They count as a whole run.
    pub fn watch_together(&mut self, pages: Range<u32>) {
        self.armed |= 31;
        for page in pages.map(PageId) {
            if let Place::Fresh | Place::Watched | Place::Hot = self.place(page) {
                self.put(page, Place::Watched);
            }
        }
    }

    /// How many pages Watched is short of.
    pub fn watch_shortfall(&self) -> u32 {
        self.listed()
            .div_ceil(3 + self.trust / TRUST_STEP)
            .saturating_sub(self.count(Place::Watched))
    }

    /// Takes the oldest page of `place` as a candidate for eviction.
    pub fn take_oldest(&mut self, place: Place) -> Option<PageId> {
        let page = self.oldest(place)?;
        self.put(page, Place::Leaving);
        Some(page)
    }

    /// Judges a candidate that was not touched. One that has been hot is watched once more.
    pub fn confirm_cold(&mut self, page: PageId) -> bool {
        let heat = std::mem::take(&mut self.nodes[page.0 as usize].heat);
        if heat > 0 {
            self.trust = self.trust.saturating_sub(DISTRUST);
            self.put(page, Place::Watched);
        }
        heat == 0
    }

    /// Counts a candidate as incompressible without trying it.
    pub fn pass_over(&mut self, page: PageId) {
        self.nodes[page.0 as usize].heat = 1;
        self.put(page, Place::Incompressible);
    }

    /// Whether an incompressible page was passed over.
    pub fn is_untried(&self, page: PageId) -> bool {
        self.nodes[page.0 as usize].heat > 0
    }

    /// The same, but from here on it counts as tried.
    pub fn take_untried(&mut self, page: PageId) -> bool {
        std::mem::take(&mut self.nodes[page.0 as usize].heat) > 0
    }

    /// Begins another round of rechecks, if the last is over.
    pub fn renew_rechecks(&mut self) {
        if self.round.next.is_none() || self.round.left == 0 {
            self.round = RecheckRound {
                next: self.oldest(Place::Incompressible).map(|page| page.0),
                left: self.count(Place::Incompressible),
            };
        }
    }

    /// Takes the round's next incompressible page as a candidate.
    pub fn take_next_to_recheck(&mut self) -> Option<PageId> {
        let page = PageId(self.round.next?);
        self.round.left = self.round.left.checked_sub(1)?;
        self.put(page, Place::Leaving);
        Some(page)
    }

    /// Undoes that, so that the page keeps its turn for the spill file.
    pub fn put_rechecked(&mut self, page: PageId) {
        self.unlink(page);
        self.link(page, Place::Incompressible as u8, self.round.next);
    }

    /// Notes that a device holds a resident page. It counts as pinned until it is put elsewhere.
    pub fn pin(&mut self, page: PageId) {
        self.enqueue(page, PINNED);
    }

    /// Whether `page` counts as pinned.
    pub fn is_pinned(&self, page: PageId) -> bool {
        self.node(page).place == PINNED
    }

    /// How many pages do.
    pub fn pinned_count(&self) -> u32 {
        self.queues[usize::from(PINNED)].len
    }

    /// Those pages, oldest first.
    pub fn pinned(&self) -> impl Iterator<Item = PageId> {
        let Queue { oldest, len, .. } = self.queues[usize::from(PINNED)];
        (0..len).scan(oldest, |next, _| {
            let newer = self.nodes[*next as usize].newer;
            Some(PageId(std::mem::replace(next, newer)))
        })
    }

    /// Notes that a page left RAM for the store or the spill file. `now` counts from any fixed
    /// instant.
    pub fn evicted(&mut self, page: PageId, now: Duration) {
        self.forget(page);
        self.evictions = self.evictions.wrapping_add(1).max(1);
        self.nodes[page.0 as usize].older = self.evictions;
        self.nodes[page.0 as usize].newer = ticks(now);
    }

    /// How long an away page has been away, or since the clock began if it left before that.
    pub fn away_for(&self, page: PageId, now: Duration) -> Duration {
        Duration::from_millis(TICK_MILLIS.into()) * ticks(now).wrapping_sub(self.node(page).newer)
    }

    /// When an away page was evicted, counted in evictions.
    pub fn eviction(&self, page: PageId) -> u32 {
        self.node(page).older
    }

    /// Whether `page` is away, and was evicted at about the same time as [`Self::eviction`] gave.
    pub fn left_around(&self, page: PageId, eviction: u32) -> bool {
        self.place(page) == Place::Away && self.eviction(page).abs_diff(eviction) <= TOGETHER
    }

    /// Notes that a page's contents are gone, along with its history.
    pub fn forget(&mut self, page: PageId) {
        if !self.is_vacant(page) {
            self.unlink(page);
            self.nodes[page.0 as usize] = Node::zeroed();
        }
    }

    /// Makes a page the newest of `place`, which is not `Away`.
    pub fn put(&mut self, page: PageId, place: Place) {
        debug_assert_ne!(place, Place::Away);
        self.enqueue(page, place as u8);
    }

    /// Undoes [`Self::take_oldest`]: makes a page the oldest of `place`, which is not `Away`.
    pub fn put_oldest(&mut self, page: PageId, place: Place) {
        self.unlink(page);
        self.link(page, place as u8, self.oldest(place).map(|page| page.0));
    }

    fn enqueue(&mut self, page: PageId, index: u8) {
        debug_assert!(!self.is_vacant(page), "{page:?} has no node");
        self.unlink(page);
        self.link(page, index, None);
    }

    /// Puts an unlinked page in a queue: just ahead of `newer`, or last.
    fn link(&mut self, page: PageId, index: u8, newer: Option<u32>) {
        let queue = &mut self.queues[usize::from(index)];
        let older = match newer {
            Some(newer) => (newer != queue.oldest).then(|| self.nodes[newer as usize].older),
            None => (queue.len > 0).then_some(queue.newest),
        };
        match older {
            Some(older) => self.nodes[older as usize].newer = page.0,
            None => queue.oldest = page.0,
        }
        match newer {
            Some(newer) => self.nodes[newer as usize].older = page.0,
            None => queue.newest = page.0,
        }
        let node = &mut self.nodes[page.0 as usize];
        (node.older, node.newer) = (older.unwrap_or(page.0), newer.unwrap_or(page.0));
        node.place = index;
        queue.len += 1;
    }

    fn unlink(&mut self, page: PageId) {
        let node = self.nodes[page.0 as usize];
        if node.place == Place::Away as u8 {
            return;
        }
        let queue = &mut self.queues[usize::from(node.place)];
        queue.len -= 1;
        if self.round.next == Some(page.0) {
            self.round.next = (page.0 != queue.newest).then_some(node.newer);
        }
        match (page.0 == queue.oldest, page.0 == queue.newest) {
            (true, true) => {}
            (true, false) => queue.oldest = node.newer,
            (false, true) => queue.newest = node.older,
            (false, false) => {
                self.nodes[node.older as usize].newer = node.newer;
                self.nodes[node.newer as usize].older = node.older;
            }
        }
    }
}
