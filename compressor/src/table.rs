//! The translation table: a versioned header, then one entry a page.
//!
//! Entries are allocated a stretch at a time, and a bitmap after the header says which stretches
//! are. A stretch is allocated before its bit is set, and its bit is cleared before it is punched.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use fail::fail_point;

use crate::entry::Entry;
use crate::error::failed_to;
use crate::mapping::{Mapping, expect_len, next_backed};
use crate::{Error, PAGE_SIZE, PageIndex, Result, narrow};

const MAGIC: &[u8; 8] = b"BLWSTORE";
/// Version 1 has no cold tier. Versions 1 and 2 have no bitmap, and are allocated throughout.
pub(crate) const VERSION: u32 = 3;
const HEADER_BYTES: usize = 64;
const ENTRY_BYTES: usize = 8;

/// The table is allocated for this many pages at a time, aligned: a stretch.
pub const STRETCH_PAGES: u32 = 2048;
const STRETCH_BYTES: usize = STRETCH_PAGES as usize * ENTRY_BYTES;

/// The most that the kernel holds for the table of a store of `pages` pages, header included.
pub fn table_bytes(pages: u32) -> u64 {
    let version = VERSION;
    Shape { version, pages }.file_bytes() as u64
}

/// Where things are in a table's file.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub version: u32,
    pub pages: u32,
}

impl Shape {
    fn is_sparse(self) -> bool {
        self.version >= 3
    }

    fn stretches(self) -> usize {
        self.pages.div_ceil(STRETCH_PAGES) as usize
    }

    fn entries_at(self) -> usize {
        match self.is_sparse() {
            true => (HEADER_BYTES + self.stretches().div_ceil(8)).next_multiple_of(PAGE_SIZE),
            false => HEADER_BYTES,
        }
    }

    fn file_bytes(self) -> usize {
        (self.entries_at() + self.pages as usize * ENTRY_BYTES).next_multiple_of(PAGE_SIZE)
    }

    fn stretch(self, stretch: usize) -> Range<usize> {
        let start = self.entries_at() + stretch * STRETCH_BYTES;
        start..self.file_bytes().min(start + STRETCH_BYTES)
    }

    pub fn offset(self, page: PageIndex) -> usize {
        assert!(
            page.0 < self.pages,
            "page {} is outside a store of {} pages",
            page.0,
            self.pages
        );
        self.entries_at() + page.0 as usize * ENTRY_BYTES
    }
}

/// Turns a zeroed file of the right size into an empty table.
pub(crate) fn format(file: &File, pages: u32) -> Result<()> {
    let (mut map, version) = (Mapping::new(file)?, VERSION);
    map.bytes_mut()[..Shape { version, pages }.entries_at()].fill(0);
    map.bytes_mut()[..HEADER_BYTES].copy_from_slice(&header(version, pages));
    Ok(())
}

fn header(version: u32, pages: u32) -> [u8; HEADER_BYTES] {
    let mut header = [0; HEADER_BYTES];
    header[..8].copy_from_slice(MAGIC);
    header[8..12].copy_from_slice(&version.to_le_bytes());
    header[12..16].copy_from_slice(&pages.to_le_bytes());
    let checksum = crc32fast::hash(&header[..60]);
    header[60..].copy_from_slice(&checksum.to_le_bytes());
    header
}

/// Validates the header.
pub(crate) fn read_header(file: &File) -> Result<Shape> {
    let mut found = [0; HEADER_BYTES];
    match file.read_exact_at(&mut found, 0) {
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
            return Err(Error::Format("the table is too short for a header".into()));
        }
        other => other.map_err(failed_to("read the store's header"))?,
    }
    if !found.starts_with(MAGIC) {
        return Err(Error::Format(format!(
            "the table starts with \"{}\"",
            found[..8].escape_ascii()
        )));
    }
    let (words, _) = found.as_chunks();
    let (version, pages) = (u32::from_le_bytes(words[2]), u32::from_le_bytes(words[3]));
    if !(1..=VERSION).contains(&version) {
        return Err(Error::Version {
            found: version,
            supported: VERSION,
        });
    }
    if found != header(version, pages) {
        return Err(Error::Format(
            "the table's header does not match its checksum".into(),
        ));
    }
    Ok(Shape { version, pages })
}

fn stretch_of(page: PageIndex) -> usize {
    (page.0 / STRETCH_PAGES) as usize
}

pub(crate) struct Table {
    map: Mapping,
    shape: Shape,
    /// The bitmap, where damage to the file cannot change it.
    allocated: Vec<bool>,
    backed_bytes: usize,
    /// What a kill left allocated, and [`Self::tidy`] has yet to punch.
    orphans: Vec<Range<usize>>,
}

