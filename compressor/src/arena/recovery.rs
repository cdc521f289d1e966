//! Rebuilds the arena's bookkeeping from the table and from which pages the kernel holds.

use std::cmp::Reverse;
use std::fs::File;

use super::{Arena, CLASSES, Layout, class_of};
use crate::class::{Class, SEGMENT_BYTES};
use crate::cold::Directory;
use crate::entry::{Entry, Extent};
use crate::mapping::{Mapping, next_backed};
use crate::object::GRANULE;
use crate::table::Table;
use crate::{Error, PAGE_SIZE, PageIndex, Result};

/// What is known of one segment.
#[derive(Clone, Default)]
struct Segment {
    /// How much is allocated, from its start to its first hole.
    backed_bytes: usize,
    /// The class of the objects in it, if it has any.
    class: Option<usize>,
    /// Where its last object ends, from its start.
    used_bytes: usize,
}

impl Arena {
    /// Opens the arena that `table` and `directory` describe. Changes nothing unless every check passes.
    pub fn open(
        file: &File,
        layout: &Layout,
        table: &Table,
        directory: &Directory,
    ) -> Result<Self> {
        let segments = survey(file, layout, table, directory)?;
        let mut arena = Self {
            map: Mapping::new(file)?,
            classes: (1..=CLASSES)
                .map(|granules| Class::new(granules * GRANULE))
                .collect(),
            positions: vec![0; segments.len()],
            free_segments: Vec::with_capacity(segments.len()),
            segments: layout.segments,
            backed_bytes: 0,
            needed_bytes: 0,
        };
        let tails = arena.assign(&segments)?;
        for_each_extent(table, directory, |page, extent| {
            let damaged = |reason| Error::Damaged { page, reason };
            let class = class_of(extent.len);
            let slot = arena
                .slot(extent)
                .ok_or_else(|| damaged("its entry points between slots"))?;
            if arena.classes[class].is_live(slot) {
                return Err(damaged("another page's entry points to its slot"));
            }
            arena.update(class, |class| class.claim(slot));
            Ok(())
        })?;
        for (index, segment) in segments.iter().enumerate() {
            if segment
                .class
                .is_none_or(|class| tails[class] == Some(index))
            {
                let start = index * SEGMENT_BYTES;
                let kept = segment.used_bytes.next_multiple_of(PAGE_SIZE);
                arena.map.punch(start + kept..start + SEGMENT_BYTES)?;
            }
        }
        Ok(arena)
    }

    /// Gives each segment to its class or to the free list. Returns each class's last segment,
    /// which is the only one that may be partly allocated.
    fn assign(&mut self, segments: &[Segment]) -> Result<[Option<usize>; CLASSES]> {
        let mut order: Vec<usize> = (0..segments.len()).rev().collect();
        order.sort_by_key(|&i| Reverse((segments[i].backed_bytes, segments[i].used_bytes)));
        let mut tails = [None; CLASSES];
        for index in order {
            let Some(class) = segments[index].class else {
                self.free_segments.push(index);
                continue;
            };
            if let Some(previous) = tails[class].replace(index)
                && segments[previous].backed_bytes < SEGMENT_BYTES
            {
                return Err(Error::DamagedArena {
                    offset: previous * SEGMENT_BYTES + segments[previous].backed_bytes,
                    reason: "pages are missing from the middle of a size class",
                });
            }
            self.positions[index] = self.classes[class].add_segment(index);
        }
        Ok(tails)
    }
}

/// Describes the segments up to the last that has anything allocated.
fn survey(
    file: &File,
    layout: &Layout,
    table: &Table,
    directory: &Directory,
) -> Result<Vec<Segment>> {
    let (mut segments, mut from) = (Vec::new(), 0);
    while let Some(run) = next_backed(file, from)?
        && run.start < layout.directory.start
    {
        let end = run.end.min(layout.directory.start);
        segments.resize(end.div_ceil(SEGMENT_BYTES), Segment::default());
        for start in (run.start.next_multiple_of(SEGMENT_BYTES)..end).step_by(SEGMENT_BYTES) {
            segments[start / SEGMENT_BYTES].backed_bytes = (run.end - start).min(SEGMENT_BYTES);
        }
        from = run.end;
    }
    for_each_extent(table, directory, |page, extent| {
        let damaged = |reason| Error::Damaged { page, reason };
        let end = extent.offset % SEGMENT_BYTES + extent.slot_bytes();
        let segment = segments
            .get_mut(extent.offset / SEGMENT_BYTES)
            .filter(|segment| end <= segment.backed_bytes)
            .ok_or_else(|| damaged("its entry points to a part of the arena that is missing"))?;
        let class = class_of(extent.len);
        if *segment.class.get_or_insert(class) != class {
            return Err(damaged("its entry points into another size class"));
        }
        segment.used_bytes = segment.used_bytes.max(end);
        Ok(())
    })?;
    Ok(segments)
}

fn for_each_extent(
    table: &Table,
    directory: &Directory,
    mut visit: impl FnMut(PageIndex, Extent) -> Result<()>,
) -> Result<()> {
    for id in 0..directory.len() {
        let Some(piece) = directory.get(id) else {
            continue;
        };
        visit(directory.owner(id), piece.extent).map_err(|_| Error::DamagedArena {
            offset: piece.extent.offset,
            reason: "a piece of a cluster is missing or misplaced",
        })?;
    }
    table.entries().try_for_each(|(page, entry)| match entry? {
        Entry::Compressed { extent, .. } => visit(page, extent),
        _ => Ok(()),
    })
}
