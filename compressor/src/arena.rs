//! The arena: a sparse file shared out among size classes.

mod recovery;

use std::ops::Range;

use fail::fail_point;

use crate::class::{Class, SEGMENT_BYTES};
use crate::entry::Extent;
use crate::mapping::Mapping;
use crate::object::{GRANULE, HEADER_BYTES, MAX_SLOT_BYTES, Object, slot_bytes};
use crate::{BALE_PAGES, PAGE_SIZE, Result};

const CLASSES: usize = MAX_SLOT_BYTES / GRANULE;

/// The parts of the arena file.
pub(crate) struct Layout {
    segments: usize,
    pub directory: Range<usize>,
    pub index: Range<usize>,
    /// Where a bale is decoded. It is empty before version 3.
    pub desk: Range<usize>,
}

impl Layout {
    /// A compact arena always has a segment to spare: no page needs `PAGE_SIZE` bytes, each class has
    /// at most one segment partly filled, and the directory has no more pieces than there are pages.
    pub fn of(version: u32, pages: u32) -> Self {
        let pages = pages as usize;
        let pieces = if version == 1 {
            0
        } else {
            pages.min(1 << 28).next_multiple_of(PAGE_SIZE / 8)
        };
        let segments = ((pages + pieces) * PAGE_SIZE).div_ceil(SEGMENT_BYTES) + CLASSES + 1;
        let directory = segments * SEGMENT_BYTES..segments * SEGMENT_BYTES + pieces * 8;
        let index_bytes = if pieces == 0 {
            0
        } else {
            pieces.next_power_of_two() * 8
        };
        let index = directory.end..directory.end + index_bytes;
        Self {
            segments,
            desk: index.end..index.end + usize::from(version >= 3) * BALE_PAGES * PAGE_SIZE,
            index,
            directory,
        }
    }

    pub fn file_bytes(&self) -> u64 {
        self.desk.end as u64
    }
}

fn class_of(payload_bytes: usize) -> usize {
    slot_bytes(payload_bytes) / GRANULE - 1
}

pub(crate) struct Arena {
    map: Mapping,
    classes: Vec<Class>,
    /// For each segment up to the highest that has been used, its position among those of its class.
    positions: Vec<usize>,
    /// The free ones among those that have a position.
    free_segments: Vec<usize>,
    /// How many the file has room for.
    segments: usize,
    /// The sums of the classes' figures, kept current by `update`.
    backed_bytes: usize,
    needed_bytes: usize,
}

impl Arena {
    pub fn backed_bytes(&self) -> usize {
        self.backed_bytes
    }

    pub fn reclaimable_bytes(&self) -> u64 {
        (self.backed_bytes - self.needed_bytes) as u64
    }

    /// Writes an object to a free slot. Returns `None` if that needs a segment and none is free.
    pub fn insert(&mut self, object: &Object) -> Option<Extent> {
        let len = object.payload.len();
        let class = class_of(len);
        if self.classes[class].is_full() {
            let segment = self.take_segment()?;
            self.positions[segment] = self.classes[class].add_segment(segment);
        }
        let slot = self.update(class, Class::take);
        let offset = self.classes[class].offset(slot);
        object.write_to(&mut self.map.bytes_mut()[offset..][..slot_bytes(len)]);
        Some(Extent { offset, len })
    }

    fn take_segment(&mut self) -> Option<usize> {
        self.free_segments.pop().or_else(|| {
            let next = Some(self.positions.len()).filter(|&next| next < self.segments)?;
            self.positions.push(0);
            Some(next)
        })
    }

    /// The object at `extent`, if there is one. A wrong extent touches no memory.
    pub fn get(&self, extent: Extent) -> Option<Object<'_>> {
        self.live_slot(extent)?;
        let object = Object::in_slot(&self.map.bytes()[extent.offset..][..extent.slot_bytes()]);
        Some(Object {
            payload: &object.payload[..extent.len],
            ..object
        })
    }

    /// The payload of the object at `extent`, to change in place.
    pub fn payload_mut(&mut self, extent: Extent) -> Option<&mut [u8]> {
        self.live_slot(extent)?;
        Some(&mut self.map.bytes_mut()[extent.offset + HEADER_BYTES..][..extent.len])
    }

    /// Whether this many segments are free, with one more left for a page.
    pub fn has_segments(&self, count: usize) -> bool {
        self.free_segments.len() + self.segments - self.positions.len() > count
    }

    /// Frees the object at `extent`, if there is one. Its pages stay until compaction.
    pub fn free(&mut self, extent: Extent) {
        if let Some(slot) = self.live_slot(extent) {
            self.update(class_of(extent.len), |class| class.release(slot));
        }
    }

    /// Moves up to `max_moves` objects from the ends of their classes into holes, and punches
    /// the pages left empty. Large objects go first, since they free the most for a move.
    ///
    /// `repoint` gets each object once it is in both places, with its old and new offsets. The
    /// old slot is freed if it succeeds, and the new one if it fails.
    pub fn compact(
        &mut self,
        mut max_moves: usize,
        mut repoint: impl FnMut(&Object, usize, usize) -> Result<()>,
    ) -> Result<()> {
        for class in (0..CLASSES).rev() {
            if self.classes[class].backed_bytes() == self.classes[class].needed_bytes() {
                continue;
            }
            let mut below = usize::MAX;
            while max_moves > 0
                && let Some(slot) = self.classes[class].straggler(below)
            {
                self.move_down(class, slot, &mut repoint)?;
                below = slot;
                max_moves -= 1;
            }
            self.trim(class)?;
        }
        Ok(())
    }

    /// A straggler always has a hole below it, so this allocates no page.
    fn move_down(
        &mut self,
        class: usize,
        slot: usize,
        repoint: impl FnOnce(&Object, usize, usize) -> Result<()>,
    ) -> Result<()> {
        let bytes = (class + 1) * GRANULE;
        let class = &mut self.classes[class];
        let hole = class.take();
        let (from, to) = (class.offset(slot), class.offset(hole));
        self.map.bytes_mut().copy_within(from..from + bytes, to);
        fail_point!("compact.copied");
        let moved = repoint(&Object::in_slot(&self.map.bytes()[to..][..bytes]), from, to);
        fail_point!("compact.repointed");
        class.release(if moved.is_ok() { slot } else { hole });
        moved
    }

    fn trim(&mut self, class: usize) -> Result<()> {
        while let Some((pages, len)) = self.classes[class].empty_tail() {
            self.map.punch(pages)?;
            fail_point!("compact.punched");
            let emptied = self.update(class, |class| class.truncate(len));
            self.free_segments.extend(emptied);
        }
        Ok(())
    }

    fn slot(&self, extent: Extent) -> Option<usize> {
        let position = *self.positions.get(extent.offset / SEGMENT_BYTES)?;
        self.classes[class_of(extent.len)].slot_at(position, extent.offset)
    }

    fn live_slot(&self, extent: Extent) -> Option<usize> {
        self.slot(extent)
            .filter(|&slot| self.classes[class_of(extent.len)].is_live(slot))
    }

    fn update<T>(&mut self, class: usize, change: impl FnOnce(&mut Class) -> T) -> T {
        let class = &mut self.classes[class];
        self.backed_bytes -= class.backed_bytes();
        self.needed_bytes -= class.needed_bytes();
        let result = change(class);
        self.backed_bytes += class.backed_bytes();
        self.needed_bytes += class.needed_bytes();
        result
    }
}
