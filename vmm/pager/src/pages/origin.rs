//! A snapshot that guests of the block were restored from. However many they are, it is held once.

use std::collections::VecDeque;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use bellows_compressor::snapshot::{Index, LEAF_PAGES, Leaf, Spot, Unpacker};
use bellows_compressor::{self as store, Error::Damaged, Page, PageIndex};
use bellows_policy::tuning::{GUESS_ROOM_BYTES, SNAPSHOT_FLOOR_BYTES, SNAPSHOT_STRIDE_BYTES, TICK};

use super::budget::Budget;
use crate::error::{During, Result};
use crate::sys::mirror::{Mirror, Reading};

/// How many leaves are kept decoded.
const LEAVES: usize = 16;

/// What there is of a page in DRAM.
pub(crate) enum Lookup {
    Ready(Spot),
    /// These bytes of the file have to be read first.
    Lacks(Range<u64>),
}

pub(crate) struct Origin {
    /// The file's device and inode, and its checksum.
    identity: (u64, u64, u32),
    index: Index,
    unpacker: Unpacker,
    /// Each with its number, the latest first.
    leaves: VecDeque<(u32, Leaf)>,
    mirror: Mirror,
    charged_bytes: u64,
    /// Reading ahead goes from the end of the file to its start, and has come this far.
    ahead: u64,
    /// The latest error and when to try again, until the file works.
    trouble: Option<(String, Instant)>,
}

impl Origin {
    /// It takes no DRAM until it is [settled](Self::settle).
    pub fn open(file: File) -> Result<Self> {
        let (index, metadata) = (Index::open(&file)?, file.metadata());
        let metadata = metadata.during("measure the snapshot")?;
        Ok(Self {
            identity: (metadata.dev(), metadata.ino(), index.checksum()),
            unpacker: Unpacker::new()?,
            leaves: VecDeque::new(),
            mirror: Mirror::new(file, index.file_bytes()).during("make room for the snapshot")?,
            charged_bytes: 0,
            ahead: index.working_set().end,
            trouble: None,
            index,
        })
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.identity == other.identity
    }

    /// The DRAM that holds parts of the file.
    pub fn held_bytes(&self) -> u64 {
        self.mirror.bytes()
    }

    /// The rest of what it has been charged for.
    pub fn staging_bytes(&self) -> u64 {
        self.charged_bytes - self.held_bytes()
    }

    /// About how much of the file a guest needs that has yet to claim so many `pages`.
    pub fn share_for(&self, pages: u32) -> u64 {
        let all = u128::from(self.index.stored_pages().max(1));
        (u128::from(self.index.file_bytes()) * u128::from(pages) / all)
            .try_into()
            .unwrap_or(u64::MAX)
    }

    /// Books the change in its use.
    pub fn settle(&mut self, budget: &mut Budget) {
        let heap = Unpacker::BYTES + LEAVES * Leaf::BYTES + self.index.bytes();
        self.charge(
            self.held_bytes().max(SNAPSHOT_FLOOR_BYTES) + heap as u64,
            budget,
        );
    }

    /// Takes it off the books.
    pub fn close(&mut self, budget: &mut Budget) {
        self.charge(0, budget);
    }

    fn charge(&mut self, bytes: u64, budget: &mut Budget) {
        let before = std::mem::replace(&mut self.charged_bytes, bytes);
        budget.book(|block| match bytes.checked_sub(before) {
            Some(more) => block.charge(more),
            None => block.credit(before - bytes),
        });
    }

    /// Finds a page that the file has.
    pub fn look_up(&mut self, page: u32) -> store::Result<Lookup> {
        let number = page / LEAF_PAGES;
        let leaf = match self.leaves.iter().position(|leaf| leaf.0 == number) {
            Some(at) => self.leaves.remove(at).expect("it was found").1,
            None => {
                let place = self.index.leaf_place(page)?;
                let Some(bytes) = self.mirror.get(&place) else {
                    return Ok(Lookup::Lacks(place));
                };
                self.index.leaf(page, bytes, &mut self.unpacker)?
            }
        };
        let spot = leaf.spot(page);
        self.leaves.truncate(LEAVES - 1);
        self.leaves.push_front((number, leaf));
        let spot = spot.ok_or(Damaged {
            page: PageIndex(page),
            reason: "its snapshot's index lacks it",
        })?;
        Ok(match self.mirror.get(&spot.place()) {
            Some(_) => Lookup::Ready(spot),
            None => Lookup::Lacks(spot.place()),
        })
    }

