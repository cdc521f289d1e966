//! Compresses the pages that were shipped as they are in RAM.

use zstd_safe::CCtx;

use super::leaf::{Form, Spot};
use super::shipment::{Item, Shipment};
use crate::checksum::Checksum;
use crate::codec::{zstd_context, zstd_error};
use crate::cold::filter;
use crate::{PAGE_SIZE, Page, Result, narrow};

/// The pages of a frame. More are denser, and make a fault on one of them slower.
pub(super) const FRAME_PAGES: usize = 16;
const LEVEL: i32 = 3;
/// No cluster has it.
const FRAME_ID: u32 = u32::MAX;

/// It needs no writer, so several can work at once.
pub struct Packer {
    zstd: CCtx<'static>,
    /// The pages of the next frame, filtered, each with its number and its check.
    filtered: Vec<Page>,
    members: Vec<(u32, u32)>,
    frame: Vec<u8>,
}

impl Packer {
    /// Makes one.
    pub fn new() -> Result<Self> {
        Ok(Self {
            zstd: zstd_context(LEVEL)?,
            filtered: vec![[0; PAGE_SIZE]; FRAME_PAGES],
            members: Vec::new(),
            frame: vec![0; zstd_safe::compress_bound(FRAME_PAGES * PAGE_SIZE)],
        })
    }

    /// The same pages, as a writer takes them.
    pub fn pack(&mut self, shipment: &Shipment) -> Result<Shipment> {
        let mut out = Shipment::default();
        self.members.clear();
        for item in shipment.items() {
            match item? {
                Item::Plain(first, pages) => (pages.iter().zip(first..))
                    .try_for_each(|(contents, page)| self.take(page, contents, &mut out))?,
                other => {
                    self.flush(&mut out)?;
                    out.add(other);
                }
            }
        }
        self.flush(&mut out)?;
        Ok(out)
    }

    /// A frame's pages ascend, so that none of them is overtaken by a later word on it.
    fn take(&mut self, page: u32, contents: &Page, out: &mut Shipment) -> Result<()> {
        if self.members.last().is_some_and(|last| last.0 >= page) {
            self.flush(out)?;
        }
        if *contents == [0; PAGE_SIZE] {
            out.add_zeros(page..page + 1);
            return Ok(());
        }
        let filtered = &mut self.filtered[self.members.len()];
        filter::apply(filter::POINTERS, contents, filtered);
        self.members.push((page, Checksum::of(contents).short()));
        match self.members.len() {
            FRAME_PAGES => self.flush(out),
            _ => Ok(()),
        }
    }

    fn flush(&mut self, out: &mut Shipment) -> Result<()> {
        let Some(last) = self.members.len().checked_sub(1) else {
            return Ok(());
        };
        let pages = self.filtered[..=last].as_flattened();
        let len = (self.zstd.compress2(&mut self.frame[..], pages)).map_err(zstd_error)?;
        out.add(Item::Frame(FRAME_ID, &self.frame[..len]));
        for (slot, (page, check)) in self.members.drain(..).enumerate() {
            let form = Form::Member {
                last: narrow(last),
                slot: narrow(slot),
                filter: filter::POINTERS,
            };
            let spot = Spot {
                offset: FRAME_ID.into(),
                len: narrow(len),
                form,
                check,
            };
            out.add(Item::Page(page, spot, &[]));
        }
        Ok(())
    }
}
