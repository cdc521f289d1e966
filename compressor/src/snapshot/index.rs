//! Opens a file, and finds its parts.

use std::fs::File;
use std::io::ErrorKind;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use memmap2::MmapMut;

use super::bytes::Bytes;
use super::footer::{Attachment, FOOTER_BYTES, Footer, HEADER_BYTES, Part, check_header, damaged};
use super::leaf::{LEAF_BYTES, LEAF_PAGES, Leaf};
use super::unpacker::Unpacker;
use crate::error::failed_to;
use crate::{Decoder, Error, PAGE_SIZE, Result, narrow};

const PRESENCE_BYTES: usize = LEAF_PAGES as usize / 8;
/// A leaf's number, length and checksum, and a bit for each of its pages.
const ENTRY_BYTES: usize = 12 + PRESENCE_BYTES;
/// Those of 2 TiB.
const MAX_PAGES: u32 = 1 << 29;
/// What is read at a time, of a whole file or of its directory.
const STRIDE_BYTES: usize = ENTRY_BYTES * PAGE_SIZE * 4;

/// Reads in whole pages to aligned memory, since the file may be open for direct I/O.
fn read<T>(file: &File, place: Range<u64>, take: impl FnOnce(&[u8]) -> Result<T>) -> Result<T> {
    let skipped: usize = (place.start % PAGE_SIZE as u64).try_into().unwrap_or(0);
    let len = usize::try_from(place.end - place.start).map_err(|_| damaged("a part is huge"))?;
    let buffer = MmapMut::map_anon((skipped + len).next_multiple_of(PAGE_SIZE));
    let (mut buffer, mut done) = (buffer.map_err(failed_to("read the snapshot"))?, 0);
    while done < skipped + len {
        match file.read_at(
            &mut buffer[done..],
            place.start - skipped as u64 + done as u64,
        ) {
            Ok(0) => return Err(Error::Snapshot("it has been cut short".into())),
            Ok(bytes) => done += bytes,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(failed_to("read the snapshot")(error)),
        }
    }
    take(&buffer[skipped..][..len])
}

fn strides(place: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    (place.clone().step_by(STRIDE_BYTES)).map(move |at| at..place.end.min(at + STRIDE_BYTES as u64))
}

/// What opening a file has found out.
#[derive(Debug)]
pub struct Index {
    footer: Footer,
    /// Those that have any page, by number.
    leaves: Vec<(u32, Part)>,
    stored_pages: u32,
}

impl Index {
    /// Checks a file's two ends and its directory.
    pub fn open(file: &File) -> Result<Self> {
        Self::open_with(file, |_, _| {})
    }

    /// The same. `present` is shown the first page of each leaf, and a bit for each of its pages that
    /// the file has. They count only if this succeeds.
    pub fn open_with(file: &File, mut present: impl FnMut(u32, &[u8])) -> Result<Self> {
        let len = file
            .metadata()
            .map_err(failed_to("read the snapshot"))?
            .len();
        read(file, 0..len.min(HEADER_BYTES as u64), check_header)?;
        let at = len.saturating_sub(FOOTER_BYTES as u64);
        let footer = read(file, at..len, |bytes| Footer::decode(bytes, at))?;
        let (directory, most) = (footer.directory.clone(), footer.pages.div_ceil(LEAF_PAGES));
        let bytes = directory.place.end - directory.place.start;
        if !((1..=MAX_PAGES).contains(&footer.pages) && bytes.is_multiple_of(ENTRY_BYTES as u64))
            || bytes / ENTRY_BYTES as u64 > most.into()
        {
            return Err(damaged("its directory has an impossible size"));
        }
        let mut index = Self {
            footer,
            leaves: Vec::new(),
            stored_pages: 0,
        };
        let (mut checksum, mut is_sound) = (crc32fast::Hasher::new(), true);
        for stride in strides(directory.place) {
            read(file, stride, |bytes| {
                checksum.update(bytes);
                let mut entries = bytes.chunks(ENTRY_BYTES).map(Bytes);
                is_sound = is_sound && entries.all(|it| index.enter(it, &mut present).is_some());
                Ok(())
            })?;
        }
        match (checksum.finalize() == directory.checksum, is_sound) {
            (false, _) => Err(damaged("its directory does not match its checksum")),
            (_, false) => Err(damaged("its directory names what it cannot have")),
            _ => Ok(index),
        }
    }

