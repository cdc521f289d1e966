//! One size class: an array of equal slots, laid over segments of the arena. Bookkeeping only.

use std::ops::Range;

use crate::PAGE_SIZE;
use crate::holes::Holes;

/// The unit in which classes take address space. Memory is taken a page at a time.
pub(crate) const SEGMENT_BYTES: usize = 1 << 20;

/// The pages under slots `0..len` are allocated, and no others.
pub(crate) struct Class {
    slot_bytes: usize,
    slots_per_segment: usize,
    segments: Vec<usize>,
    len: usize,
    /// How many of the slots below `len` hold an object. The rest are in `holes`.
    live: usize,
    holes: Holes,
}

impl Class {
    pub fn new(slot_bytes: usize) -> Self {
        Self {
            slot_bytes,
            slots_per_segment: SEGMENT_BYTES / slot_bytes,
            segments: Vec::new(),
            len: 0,
            live: 0,
            holes: Holes::default(),
        }
    }

    pub fn backed_bytes(&self) -> usize {
        self.bytes_under(self.len)
    }

    /// What `backed_bytes` would be with no holes.
    pub fn needed_bytes(&self) -> usize {
        self.bytes_under(self.live)
    }

    /// The size of the pages under the first `slots` slots. What a full segment leaves over is
    /// less than a page, so all its pages count.
    fn bytes_under(&self, slots: usize) -> usize {
        let tail = slots % self.slots_per_segment * self.slot_bytes;
        slots / self.slots_per_segment * SEGMENT_BYTES + tail.next_multiple_of(PAGE_SIZE)
    }

    /// A slot's place in the arena.
    pub fn offset(&self, slot: usize) -> usize {
        self.segments[slot / self.slots_per_segment] * SEGMENT_BYTES
            + slot % self.slots_per_segment * self.slot_bytes
    }

    /// The slot that starts at `offset`, given the position of that segment in this class.
    pub fn slot_at(&self, position: usize, offset: usize) -> Option<usize> {
        let within = offset % SEGMENT_BYTES;
        let index = within / self.slot_bytes;
        let ours = self.segments.get(position) == Some(&(offset / SEGMENT_BYTES));
        (ours && within.is_multiple_of(self.slot_bytes) && index < self.slots_per_segment)
            .then_some(position * self.slots_per_segment + index)
    }

    pub fn is_live(&self, slot: usize) -> bool {
        slot < self.len && !self.holes.contains(slot)
    }

    pub fn is_full(&self) -> bool {
        self.live == self.segments.len() * self.slots_per_segment
    }

    /// Appends a segment and returns its position.
    pub fn add_segment(&mut self, segment: usize) -> usize {
        self.segments.push(segment);
        self.holes
            .cover(self.segments.len() * self.slots_per_segment);
        self.segments.len() - 1
    }

    /// Takes the lowest hole, or else a new slot at the end, which the caller must write to.
    pub fn take(&mut self) -> usize {
        self.live += 1;
        self.holes.take_lowest().unwrap_or_else(|| {
            self.len += 1;
            self.len - 1
        })
    }

    /// Takes a given slot, which is not live, while the class is being rebuilt.
    pub fn claim(&mut self, slot: usize) {
        (self.len..slot).for_each(|hole| self.holes.insert(hole));
        self.holes.remove(slot);
        self.len = self.len.max(slot + 1);
        self.live += 1;
    }

    pub fn release(&mut self, slot: usize) {
        self.holes.insert(slot);
        self.live -= 1;
    }

    /// The highest live slot, searching down from `below`, if a compact class would not have
    /// the page that it ends on.
    pub fn straggler(&self, below: usize) -> Option<usize> {
        let slot = (self.live..below.min(self.len)).rfind(|&slot| !self.holes.contains(slot))?;
        (self.bytes_under(slot + 1) > self.needed_bytes()).then_some(slot)
    }

    /// The pages at the end of the last segment that hold only holes, and the length of the
    /// class without them.
    pub fn empty_tail(&self) -> Option<(Range<usize>, usize)> {
        let position = self.segments.len().checked_sub(1)?;
        let first = position * self.slots_per_segment;
        let len = (first..self.len)
            .rfind(|&slot| self.is_live(slot))
            .map_or(first, |slot| slot + 1);
        let base = self.segments[position] * SEGMENT_BYTES;
        let end = |slots| base + self.bytes_under(slots) - position * SEGMENT_BYTES;
        let pages = end(len)..end(self.len);
        (!pages.is_empty()).then_some((pages, len))
    }

    /// Drops an `empty_tail` that has been punched. Returns its segment if nothing is left there.
    pub fn truncate(&mut self, len: usize) -> Option<usize> {
        (len..self.len).for_each(|slot| self.holes.remove(slot));
        self.len = len;
        if len.is_multiple_of(self.slots_per_segment) {
            self.segments.pop()
        } else {
            None
        }
    }
}
