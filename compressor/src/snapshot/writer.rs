//! Writes a file from its start to its end, and never goes back.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::footer::{self, Footer, MAX_ATTACHMENT_BYTES, Part, damaged};
use super::index::{Index, directory_entry};
use super::leaf::{Form, LEAF_PAGES, Leaf, Spot};
use super::shipment::{Item, Mark, Shipment, malformed};
use super::unpacker::Unpacker;
use crate::codec::{zstd_context, zstd_error};
use crate::error::failed_to;
use crate::{Error, Result, narrow};

const LEVEL: i32 = 3;

/// The stream, and what has gone into it.
struct Output<W> {
    stream: W,
    len: u64,
    checksum: crc32fast::Hasher,
}

impl<W: Write> Output<W> {
    /// Says where they went.
    fn put(&mut self, bytes: &[u8]) -> Result<Range<u64>> {
        (self.stream.write_all(bytes)).map_err(failed_to("write the snapshot"))?;
        self.checksum.update(bytes);
        self.len += bytes.len() as u64;
        Ok(self.len - bytes.len() as u64..self.len)
    }

    fn put_part(&mut self, bytes: &[u8]) -> Result<Part> {
        Ok(Part {
            place: self.put(bytes)?,
            checksum: crc32fast::hash(bytes),
        })
    }
}

/// The file that the guest came from.
struct Ancestor {
    file: File,
    index: Index,
    unpacker: Unpacker,
    leaf: Option<(u32, Leaf)>,
    /// Where each of its frames that has been copied went.
    copied: HashMap<u64, u64>,
}

impl Ancestor {
    fn read(&self, place: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = vec![0; place.clone().count()];
        (self.file.read_exact_at(&mut bytes, place.start))
            .map_err(failed_to("read the snapshot that the VM came from"))?;
        Ok(bytes)
    }

    fn spot(&mut self, page: u32) -> Result<Spot> {
        let number = page / LEAF_PAGES;
        if self.leaf.as_ref().is_none_or(|leaf| leaf.0 != number) {
            let bytes = self.read(self.index.leaf_place(page)?)?;
            self.leaf = Some((number, self.index.leaf(page, &bytes, &mut self.unpacker)?));
        }
        let spot = self.leaf.as_ref().and_then(|leaf| leaf.1.spot(page));
        spot.ok_or_else(|| damaged("the snapshot that the VM came from lacks a page"))
    }

    fn copy(&mut self, page: u32, out: &mut Output<impl Write>) -> Result<Spot> {
        let spot = self.spot(page)?;
        let offset = match (spot.form, self.copied.get(&spot.offset)) {
            (Form::Filled, _) => 0,
            (Form::Member { .. }, Some(&offset)) => offset,
            _ => out.put(&self.read(spot.place())?)?.start,
        };
        if matches!(spot.form, Form::Member { .. }) {
            self.copied.insert(spot.offset, offset);
        }
        Ok(Spot { offset, ..spot })
    }
}

/// Until it is finished it holds the index, which takes 20 bytes for each page.
pub struct Writer<W> {
    out: Output<W>,
    pages: u32,
    leaves: BTreeMap<u32, Leaf>,
    /// Where the latest frame of each id went.
    frames: HashMap<u32, Range<u64>>,
    working_set_at: Option<u64>,
    ancestor: Option<Ancestor>,
}

impl<W: Write> Writer<W> {
    /// Starts the file of a guest of `pages` pages, which may have been restored from `ancestor`.
    pub fn new(stream: W, pages: u32, ancestor: Option<File>) -> Result<Self> {
        let open = |file| {
            Ok(Ancestor {
                index: Index::open(&file)?,
                file,
                unpacker: Unpacker::new()?,
                leaf: None,
                copied: HashMap::new(),
            })
        };
        let mut writer = Self {
            out: Output {
                stream,
                len: 0,
                checksum: crc32fast::Hasher::new(),
            },
            pages,
            leaves: BTreeMap::new(),
            frames: HashMap::new(),
            working_set_at: None,
            ancestor: ancestor.map(open).transpose()?,
        };
        writer.out.put(&footer::header())?;
        Ok(writer)
    }

