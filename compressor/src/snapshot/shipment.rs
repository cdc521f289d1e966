//! Pages on their way from their owner to a [`Writer`](super::Writer). It is never stored.

use std::ops::Range;

use super::bytes::Bytes;
use super::leaf::Spot;
use crate::{Error, PAGE_SIZE, Page, Result, narrow};

/// What the owner of the pages has to say beside them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mark {
    /// So many pages are still to come, if none changes.
    Left(u32),
    /// The pages that follow are in use.
    WorkingSet,
    /// So few are left that the guest may be paused for them.
    Ready,
    /// The guest was paused, and all have come.
    End,
    /// No more will come, for this reason.
    Failed(String),
}

pub(crate) enum Item<'a> {
    /// A page with its bytes, or with the id of their frame in place of its offset.
    Page(u32, Spot, &'a [u8]),
    /// A frame, in place of any earlier one that had its id.
    Frame(u32, &'a [u8]),
    /// Pages from the first on, as they are in RAM.
    Plain(u32, &'a [Page]),
    Zeros(Range<u32>),
    /// Pages that are as the snapshot which the guest came from has them.
    Inherited(Range<u32>),
    Mark(Mark),
}

/// A series of items. Of two about the same page, the later counts.
#[derive(Default)]
pub struct Shipment {
    bytes: Vec<u8>,
}

impl From<Vec<u8>> for Shipment {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes }
    }
}

impl Shipment {
    /// What [`Self::from`] takes.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Empties it.
    pub fn clear(&mut self) {
        self.bytes.clear();
    }

    /// Adds pages as they are in RAM.
    pub fn add_plain(&mut self, first: u32, pages: &[Page]) {
        self.add(Item::Plain(first, pages));
    }

    /// Adds pages that hold nothing.
    pub fn add_zeros(&mut self, pages: Range<u32>) {
        self.add(Item::Zeros(pages));
    }

    /// Adds pages that are as the writer's ancestor has them.
    pub fn add_inherited(&mut self, pages: Range<u32>) {
        self.add(Item::Inherited(pages));
    }

    /// Adds a mark.
    pub fn mark(&mut self, mark: Mark) {
        self.add(Item::Mark(mark));
    }

    /// An item is a tag, a number, a length, and so many bytes.
    pub(crate) fn add(&mut self, item: Item<'_>) {
        let mut put = |tag: u8, number: u32, parts: &[&[u8]]| {
            let len: u32 = narrow(parts.iter().map(|part| part.len()).sum());
            self.bytes.push(tag);
            (self.bytes).extend([number, len].map(u32::to_le_bytes).as_flattened());
            parts.iter().for_each(|part| self.bytes.extend(*part));
        };
        match item {
            Item::Page(page, spot, bytes) => put(0, page, &[&spot.pack(), bytes]),
            Item::Frame(id, bytes) => put(1, id, &[bytes]),
            Item::Plain(first, pages) => put(2, first, &[pages.as_flattened()]),
            Item::Zeros(pages) => put(3, pages.start, &[&pages.end.to_le_bytes()]),
            Item::Inherited(pages) => put(4, pages.start, &[&pages.end.to_le_bytes()]),
            Item::Mark(Mark::Left(pages)) => put(5, pages, &[]),
            Item::Mark(Mark::WorkingSet) => put(6, 0, &[]),
            Item::Mark(Mark::Ready) => put(7, 0, &[]),
            Item::Mark(Mark::End) => put(8, 0, &[]),
            Item::Mark(Mark::Failed(reason)) => put(9, 0, &[reason.as_bytes()]),
        }
    }

    pub(super) fn items(&self) -> impl Iterator<Item = Result<Item<'_>>> {
        let mut bytes = Bytes(&self.bytes);
        std::iter::from_fn(move || {
            (!bytes.0.is_empty()).then(|| next_item(&mut bytes).ok_or_else(malformed))
        })
    }
}

pub(super) fn malformed() -> Error {
    Error::Snapshot("the pages for it came in a form that makes no sense".into())
}

fn next_item<'a>(bytes: &mut Bytes<'a>) -> Option<Item<'a>> {
    let ([tag], number, len) = (bytes.array()?, bytes.u32()?, bytes.u32()?);
    let mut body = Bytes(bytes.take(len as usize)?);
    Some(match tag {
        0 => Item::Page(number, Spot::unpack(&body.array()?)?, body.0),
        1 => Item::Frame(number, body.0),
        2 if number.checked_add(len).is_some() && body.0.len().is_multiple_of(PAGE_SIZE) => {
            Item::Plain(number, body.0.as_chunks().0)
        }
        3 => Item::Zeros(number..body.u32()?),
        4 => Item::Inherited(number..body.u32()?),
        5 => Item::Mark(Mark::Left(number)),
        6 => Item::Mark(Mark::WorkingSet),
        7 => Item::Mark(Mark::Ready),
        8 => Item::Mark(Mark::End),
        9 => Item::Mark(Mark::Failed(String::from_utf8_lossy(body.0).into_owned())),
        _ => return None,
    })
}
