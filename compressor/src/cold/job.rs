//! A cluster in the making: gathered by the store, encoded on any thread, committed by the store.

use zstd_safe::{CCtx, CParameter};

use super::filter;
use super::head::{CLUSTER_PAGES, Head, SMALL_CLUSTER_PAGES};
use crate::codec::{zstd_context, zstd_error};
use crate::object::MAX_PAYLOAD_BYTES;
use crate::{PAGE_SIZE, Page, Result, narrow};

/// The most that a cluster's head and payload take together.
pub(super) const MAX_CLUSTER_BYTES: usize = u16::MAX as usize;
pub(super) const MAX_PIECES: usize = MAX_CLUSTER_BYTES.div_ceil(MAX_PAYLOAD_BYTES);
const LEVEL: i32 = 9;
/// Filters are tried out at this level.
const TRIAL_LEVEL: i32 = 1;

/// Reusable staging memory for one cluster.
pub struct Cluster {
    pub(crate) pages: Vec<Page>,
    pub(super) head: Head,
    /// The cluster that this is a new version of, and the positions carried over from it.
    pub(crate) replaces: Option<u32>,
    kept: u16,
    /// How many pages it takes.
    capacity: usize,
    /// Which gathering of its store this is.
    pub(crate) ticket: u64,
    encoded: Vec<u8>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
            pages: vec![[0; PAGE_SIZE]; CLUSTER_PAGES],
            head: Head::default(),
            replaces: None,
            kept: 0,
            capacity: CLUSTER_PAGES,
            ticket: 0,
            encoded: vec![0; MAX_CLUSTER_BYTES],
        }
    }
}

impl Cluster {
    /// The most that committing a cluster adds to the arena before anything is freed: a page for
    /// each piece, and one of the directory.
    pub const MAX_GROWTH_BYTES: u64 = ((MAX_PIECES + 1) * PAGE_SIZE) as u64;

    /// How many pages it holds.
    pub fn len(&self) -> usize {
        self.head.count()
    }

    /// Whether there is nothing to encode.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Has it gathered as a small cluster from now on, or as a full one.
    pub fn set_small(&mut self, small: bool) {
        self.capacity = if small {
            SMALL_CLUSTER_PAGES
        } else {
            CLUSTER_PAGES
        };
    }

    pub(crate) fn is_small(&self) -> bool {
        self.capacity < CLUSTER_PAGES
    }

    pub(crate) fn clear(&mut self) {
        (self.head, self.replaces, self.kept) = (Head::default(), None, 0);
    }

    pub(super) fn keep(&mut self, cluster: u32, position: usize, tag: u16) {
        (self.replaces, self.kept) = (Some(cluster), self.kept | 1 << position);
        self.head.present |= 1 << position;
        self.head.tags[position] = tag;
    }

    pub(crate) fn is_kept(&self, position: usize) -> bool {
        self.kept >> position & 1 == 1
    }

    pub(crate) fn free_position(&self) -> Option<usize> {
        Some(self.head.present.trailing_ones() as usize)
            .filter(|&position| position < self.capacity)
    }

    /// Takes in the page that has been read into a free position.
    pub(crate) fn add(&mut self, position: usize, checksum: u32) {
        self.head.present |= 1 << position;
        self.head.tags[position] = Head::tag(checksum);
    }

    /// The head and the payload, if it has been encoded and fits.
    pub(super) fn bytes(&mut self) -> Option<&[u8]> {
        self.head.write(&mut self.encoded);
        (self.head.len > 0).then(|| &self.encoded[..self.head.len.into()])
    }
}

/// Compresses clusters. It needs no store, so it can work on another thread.
pub struct ClusterEncoder {
    trial: CCtx<'static>,
    zstd: CCtx<'static>,
    filtered: Vec<Page>,
}

impl ClusterEncoder {
    /// About how much memory an encoder and a cluster take together.
    pub const STAGING_BYTES: usize = 768 << 10;

    /// Makes an encoder.
    pub fn new() -> Result<Self> {
        let mut zstd = zstd_context(LEVEL)?;
        // The level's own tables are sized for much more input.
        for parameter in [CParameter::HashLog(15), CParameter::ChainLog(15)] {
            zstd.set_parameter(parameter).map_err(zstd_error)?;
        }
        Ok(Self {
            trial: zstd_context(TRIAL_LEVEL)?,
            zstd,
            filtered: vec![[0; PAGE_SIZE]; CLUSTER_PAGES],
        })
    }

    /// Chooses a filter for each page, and compresses them together.
    pub fn encode(&mut self, cluster: &mut Cluster) {
        let head = cluster.head;
        if cluster.is_empty() {
            return;
        }
        for (out, position) in self
            .filtered
            .iter_mut()
            .zip((0..CLUSTER_PAGES).filter(|&position| head.has(position)))
        {
            let page = &cluster.pages[position];
            let mut size = |page: &Page| {
                self.trial
                    .compress2(&mut cluster.encoded[..], page)
                    .unwrap_or(PAGE_SIZE)
            };
            filter::apply(filter::POINTERS, page, out);
            cluster.head.filters[position] = filter::POINTERS;
            if let Some(filter) = filter::suggest(page) {
                let mut planes = [0; PAGE_SIZE];
                filter::apply(filter, page, &mut planes);
                // Planes hide matches with other pages, so they must win clearly.
                if size(&planes) * 10 < size(out) * 9 {
                    (cluster.head.filters[position], *out) = (filter, planes);
                }
            }
        }
        let payload = self.zstd.compress2(
            &mut cluster.encoded[Head::BYTES..],
            self.filtered[..head.count()].as_flattened(),
        );
        cluster.head.len = payload.map_or(0, |len| narrow(Head::BYTES + len));
    }
}