impl Table {
    /// Checks which parts of the file are allocated, and changes nothing.
    pub fn open(file: &File) -> Result<Self> {
        let shape = read_header(file)?;
        expect_len(file, "table", shape.file_bytes() as u64)?;
        let mut runs: Vec<Range<usize>> = Vec::new();
        while let Some(run) = next_backed(file, runs.last().map_or(0, |run| run.end))? {
            runs.push(run);
        }
        let run_from = |at: usize| runs.get(runs.partition_point(|run| run.end <= at));
        // A hole would read as entries of absent pages.
        let expect_whole = |part: Range<usize>| {
            let run = run_from(part.start).filter(|run| run.start <= part.start);
            match run.map_or(part.start, |run| run.end) {
                hole if hole < part.end => Err(Error::Format(format!(
                    "the table has a hole at byte {hole}"
                ))),
                _ => Ok(part.len()),
            }
        };
        let fixed = match shape.is_sparse() {
            true => shape.entries_at(),
            false => shape.file_bytes(),
        };
        let mut table = Self {
            backed_bytes: expect_whole(0..fixed)?,
            map: Mapping::new(file)?,
            shape,
            allocated: vec![!shape.is_sparse(); shape.stretches()],
            orphans: Vec::new(),
        };
        for stretch in (0..shape.stretches()).filter(|_| shape.is_sparse()) {
            let part = shape.stretch(stretch);
            if table.map.bytes()[HEADER_BYTES + stretch / 8] >> (stretch % 8) & 1 == 1 {
                table.backed_bytes += expect_whole(part)?;
                table.allocated[stretch] = true;
            } else if run_from(part.start).is_some_and(|run| run.start < part.end) {
                let mut entries = vec![0; part.len()];
                (file.read_exact_at(&mut entries, part.start as u64))
                    .map_err(failed_to("read the store's table"))?;
                if entries.iter().any(|&byte| byte != 0) {
                    let at = part.start;
                    let fault = format!("the table's bitmap lacks the entries at byte {at}");
                    return Err(Error::Format(fault));
                }
                table.orphans.push(part);
            }
        }
        Ok(table)
    }

    /// Frees what a kill left allocated.
    pub fn tidy(&mut self) -> Result<()> {
        (self.orphans.drain(..)).try_for_each(|part| self.map.punch(part))
    }

    pub fn shape(&self) -> Shape {
        self.shape
    }

    pub fn pages(&self) -> u32 {
        self.shape.pages
    }

    pub fn backed_bytes(&self) -> u64 {
        self.backed_bytes as u64
    }

    pub fn has_stretch(&self, page: PageIndex) -> bool {
        self.allocated[stretch_of(page)]
    }

    /// The pages of the stretch that has `page`.
    pub fn stretch_around(&self, page: PageIndex) -> Range<u32> {
        let start = page.0 - page.0 % STRETCH_PAGES;
        start..self.pages().min(start.saturating_add(STRETCH_PAGES))
    }

    /// The first page from `page` on whose stretch is allocated, or the number of pages.
    pub fn skip_to_stretch(&self, page: u32) -> u32 {
        let first = stretch_of(PageIndex(page));
        let mut later = self.allocated.iter().skip(first);
        later.position(|&it| it).map_or(self.pages(), |skipped| {
            page.max(narrow::<u32>(first + skipped) * STRETCH_PAGES)
        })
    }

    /// The pages of each stretch that is allocated.
    pub fn stretches(&self) -> impl Iterator<Item = Range<u32>> + Clone {
        let firsts = (0..self.pages()).step_by(STRETCH_PAGES as usize);
        (firsts.zip(&self.allocated))
            .filter(|(_, allocated)| **allocated)
            .map(|(first, _)| self.stretch_around(PageIndex(first)))
    }

    /// Every entry that is not absent.
    pub fn entries(&self) -> impl Iterator<Item = (PageIndex, Result<Entry>)> + Clone {
        self.stretches().flat_map(|pages| {
            let bytes = &self.map.bytes()[self.shape.offset(PageIndex(pages.start))..];
            let words = (bytes.as_chunks().0.iter()).map(|word| u64::from_le_bytes(*word));
            (pages.map(PageIndex).zip(words))
                .filter(|(_, word)| *word != 0)
                .map(|(page, word)| (page, Entry::unpack(word, page)))
        })
    }

    pub fn add_stretch(&mut self, page: PageIndex) {
        if !self.has_stretch(page) {
            let part = self.shape.stretch(stretch_of(page));
            self.backed_bytes += part.len();
            self.map.bytes_mut()[part].fill(0);
            fail_point!("stretch.allocated");
            self.mark(stretch_of(page), true);
        }
    }

    /// Frees a stretch if it has only absent pages, and says whether it did.
    pub fn drop_stretch(&mut self, page: PageIndex) -> Result<bool> {
        let part = self.shape.stretch(stretch_of(page));
        let is_empty = || self.map.bytes()[part.clone()].iter().all(|&byte| byte == 0);
        if !(self.shape.is_sparse() && self.has_stretch(page) && is_empty()) {
            return Ok(false);
        }
        self.mark(stretch_of(page), false);
        fail_point!("stretch.unmarked");
        self.backed_bytes -= part.len();
        self.map.punch(part).map(|()| true)
    }

    fn mark(&mut self, stretch: usize, allocated: bool) {
        self.allocated[stretch] = allocated;
        let bits = self.allocated[stretch - stretch % 64..].iter().take(64);
        let word = bits.rev().fold(0, |word, &bit| word << 1 | u64::from(bit));
        self.map.publish(HEADER_BYTES + stretch / 64 * 8, word);
    }

    pub fn get(&self, page: PageIndex) -> Result<Entry> {
        let offset = self.shape.offset(page);
        if !self.has_stretch(page) {
            return Ok(Entry::Absent);
        }
        let (words, _) = self.map.bytes()[offset..].as_chunks();
        Entry::unpack(u64::from_le_bytes(words[0]), page)
    }

    /// Replaces an entry in one store, after every earlier write and before every later one.
    pub fn publish(&mut self, page: PageIndex, entry: Entry) {
        let offset = self.shape.offset(page);
        if entry != Entry::Absent || self.has_stretch(page) {
            self.add_stretch(page);
            self.map.publish(offset, entry.pack(page));
        }
    }
}