    fn ready(&mut self, page: u32) -> Option<Spot> {
        match self.look_up(page) {
            Ok(Lookup::Ready(spot)) => Some(spot),
            _ => None,
        }
    }

    /// Whether a page can be read with no wait.
    pub fn is_ready(&mut self, page: u32) -> bool {
        self.ready(page).is_some()
    }

    /// The same, if it was in RAM when the snapshot was taken.
    pub fn is_ready_and_working(&mut self, page: u32) -> bool {
        let working_set = self.index.working_set();
        (self.ready(page)).is_some_and(|spot| working_set.contains(&spot.place().start))
    }

    /// Decodes and checks a page that is ready.
    pub fn read(&mut self, page: u32, out: &mut Page) -> store::Result<()> {
        let Lookup::Ready(spot) = self.look_up(page)? else {
            return Err(store::Error::NotHeld(PageIndex(page)));
        };
        let bytes = self.mirror.get(&spot.place()).expect("it is ready");
        self.unpacker.unpack(page, &spot, bytes, out)
    }

    /// Whether a page is ready, and has exactly these contents.
    pub fn holds(&mut self, page: u32, contents: &Page) -> bool {
        let mut own = [0; size_of::<Page>()];
        self.ready(page).is_some_and(|spot| spot.may_hold(contents))
            && self.read(page, &mut own).is_ok()
            && own == *contents
    }

    /// Sends for what a fault lacks. Where the block has no room, other parts of the file make way.
    pub fn send_for(&mut self, place: &Range<u64>, budget: &mut Budget) -> Result<Option<Reading>> {
        let may_try = (self.trouble.as_ref()).is_none_or(|(_, at)| Instant::now() >= *at);
        let Some(gap) = self
            .mirror
            .first_gap(place)
            .filter(|_| may_try && budget.room() > 0)
        else {
            return Ok(None);
        };
        let free = budget.room().saturating_sub(GUESS_ROOM_BYTES);
        let most = self.held_bytes().max(SNAPSHOT_FLOOR_BYTES) + free;
        let kept = most.saturating_sub(gap.end - gap.start);
        (self.mirror.shrink_to(kept)).during("free a snapshot's pages")?;
        let reading = (self.held_bytes() <= kept).then(|| self.mirror.begin_reading(&gap));
        self.settle(budget);
        Ok(reading)
    }

    /// How much of the file has yet to be read ahead.
    pub fn unread_bytes(&self) -> u64 {
        self.ahead
    }

    /// Whether the working set has been read ahead.
    pub fn has_working_set(&self) -> bool {
        self.ahead <= self.index.working_set().start
    }

    /// Sends for the next part that has not been read, if there is one nearby.
    pub fn read_ahead(&mut self, budget: &mut Budget) -> Option<Reading> {
        let start = self.ahead.saturating_sub(1) / SNAPSHOT_STRIDE_BYTES * SNAPSHOT_STRIDE_BYTES;
        let Some(gap) = self.mirror.first_gap(&(start..self.ahead)) else {
            self.ahead = start;
            return None;
        };
        let reading = self.mirror.begin_reading(&gap);
        self.settle(budget);
        Some(reading)
    }

    /// From now on only faults read the file.
    pub fn stop_reading_ahead(&mut self) {
        self.ahead = 0;
    }

    pub fn has_begun(&self, reading: &Reading) -> bool {
        self.mirror.has_begun(reading)
    }

    pub fn is_reading(&self) -> bool {
        self.mirror.is_reading()
    }

    pub fn end_reading(&mut self, reading: Reading, budget: &mut Budget) {
        self.trouble = self.mirror.end_reading(reading).err().map(|cause| {
            self.stop_reading_ahead();
            (
                format!("cannot read its snapshot: {cause}"),
                Instant::now() + TICK,
            )
        });
        self.settle(budget);
    }

    /// Why the file does not work, if it does not.
    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_ref().map(|(reason, _)| reason.as_str())
    }

    /// Gives up a step's worth of what it holds above `bytes`. Says whether there was any.
    pub fn shrink_towards(&mut self, bytes: u64, budget: &mut Budget) -> Result<bool> {
        let before = self.held_bytes();
        let step = before.saturating_sub(SNAPSHOT_STRIDE_BYTES);
        let kept = bytes.max(step).max(SNAPSHOT_FLOOR_BYTES);
        (self.mirror.shrink_to(kept)).during("free a snapshot's pages")?;
        self.settle(budget);
        Ok(self.held_bytes() < before)
    }
}
