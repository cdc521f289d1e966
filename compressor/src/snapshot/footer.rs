//! The two ends of a file, which say what it is and where its parts are.

use std::ops::Range;

use super::bytes::Bytes;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"BLWSNAPS";
const END_MAGIC: &[u8; 8] = b"BLWSNEND";
const VERSION: u32 = 1;
pub(super) const HEADER_BYTES: usize = 12;
pub(super) const FOOTER_BYTES: usize = 80;

/// The most that an [`Attachment`] may hold.
pub const MAX_ATTACHMENT_BYTES: usize = 128 << 20;

/// What a file holds beside pages. It means nothing to this crate.
#[derive(Clone, Copy, Debug)]
pub enum Attachment {
    /// The state of the guest's devices.
    Devices,
    /// What the guest is made of.
    Manifest,
}

pub(super) fn damaged(what: &str) -> Error {
    Error::Snapshot(format!("it is damaged: {what}"))
}

pub(super) fn header() -> Vec<u8> {
    [MAGIC, &VERSION.to_le_bytes()[..]].concat()
}

/// `start` is as much of a header as the file has.
pub(super) fn check_header(start: &[u8]) -> Result<()> {
    let mut start = Bytes(start);
    if start.take(MAGIC.len()) != Some(MAGIC) {
        return Err(Error::Snapshot("it is not a Bellows snapshot".into()));
    }
    match start.u32() {
        Some(VERSION) | None => Ok(()),
        Some(other) => Err(Error::Snapshot(format!(
            "it has format version {other}, and this build reads version {VERSION}; \
             use the Bellows that wrote it, or a later one"
        ))),
    }
}

/// Bytes of the file that have a checksum of their own.
#[derive(Clone, Debug, Default)]
pub(super) struct Part {
    pub place: Range<u64>,
    pub checksum: u32,
}

impl Part {
    pub fn check(&self, bytes: &[u8], name: &str) -> Result<()> {
        match crc32fast::hash(bytes) == self.checksum {
            true => Ok(()),
            false => Err(damaged(&format!("its {name} does not match its checksum"))),
        }
    }
}

#[derive(Debug)]
pub(super) struct Footer {
    pub pages: u32,
    /// The pages from here up to the leaves were in RAM.
    pub working_set_at: u64,
    pub leaves_at: u64,
    /// They follow the leaves, in the order of [`Attachment`]. Each comes with its decoded size.
    pub attachments: [(Part, u32); 2],
    /// It follows those, and the footer follows it.
    pub directory: Part,
    /// Of all that is before the footer.
    pub checksum: u32,
}

impl Footer {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.pages.to_le_bytes().to_vec();
        out.extend(self.working_set_at.to_le_bytes());
        out.extend(self.leaves_at.to_le_bytes());
        for (part, decoded) in &self.attachments {
            out.extend(part.place.start.to_le_bytes());
            out.extend([part.checksum, *decoded].map(u32::to_le_bytes).concat());
        }
        out.extend(self.directory.place.start.to_le_bytes());
        out.extend(
            [self.directory.checksum, self.checksum]
                .map(u32::to_le_bytes)
                .concat(),
        );
        out.extend([0; 4]);
        out.extend(END_MAGIC);
        let checksum = crc32fast::hash(&out).to_le_bytes();
        out[FOOTER_BYTES - 12..][..4].copy_from_slice(&checksum);
        out
    }

    /// `bytes` end the file, and start at `at`.
    pub fn decode(bytes: &[u8], at: u64) -> Result<Self> {
        let footer = Self::parse(Bytes(bytes), at).filter(|_| bytes.ends_with(END_MAGIC));
        let footer = footer.ok_or_else(|| {
            Error::Snapshot("it is cut short, or its end has been overwritten".into())
        })?;
        if footer.encode() != bytes {
            return Err(damaged("its footer does not match its checksum"));
        }
        let [(devices, _), (manifest, _)] = &footer.attachments;
        let starts = [devices, manifest, &footer.directory].map(|part| part.place.start);
        let bounds = [HEADER_BYTES as u64, footer.working_set_at, footer.leaves_at];
        if !bounds.into_iter().chain(starts).chain([at]).is_sorted() {
            return Err(damaged("its parts do not fit in it"));
        }
        let is_sane = |(part, decoded): &(Part, u32)| {
            *decoded as usize <= MAX_ATTACHMENT_BYTES
                && part.place.end - part.place.start <= 2 * u64::from(*decoded) + 64
        };
        match footer.attachments.iter().all(is_sane) {
            true => Ok(footer),
            false => Err(damaged("an attachment has an impossible size")),
        }
    }

    fn parse(mut bytes: Bytes<'_>, at: u64) -> Option<Self> {
        let (pages, working_set_at, leaves_at) = (bytes.u32()?, bytes.u64()?, bytes.u64()?);
        let mut next = || Some((bytes.u64()?, bytes.u32()?, bytes.u32()?));
        let [devices, manifest, directory] = [next()?, next()?, next()?];
        let part = |(start, checksum, _), end| Part {
            place: start..end,
            checksum,
        };
        Some(Self {
            pages,
            working_set_at,
            leaves_at,
            attachments: [
                (part(devices, manifest.0), devices.2),
                (part(manifest, directory.0), manifest.2),
            ],
            directory: part(directory, at),
            checksum: directory.2,
        })
    }
}