    /// Appends what a [`Packer`](super::Packer) has made, and returns its marks.
    pub fn append(&mut self, shipment: &Shipment) -> Result<Vec<Mark>> {
        let mut marks = Vec::new();
        for item in shipment.items() {
            match item? {
                Item::Frame(id, bytes) => _ = self.frames.insert(id, self.out.put(bytes)?),
                Item::Page(page, spot, bytes) => {
                    let spot = self.place(spot, bytes)?;
                    self.set(page, spot)?;
                }
                Item::Zeros(pages) if pages.end <= self.pages => self.forget(pages),
                Item::Inherited(pages) => {
                    for page in pages {
                        let ancestor = self.ancestor.as_mut().ok_or_else(malformed)?;
                        let spot = ancestor.copy(page, &mut self.out)?;
                        self.set(page, spot)?;
                    }
                }
                Item::Mark(Mark::WorkingSet) => self.working_set_at = Some(self.out.len),
                Item::Mark(mark) => marks.push(mark),
                Item::Plain(..) | Item::Zeros(_) => return Err(malformed()),
            }
        }
        Ok(marks)
    }

    fn place(&mut self, spot: Spot, bytes: &[u8]) -> Result<Spot> {
        let place = match spot.form {
            Form::Filled => Some(0..0),
            Form::Single(_) => Some(self.out.put(bytes)?),
            Form::Member { .. } => {
                (spot.offset.try_into().ok()).and_then(|id: u32| self.frames.get(&id).cloned())
            }
        };
        let place = place.filter(|place| place.end - place.start == spot.len.into());
        let offset = place.ok_or_else(malformed)?.start;
        Ok(Spot { offset, ..spot })
    }

    fn set(&mut self, page: u32, spot: Spot) -> Result<()> {
        if page >= self.pages {
            return Err(malformed());
        }
        let leaf = self.leaves.entry(page / LEAF_PAGES);
        leaf.or_insert_with(Leaf::empty).set(page, Some(spot));
        Ok(())
    }

    fn forget(&mut self, pages: Range<u32>) {
        for page in pages {
            if let Some(leaf) = self.leaves.get_mut(&(page / LEAF_PAGES)) {
                leaf.set(page, None);
            }
        }
    }

    /// Passes on what the stream has held back.
    pub fn flush(&mut self) -> Result<()> {
        (self.out.stream.flush()).map_err(failed_to("write the snapshot"))
    }

    /// Ends the file with its index and its attachments. Returns the stream, flushed, and the file's size.
    pub fn finish(mut self, devices: &[u8], manifest: &[u8]) -> Result<(W, u64)> {
        if devices.len().max(manifest.len()) > MAX_ATTACHMENT_BYTES {
            let limit = MAX_ATTACHMENT_BYTES >> 20;
            let reason = format!("its device state or its manifest is over {limit} MiB");
            return Err(Error::Snapshot(reason));
        }
        let mut zstd = zstd_context(LEVEL)?;
        let mut compress = |bytes: &[u8]| {
            let mut encoded = Vec::with_capacity(zstd_safe::compress_bound(bytes.len()));
            zstd.compress2(&mut encoded, bytes).map_err(zstd_error)?;
            Ok::<_, Error>(encoded)
        };
        let (leaves_at, mut directory) = (self.out.len, Vec::new());
        for (number, leaf) in std::mem::take(&mut self.leaves) {
            let presence = leaf.presence();
            if presence.iter().any(|&bits| bits != 0) {
                let encoded = compress(&leaf.to_planes())?;
                directory.extend(directory_entry(number, &encoded, &presence));
                self.out.put(&encoded)?;
            }
        }
        let mut attach = |bytes: &[u8]| {
            Ok::<_, Error>((self.out.put_part(&compress(bytes)?)?, narrow(bytes.len())))
        };
        let footer = Footer {
            pages: self.pages,
            working_set_at: self.working_set_at.unwrap_or(leaves_at),
            leaves_at,
            attachments: [attach(devices)?, attach(manifest)?],
            directory: self.out.put_part(&directory)?,
            checksum: self.out.checksum.clone().finalize(),
        };
        self.out.put(&footer.encode())?;
        self.flush()?;
        Ok((self.out.stream, self.out.len))
    }
}