    fn enter(&mut self, mut entry: Bytes<'_>, present: &mut impl FnMut(u32, &[u8])) -> Option<()> {
        let (number, len, checksum) = (entry.u32()?, entry.u32()?, entry.u32()?);
        let last = self.leaves.last();
        let start = last.map_or(self.footer.leaves_at, |(_, part)| part.place.end);
        let (place, first) = (
            start..start + u64::from(len),
            number.checked_mul(LEAF_PAGES)?,
        );
        let pages = self.footer.pages.checked_sub(first).filter(|it| *it > 0)?;
        let has = |page: u32| entry.0[page as usize / 8] >> (page % 8) & 1 == 1;
        let fits = last.is_none_or(|(last, _)| *last < number)
            && (1..=2 * LEAF_BYTES).contains(&(len as usize))
            && place.end <= self.footer.attachments[0].0.place.start
            && !(pages..LEAF_PAGES).any(has);
        fits.then(|| {
            self.leaves.push((number, Part { place, checksum }));
            self.stored_pages += entry.0.iter().map(|bits| bits.count_ones()).sum::<u32>();
            present(first, entry.0);
        })
    }

    /// The size of the guest's memory.
    pub fn pages(&self) -> u32 {
        self.footer.pages
    }

    /// How many of those the file has. The others are zeros.
    pub fn stored_pages(&self) -> u32 {
        self.stored_pages
    }

    /// The size of the file.
    pub fn file_bytes(&self) -> u64 {
        self.footer.directory.place.end + FOOTER_BYTES as u64
    }

    /// The checksum of all of it, as its footer states that.
    pub fn checksum(&self) -> u32 {
        self.footer.checksum
    }

    /// How much memory this takes.
    pub fn bytes(&self) -> usize {
        self.leaves.capacity() * size_of::<(u32, Part)>()
    }

    /// The pages that were in RAM, those that changed last at the end, and then the leaves. All other
    /// pages come before it.
    pub fn working_set(&self) -> Range<u64> {
        self.footer.working_set_at..self.footer.attachments[0].0.place.start
    }

    fn part_of(&self, page: u32) -> Result<&Part> {
        let at = (self.leaves).binary_search_by_key(&(page / LEAF_PAGES), |(number, _)| *number);
        at.map(|at| &self.leaves[at].1)
            .map_err(|_| damaged("a leaf is missing"))
    }

    /// Where the leaf of a page that the file has is.
    pub fn leaf_place(&self, page: u32) -> Result<Range<u64>> {
        Ok(self.part_of(page)?.place.clone())
    }

    /// Decodes and checks that leaf, from the `bytes` there.
    pub fn leaf(&self, page: u32, bytes: &[u8], unpacker: &mut Unpacker) -> Result<Leaf> {
        self.part_of(page)?.check(bytes, "index")?;
        let mut planes = [0; LEAF_BYTES];
        if !unpacker.decoder().decode_zstd(bytes, &mut planes) {
            return Err(damaged("its index does not decode"));
        }
        let leaf = Leaf::from_planes(&planes);
        let mut spots = (0..LEAF_PAGES).filter_map(|page| leaf.spot(page));
        match spots.all(|spot| spot.place().end <= self.footer.leaves_at) {
            true => Ok(leaf),
            false => Err(damaged("its index points outside it")),
        }
    }

    /// Reads and checks an attachment.
    pub fn attachment(&self, file: &File, which: Attachment) -> Result<Vec<u8>> {
        let (part, len) = &self.footer.attachments[which as usize];
        read(file, part.place.clone(), |bytes| {
            part.check(bytes, ["device state", "manifest"][which as usize])?;
            let mut out = vec![0; *len as usize];
            match Decoder::new()?.decode_zstd(bytes, &mut out) {
                true => Ok(out),
                false => Err(damaged("an attachment does not decode")),
            }
        })
    }

    /// Checks every byte of the file, and tells `progress` how many that has been so far.
    pub fn verify(&self, file: &File, mut progress: impl FnMut(u64)) -> Result<()> {
        let mut checksum = crc32fast::Hasher::new();
        for stride in strides(0..self.footer.directory.place.end) {
            read(file, stride.clone(), |bytes| {
                checksum.update(bytes);
                Ok(())
            })?;
            progress(stride.end);
        }
        match checksum.finalize() == self.footer.checksum {
            true => Ok(()),
            false => Err(damaged("its contents do not match their checksum")),
        }
    }
}

pub(super) fn directory_entry(number: u32, encoded: &[u8], presence: &[u8]) -> Vec<u8> {
    let words = [number, narrow(encoded.len()), crc32fast::hash(encoded)];
    [words.map(u32::to_le_bytes).as_flattened(), presence].concat()
}
