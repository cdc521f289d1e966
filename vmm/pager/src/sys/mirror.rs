//! The parts of a file that are kept in DRAM, at the same offsets in a memfd.
//!
//! The host's page cache would do the same, but nobody could count it or bound it.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use memmap2::{Advice, MmapRaw};

use super::ram::{punch, sealed_memfd};
use crate::units::narrow;

/// What is read or given up at a time.
pub(crate) const SLICE_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Slice {
    Absent,
    /// A [`Reading`] has it to itself.
    Coming,
    Held,
    /// It has been used since it was last passed over.
    Used,
}

struct Files {
    source: File,
    len: u64,
    copy: File,
    map: MmapRaw,
}

pub(crate) struct Mirror {
    files: Arc<Files>,
    slices: Vec<Slice>,
    /// Those that have come, the next to go first.
    queue: VecDeque<u32>,
    coming: u32,
}

/// Fills neighbouring slices, on any thread.
pub(crate) struct Reading {
    files: Arc<Files>,
    slices: Range<usize>,
    outcome: io::Result<()>,
}

fn slices_of(place: &Range<u64>) -> Range<usize> {
    narrow(place.start / SLICE_BYTES)..narrow(place.end.div_ceil(SLICE_BYTES))
}

fn bytes_of(slices: &Range<usize>) -> Range<u64> {
    slices.start as u64 * SLICE_BYTES..slices.end as u64 * SLICE_BYTES
}

impl Reading {
    pub fn run(&mut self) {
        fail::fail_point!("snapshot.reading");
        let (files, place) = (&*self.files, bytes_of(&self.slices));
        let start = files.map.as_mut_ptr().wrapping_add(narrow(place.start));
        // SAFETY: the slices lie in the mapping, and nothing else looks at them while they are coming.
        let out = unsafe { std::slice::from_raw_parts_mut(start, narrow(place.end - place.start)) };
        let (mut done, wanted) = (0, narrow(place.end.min(files.len) - place.start));
        while done < wanted && self.outcome.is_ok() {
            match files
                .source
                .read_at(&mut out[done..], place.start + done as u64)
            {
                Ok(0) => self.outcome = Err(io::Error::other("it has been cut short")),
                Ok(bytes) => done += bytes,
                Err(error) => self.outcome = Err(error),
            }
        }
        // So that the kernel holds all that is counted.
        out[wanted..].fill(0);
    }
}

impl Mirror {
    /// An empty one, for a file of `len` bytes.
    pub fn new(source: File, len: u64) -> io::Result<Self> {
        let copy = sealed_memfd("bellows-snapshot", len.next_multiple_of(SLICE_BYTES))?;
        let map = MmapRaw::map_raw(&copy)?;
        // This fails only on a kernel that has no huge pages to keep out.
        let _ = map.advise(Advice::NoHugePage);
        map.advise(Advice::DontDump)?;
        Ok(Self {
            slices: vec![Slice::Absent; slices_of(&(0..len)).end],
            queue: VecDeque::new(),
            coming: 0,
            files: Arc::new(Files {
                source,
                len,
                copy,
                map,
            }),
        })
    }

    /// The DRAM that it holds, or is about to.
    pub fn bytes(&self) -> u64 {
        (self.queue.len() as u64 + u64::from(self.coming)) * SLICE_BYTES
    }

    /// The bytes at `place` in the file, if all have come.
    pub fn get(&mut self, place: &Range<u64>) -> Option<&[u8]> {
        let slices = &mut self.slices[slices_of(place)];
        (slices
            .iter()
            .all(|it| matches!(it, Slice::Held | Slice::Used)))
        .then_some(())?;
        slices.fill(Slice::Used);
        let start = self.files.map.as_ptr().wrapping_add(narrow(place.start));
        // SAFETY: the slices lie in the mapping, and only `&mut self` can make them change.
        Some(unsafe { std::slice::from_raw_parts(start, narrow(place.end - place.start)) })
    }

    /// The first part of `place` that has not been sent for, in whole slices.
    pub fn first_gap(&mut self, place: &Range<u64>) -> Option<Range<u64>> {
        let all = slices_of(place);
        // What has come of it is to stay until the rest has.
        let held = self.slices[all.clone()].iter_mut();
        (held.filter(|it| **it == Slice::Held)).for_each(|it| *it = Slice::Used);
        let start = all.clone().find(|&at| self.slices[at] == Slice::Absent)?;
        let end = (start..all.end).find(|&at| self.slices[at] != Slice::Absent);
        Some(bytes_of(&(start..end.unwrap_or(all.end))))
    }

    /// Sends for a gap. [`Self::end_reading`] must follow.
    pub fn begin_reading(&mut self, gap: &Range<u64>) -> Reading {
        let slices = slices_of(gap);
        assert!(
            self.slices[slices.clone()]
                .iter()
                .all(|it| *it == Slice::Absent)
        );
        self.slices[slices.clone()].fill(Slice::Coming);
        self.coming += narrow::<u32>(slices.len());
        Reading {
            files: Arc::clone(&self.files),
            slices,
            outcome: Ok(()),
        }
    }

    pub fn is_reading(&self) -> bool {
        self.coming > 0
    }

    /// Whether a reading is one of its own.
    pub fn has_begun(&self, reading: &Reading) -> bool {
        Arc::ptr_eq(&self.files, &reading.files)
    }

    /// After an error its slices are absent again.
    pub fn end_reading(&mut self, reading: Reading) -> io::Result<()> {
        self.coming -= narrow::<u32>(reading.slices.len());
        if reading.outcome.is_err() {
            self.slices[reading.slices.clone()].fill(Slice::Absent);
            return punch(&self.files.copy, bytes_of(&reading.slices)).and(reading.outcome);
        }
        self.slices[reading.slices.clone()].fill(Slice::Held);
        self.queue.extend(reading.slices.map(narrow::<u32>));
        Ok(())
    }

    /// Gives up what has been used least, until it holds `bytes` or only what is coming.
    pub fn shrink_to(&mut self, bytes: u64) -> io::Result<()> {
        while self.bytes() > bytes
            && let Some(number) = self.queue.pop_front()
        {
            let at = number as usize;
            if std::mem::replace(&mut self.slices[at], Slice::Held) == Slice::Used {
                self.queue.push_back(number);
            } else {
                self.slices[at] = Slice::Absent;
                punch(&self.files.copy, bytes_of(&(at..at + 1)))?;
            }
        }
        Ok(())
    }
}
