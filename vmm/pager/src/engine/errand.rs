//! What a courier does. An errand owns all that it needs, and knows no page's state.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use arrayvec::ArrayVec;
use bellows_policy::{BATCH_PAGES, FRAME_PAGES, PageId};
use fail::fail_point;

use super::first_aid::FirstAid;
use super::kits::Kit;
use super::ticket::Ticket;
use crate::pages::budget::Budget;
use crate::pages::spill::Writing;
use crate::reach::{Joined, Reach};
use crate::sys::mirror::Reading;
use crate::sys::spill_file::Transfer;
use crate::sys::uffd::{Access, Refusal};
use crate::units::{bytes, narrow};

/// Some of a guest's pages, in order.
pub(super) type Pages = ArrayVec<u32, BATCH_PAGES>;

/// All but the last two come with the first page of their guest.
#[expect(clippy::large_enum_variant, reason = "it is boxed as a whole")]
pub(super) enum Errand {
    Fetch(PageId, Fetch),
    Load(PageId, Load),
    /// The same, for a copy of the guest's memory.
    Copy(PageId, Load),
    Spill(PageId, Writing, Kit),
    Join(PageId, Join),
    Read(Reading),
    FirstAid(FirstAid),
}

impl Errand {
    pub fn run(&mut self) {
        match self {
            Self::Fetch(_, fetch) => fetch.run(),
            Self::Read(reading) => reading.run(),
            Self::Load(_, load) | Self::Copy(_, load) => load.transfer.read(&mut load.kit.buffer),
            Self::Spill(_, writing, kit) => writing.transfer.write(&kit.buffer),
            Self::Join(_, join) => join.outcome = join.run(),
            Self::FirstAid(aid) => aid.run(),
        }
    }
}

/// Decodes pages from the kit's parcel, and installs them.
pub(super) struct Fetch {
    pub pages: Pages,
    pub kit: Kit,
    pub access: Access,
    pub reach: Arc<Reach>,
    pub ticket: Arc<Ticket>,
    /// How many were installed, from the first. Why the rest were not is for another try to find.
    pub installed: usize,
}

impl Fetch {
    fn run(&mut self) {
        let Kit { buffer, parcel } = &mut self.kit;
        let is_sound = |at: &usize| parcel.unpack(*at, &mut buffer[*at]).is_ok();
        let sound = (0..self.pages.len()).take_while(is_sound).count();
        fail_point!("fetch.decoded");
        if !self.ticket.take() {
            return;
        }
        while let Some(run) = first_run(&self.pages[self.installed..sound])
            && let Ok(count) = (self.reach).copy(run, &buffer[self.installed..], self.access)
        {
            self.installed += count as usize;
        }
        fail_point!("fetch.installed");
    }
}

/// The first of `pages`, and its neighbours that follow it.
pub(super) fn first_run(pages: &[u32]) -> Option<Range<u32>> {
    let run = pages.chunk_by(|a, b| a + 1 == *b).next()?;
    Some(run[0]..run[0] + narrow::<u32>(run.len()))
}

/// Reads spilled pages into the kit's buffer. The key stays with the pager's first thread.
pub(super) struct Load {
    pub pages: Pages,
    pub kit: Kit,
    pub transfer: Transfer,
    /// For how many the budget still keeps room.
    pub reserved_pages: u32,
}

impl Load {
    /// Gives up the room of as many of `pages` as it has.
    pub fn release(&mut self, budget: &mut Budget, pages: u32) {
        let pages = pages.min(self.reserved_pages);
        self.reserved_pages -= pages;
        budget.release(bytes(pages));
    }
}

/// Makes huge pages of frames that have no contents outside RAM.
pub(super) struct Join {
    pub frames: Range<u32>,
    pub kind: JoinKind,
    pub reach: Arc<Reach>,
    pub reserved_bytes: u64,
    pub since: Instant,
    pub outcome: Result<Joined, Refusal>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum JoinKind {
    /// The frame is whole.
    Whole,
    /// The guest waits for one of its holes. They are filled first, since it wakes before the end.
    Touched,
    /// The frames are empty, and the kernel fills them. For that it wants the next page open too.
    Ahead,
}

impl JoinKind {
    /// The pages that are unregistered meanwhile.
    pub fn open(self, frames: &Range<u32>) -> Range<u32> {
        frames.start..frames.end + u32::from(self == Self::Ahead)
    }
}

impl Join {
    fn run(&self) -> Result<Joined, Refusal> {
        let frames = self.frames.clone();
        match self.kind {
            JoinKind::Whole => {}
            JoinKind::Touched => {
                self.reach.fill_holes(frames.clone())?;
                self.reach.prepare_to_join(frames.clone());
            }
            JoinKind::Ahead => (frames.clone().step_by(FRAME_PAGES as usize))
                .try_for_each(|first| self.reach.fill_holes(first..first + 1))?,
        }
        fail_point!("frame.filled");
        self.reach.join(frames, self.kind.open(&self.frames))
    }
}
