//! The translation table: a versioned header, then one entry a page.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::FileExt;

use crate::entry::Entry;
use crate::error::failed_to;
use crate::mapping::{Mapping, expect_len, next_backed};
use crate::{Error, PAGE_SIZE, PageIndex, Result};

const MAGIC: &[u8; 8] = b"BLWSTORE";
/// Version 1 has no cold tier.
pub(crate) const VERSION: u32 = 2;
const HEADER_BYTES: usize = 64;
const ENTRY_BYTES: usize = 8;

/// What the kernel holds for the table of a store of `pages` pages, header included.
pub fn table_bytes(pages: u32) -> u64 {
    (HEADER_BYTES + pages as usize * ENTRY_BYTES).next_multiple_of(PAGE_SIZE) as u64
}

/// Turns a zeroed file of the right size into an empty table.
pub(crate) fn format(file: &File, pages: u32) -> Result<()> {
    let mut map = Mapping::new(file)?;
    map.populate()?;
    map.bytes_mut()[..HEADER_BYTES].copy_from_slice(&header(VERSION, pages));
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

/// Validates the header and returns its version and page count.
pub(crate) fn read_header(file: &File) -> Result<(u32, u32)> {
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
    Ok((version, pages))
}

pub(crate) struct Table {
    map: Mapping,
    pages: u32,
    version: u32,
}

impl Table {
    pub fn open(file: &File) -> Result<Self> {
        let (version, pages) = read_header(file)?;
        expect_len(file, "table", table_bytes(pages))?;
        // A hole would read as entries of absent pages.
        let backed = next_backed(file, 0)?.map_or(0, |run| run.end as u64);
        if backed != table_bytes(pages) {
            return Err(Error::Format(format!(
                "the table has a hole at byte {backed}"
            )));
        }
        Ok(Self {
            map: Mapping::new(file)?,
            pages,
            version,
        })
    }

    pub fn pages(&self) -> u32 {
        self.pages
    }

    pub fn version(&self) -> u32 {
        self.version
    }

    pub fn get(&self, page: PageIndex) -> Result<Entry> {
        let (words, _) = self.map.bytes()[self.offset(page)..].as_chunks();
        Entry::unpack(u64::from_le_bytes(words[0]), page)
    }

    /// Replaces an entry in one store, after every earlier write and before every later one.
    pub fn publish(&mut self, page: PageIndex, entry: Entry) {
        self.map.publish(self.offset(page), entry.pack(page));
    }

    fn offset(&self, page: PageIndex) -> usize {
        assert!(
            page.0 < self.pages,
            "page {} is outside a store of {} pages",
            page.0,
            self.pages
        );
        HEADER_BYTES + page.0 as usize * ENTRY_BYTES
    }
}
