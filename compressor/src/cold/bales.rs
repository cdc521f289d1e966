//! The densest form: up to 256 pages of many clusters, compressed together.
//!
//! A baled cluster keeps its id and its head, so no table entry changes. It becomes a stub, which
//! links to its place in the bale. A bale is freed with its last stub, and is never rewritten: once it
//! is worn, each of its clusters is made an ordinary one again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;

use super::head::{Head, Link};
use crate::Result;
use crate::mapping::Mapping;

pub(super) struct Bale {
    bytes: u64,
    pub pages: usize,
    /// How many of those are members that some table entry names.
    pub live: usize,
    pub stubs: Vec<u32>,
}

impl Bale {
    fn unused_bytes(&self) -> u64 {
        self.bytes * self.pages.saturating_sub(self.live) as u64 / self.pages as u64
    }

    /// What is left would take clearly less as clusters.
    fn is_worn(&self) -> bool {
        self.live * 4 < self.pages * 3
    }
}

pub(super) struct Bales {
    pub list: BTreeMap<u32, Bale>,
    worn: BTreeSet<u32>,
    /// The size of all bales, less what no page uses of those that are not worn.
    pub payload_bytes: u64,
    /// What no page uses of those that are.
    pub stale_bytes: u64,
    /// The clusters in the baler, each with its first page there, until one changes.
    pub pending: Vec<(u32, u32)>,
    pub ticket: u64,
    pub map: Mapping,
    /// Where in the arena's file a bale is decoded. It is allocated while there are any.
    pub desk: Range<usize>,
    has_desk: bool,
    pub on_desk: Option<u32>,
}

impl Bales {
    pub fn new(file: &File, desk: Range<usize>) -> Result<Self> {
        Ok(Self {
            list: BTreeMap::new(),
            worn: BTreeSet::new(),
            payload_bytes: 0,
            stale_bytes: 0,
            pending: Vec::new(),
            ticket: 0,
            map: Mapping::new(file)?,
            desk,
            // Until it is trimmed, it is as the last store left it.
            has_desk: true,
            on_desk: None,
        })
    }

    pub fn backed_bytes(&self) -> usize {
        usize::from(self.has_desk) * self.desk.len()
    }

    pub fn trim(&mut self) -> Result<()> {
        match self.list.is_empty() && std::mem::take(&mut self.has_desk) {
            true => self.map.punch(self.desk.clone()),
            false => Ok(()),
        }
    }

    pub fn add(&mut self, id: u32, bytes: usize, pages: usize) {
        if self.list.is_empty() {
            self.map.bytes_mut()[self.desk.clone()].fill(0);
            self.has_desk = true;
        }
        let bale = Bale {
            bytes: bytes as u64,
            pages,
            live: 0,
            stubs: Vec::new(),
        };
        self.count(id, &bale, true);
        self.list.insert(id, bale);
    }

    /// Adds a bale to the figures, or takes it out.
    fn count(&mut self, id: u32, bale: &Bale, is_there: bool) {
        let step = if is_there {
            u64::saturating_add
        } else {
            u64::saturating_sub
        };
        let (stale, hidden) = match bale.is_worn() {
            true => (bale.unused_bytes(), 0),
            false => (0, bale.unused_bytes()),
        };
        self.payload_bytes = step(self.payload_bytes, bale.bytes - hidden);
        self.stale_bytes = step(self.stale_bytes, stale);
        match is_there && bale.is_worn() {
            true => self.worn.insert(id),
            false => self.worn.remove(&id),
        };
    }

    /// Changes a bale, and says whether it has gone, for lack of stubs.
    pub fn update(&mut self, id: u32, change: impl FnOnce(&mut Bale)) -> bool {
        let Some(mut bale) = self.list.remove(&id) else {
            return false;
        };
        self.count(id, &bale, false);
        change(&mut bale);
        if bale.stubs.is_empty() {
            self.on_desk.take_if(|on_desk| *on_desk == id);
            return true;
        }
        self.count(id, &bale, true);
        self.list.insert(id, bale);
        false
    }

    /// A stub that had `before` members in use has `after` now.
    pub fn note_use(&mut self, link: Link, before: usize, after: usize) {
        if before != after {
            self.update(link.bale, |it| {
                it.live = (it.live + after).saturating_sub(before)
            });
        }
    }

    /// A cluster is about to be freed or replaced. Returns its bale, if no other needs that.
    pub fn forget(&mut self, cluster: u32, head: &Head) -> Option<u32> {
        self.pending.retain(|(pending, _)| *pending != cluster);
        let leave = |bale: &mut Bale| {
            bale.live = bale.live.saturating_sub(head.in_use());
            bale.stubs.retain(|&stub| stub != cluster);
        };
        Some(head.link?.bale).filter(|&bale| self.update(bale, leave))
    }

    /// A cluster to take out of a worn bale.
    pub fn next_to_unbale(&self) -> Option<u32> {
        self.list[self.worn.first()?].stubs.first().copied()
    }
}
