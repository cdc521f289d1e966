//! The cold tier: up to 16 pages compressed together, each shared by all pages identical to it.
//!
//! A cluster is a chain of ordinary arena objects, its pieces. Table entries name a cluster by the
//! id of its first piece, and the directory turns ids into places, so a piece moves, and a cluster
//! is rewritten, by changing one word. Which members are in use is worked out again on opening.

mod baler;
mod bales;
mod baling;
mod directory;
pub(crate) mod filter;
mod head;
mod index;
mod job;
mod shipping;

use std::collections::HashMap;
use std::fs::File;

use fail::fail_point;

pub use self::baler::Baler;
use self::bales::Bales;
pub(crate) use self::directory::{Directory, Piece, Role};
pub use self::head::{CLUSTER_PAGES, SMALL_CLUSTER_PAGES};
use self::head::{Head, Link};
use self::index::Index;
pub use self::job::{Cluster, ClusterEncoder};
use self::job::{MAX_CLUSTER_BYTES, MAX_PIECES};
use crate::arena::{Arena, Layout};
use crate::codec::Decoder;
use crate::entry::Member;
use crate::object::{MAX_PAYLOAD_BYTES, Object};
use crate::{Error, PAGE_SIZE, Page, PageIndex, Result};

/// Directory words searched for a cluster to rewrite.
const STALE_SEARCH: u32 = 512;
/// In place of the id of the piece after the last.
pub(crate) const END: u32 = u32::MAX;

/// A decoded cluster, filters not yet undone.
struct Decoded {
    cluster: u32,
    pages: Vec<Page>,
}

/// Decodes a cluster's joined pieces into `pages`, and says whether they were sound.
pub(crate) fn decode(joined: &[u8], decoder: &mut Decoder, pages: &mut [Page]) -> bool {
    Head::read(joined).is_some_and(|head| {
        decoder.decode_zstd(
            &joined[Head::BYTES..],
            pages[..head.count()].as_flattened_mut(),
        )
    })
}

/// Takes a member out of what [`decode`] gave, unchecked. False if the cluster has no such member.
pub(crate) fn extract(joined: &[u8], pages: &[Page], position: usize, out: &mut Page) -> bool {
    let head = Head::read(joined).filter(|head| head.has(position));
    head.map(|head| head.unfilter(pages, position, out))
        .is_some()
}

pub(crate) struct Cold {
    pub directory: Directory,
    index: Index,
    /// The latest first. With two, a duplicate from elsewhere does not break up a sequential read.
    decoded: [Decoded; 2],
    joined: Vec<u8>,
    bales: Bales,
    /// Table entries that name members of small clusters.
    pub small_pages: u64,
    /// The size of all clusters.
    payload_bytes: u64,
    /// The share of that which belongs to members that no page uses.
    stale_bytes: u64,
    /// Where the search for a cluster to rewrite goes on.
    cursor: u32,
    /// The length of each frame that has been shipped, by its id, until that id is put to another use.
    shipped: HashMap<u32, u32>,
}

impl Cold {
    pub fn new(file: &File, layout: &Layout, directory: Directory) -> Result<Self> {
        let empty = || Decoded {
            cluster: END,
            pages: vec![[0; PAGE_SIZE]; CLUSTER_PAGES],
        };
        Ok(Self {
            directory,
            index: Index::new(file, layout.index.clone())?,
            decoded: [empty(), empty()],
            joined: Vec::with_capacity(MAX_CLUSTER_BYTES),
            bales: Bales::new(file, layout.desk.clone())?,
            small_pages: 0,
            payload_bytes: 0,
            stale_bytes: 0,
            cursor: 0,
            shipped: HashMap::new(),
        })
    }

    /// Counts each member's users from `users`, then frees all that a kill left unused.
    pub fn recover(
        &mut self,
        arena: &mut Arena,
        users: impl Iterator<Item = (PageIndex, Member, u32)> + Clone,
    ) -> Result<()> {
        let mut reached = vec![false; self.directory.len() as usize];
        for (page, member, _) in users.clone() {
            let damaged = || Error::Damaged {
                page,
                reason: "its cluster is missing",
            };
            let mut head = self.head_with(arena, member).ok_or_else(damaged)?;
            if !reached[member.cluster as usize] {
                let pieces = self.chain(arena, member.cluster).ok_or_else(damaged)?;
                let baled = head
                    .link
                    .map(|link| self.recover_stub(arena, member.cluster, link));
                let baled = baled.unwrap_or(Some(Vec::new())).ok_or_else(damaged)?;
                for (id, _) in pieces.into_iter().flatten().chain(baled) {
                    reached[id as usize] = true;
                }
                head.users = [0; CLUSTER_PAGES];
                self.payload_bytes += u64::from(head.len);
                self.stale_bytes += head.stale_bytes();
                self.set_head(arena, member.cluster, &head);
            }
            self.count_user(arena, member, 1);
        }
        for id in (0..self.directory.len()).filter(|&id| !reached[id as usize]) {
            if let Some(piece) = self.directory.remove(id) {
                arena.free(piece.extent);
            }
        }
        // The index keeps the size that it had, so that opening never takes more memory.
        users.for_each(|(_, member, checksum)| self.index.insert(checksum, member));
        self.trim()
    }

    pub fn payload_bytes(&self) -> u64 {
        self.payload_bytes + self.bales.payload_bytes
    }

    pub fn stale_bytes(&self) -> u64 {
        self.stale_bytes + self.bales.stale_bytes
    }

    /// What the kernel holds for the directory, the index and the desk.
    pub fn backed_bytes(&self) -> usize {
        self.directory.backed_bytes() + self.index.backed_bytes() + self.bales.backed_bytes()
    }

    /// Returns the memory of the directory's unused end, and of the index if there are no clusters.
    pub fn trim(&mut self) -> Result<()> {
        self.directory.trim()?;
        self.bales.trim()?;
        if self.directory.len() == 0 {
            self.index.clear()
        } else {
            Ok(())
        }
    }

    fn object<'a>(&self, arena: &'a Arena, id: u32) -> Option<(Piece, Object<'a>)> {
        let piece = self.directory.get(id)?;
        arena
            .get(piece.extent)
            .filter(|object| object.owner == self.directory.owner(id))
            .map(|object| (piece, object))
    }

    fn head(&self, arena: &Arena, cluster: u32) -> Option<Head> {
        let (piece, object) = self.object(arena, cluster)?;
        let link = match piece.role {
            Role::Cluster => None,
            Role::Stub => Some(Link::read(object.payload)?),
            Role::Sequel | Role::Bale => return None,
        };
        Head::read(object.payload).map(|head| Head { link, ..head })
    }

    pub fn is_small(&self, arena: &Arena, cluster: u32) -> bool {
        (self.head(arena, cluster)).is_some_and(|head| head.is_small())
    }

    pub fn is_baled(&self, cluster: u32) -> bool {
        (self.directory.get(cluster)).is_some_and(|piece| piece.role == Role::Stub)
    }

    fn head_with(&self, arena: &Arena, member: Member) -> Option<Head> {
        self.head(arena, member.cluster)
            .filter(|head| head.has(member.position))
    }

    /// Only the counts of users ever change, and those are not relied on after a kill.
    fn set_head(&mut self, arena: &mut Arena, cluster: u32, head: &Head) {
        if let Some(payload) = self
            .directory
            .get(cluster)
            .and_then(|piece| arena.payload_mut(piece.extent))
        {
            head.write_users(payload);
        }
    }

    /// A cluster's pieces in order. A piece's object has the next one's id in place of a checksum.
    fn chain(&self, arena: &Arena, cluster: u32) -> Option<[Option<(u32, Piece)>; MAX_PIECES]> {
        let (mut pieces, mut id) = ([None; MAX_PIECES], cluster);
        for (position, slot) in pieces.iter_mut().enumerate() {
            let (piece, object) = self
                .object(arena, id)
                .filter(|(piece, _)| (piece.role == Role::Sequel) == (position > 0))?;
            (*slot, id) = (Some((id, piece)), object.checksum);
            if id == END {
                return Some(pieces);
            }
        }
        None
    }

    /// Decodes a member, unchecked. False if the cluster is missing or damaged.
    pub fn read(
        &mut self,
        arena: &Arena,
        decoder: &mut Decoder,
        member: Member,
        out: &mut Page,
    ) -> bool {
        let Some(head) = self.head_with(arena, member) else {
            return false;
        };
        let pages = self.decode(arena, decoder, member.cluster, &head);
        (pages.map(|pages| head.unfilter(pages, member.position, out))).is_some()
    }

    /// A cluster's pages, with their filters not yet undone.
    fn decode(
        &mut self,
        arena: &Arena,
        decoder: &mut Decoder,
        cluster: u32,
        head: &Head,
    ) -> Option<&[Page]> {
        if let Some(link) = head.link {
            return self.unbale(arena, decoder, link, head.count());
        }
        if self.decoded[0].cluster != cluster {
            self.decoded.swap(0, 1);
        }
        if self.decoded[0].cluster != cluster {
            self.decoded[0].cluster = END;
            self.joined.clear();
            for (_, piece) in self.chain(arena, cluster)?.into_iter().flatten() {
                self.joined.extend(arena.get(piece.extent)?.payload);
            }
            decode(&self.joined, decoder, &mut self.decoded[0].pages).then_some(())?;
            self.decoded[0].cluster = cluster;
        }
        Some(&self.decoded[0].pages[..head.count()])
    }

    /// Adds or removes a user of a member. Says whether the cluster still has any.
    fn count_user(&mut self, arena: &mut Arena, member: Member, change: i16) -> bool {
        let Some(mut head) = self.head(arena, member.cluster) else {
            return true;
        };
        self.stale_bytes = self.stale_bytes.saturating_sub(head.stale_bytes());
        self.small_pages = self.small_pages.saturating_sub(head.small_pages());
        let in_use = head.in_use();
        head.users[member.position] = head.users[member.position].saturating_add_signed(change);
        if let Some(link) = head.link {
            self.bales.note_use(link, in_use, head.in_use());
        }
        self.small_pages += head.small_pages();
        self.stale_bytes += head.stale_bytes();
        self.set_head(arena, member.cluster, &head);
        head.in_use() > 0
    }

    /// Call this before an entry that names the member is published.
    pub fn add_user(&mut self, arena: &mut Arena, member: Member) {
        self.count_user(arena, member, 1);
    }

    /// Call this once an entry that named the member is gone. The last user frees the cluster.
    pub fn remove_user(&mut self, arena: &mut Arena, member: Member) {
        if !self.count_user(arena, member, -1) {
            self.free(arena, member.cluster);
        }
    }

    fn free(&mut self, arena: &mut Arena, cluster: u32) {
        let pieces = self.retire(arena, cluster);
        self.free_pieces(arena, pieces);
    }

    /// Takes a cluster out of the figures and the cache, and returns its pieces. Those of a bale that
    /// only it needed follow.
    fn retire(
        &mut self,
        arena: &Arena,
        cluster: u32,
    ) -> impl Iterator<Item = (u32, Piece)> + use<> {
        let mut baled = None;
        self.shipped.remove(&cluster);
        if let Some(head) = self.head(arena, cluster) {
            let bale = self.bales.forget(cluster, &head);
            bale.inspect(|bale| _ = self.shipped.remove(bale));
            baled = bale.and_then(|bale| self.bale_pieces(arena, bale));
            self.small_pages = self.small_pages.saturating_sub(head.small_pages());
            self.payload_bytes = self.payload_bytes.saturating_sub(head.len.into());
            self.stale_bytes = self.stale_bytes.saturating_sub(head.stale_bytes());
        }
        self.decoded
            .iter_mut()
            .filter(|decoded| decoded.cluster == cluster)
            .for_each(|decoded| decoded.cluster = END);
        let own = self.chain(arena, cluster).into_iter().flatten().flatten();
        own.chain(baled.into_iter().flatten())
    }

    /// Writes a piece that leads to `next`, for the caller to publish. A segment is free for it.
    fn insert(&self, arena: &mut Arena, id: u32, role: Role, next: u32, payload: &[u8]) -> Piece {
        let object = Object {
            owner: self.directory.owner(id),
            checksum: next,
            payload,
        };
        let extent = arena.insert(&object).expect("the caller has checked");
        Piece { role, extent }
    }

    /// Publishes a new first piece for a cluster, and only then frees what that had.
    fn replace(&mut self, arena: &mut Arena, cluster: u32, piece: Piece) {
        let mut old_pieces = self.retire(arena, cluster);
        self.directory.publish(cluster, piece);
        if let Some((_, old_head)) = old_pieces.next() {
            arena.free(old_head.extent);
        }
        self.free_pieces(arena, old_pieces);
    }

    fn free_pieces(&mut self, arena: &mut Arena, pieces: impl Iterator<Item = (u32, Piece)>) {
        for (id, piece) in pieces {
            self.directory.remove(id);
            arena.free(piece.extent);
        }
    }

    /// A member that holds exactly `contents`, whose checksum is given, if one is known. A bale
    /// would take too long to compare with.
    pub fn find(
        &mut self,
        arena: &Arena,
        decoder: &mut Decoder,
        contents: &Page,
        checksum: u32,
    ) -> Option<Member> {
        let member = self.index.get(checksum)?;
        let head = self.head(arena, member.cluster)?;
        let likely = head.tags[member.position] == Head::tag(checksum)
            && head.users[member.position] < u16::MAX
            && head.link.is_none();
        let mut found = [0; PAGE_SIZE];
        (likely && self.read(arena, decoder, member, &mut found) && found == *contents)
            .then_some(member)
    }

    /// Of the next few clusters, the one that would gain the most pages by being rewritten. Those of
    /// a worn bale come first.
    fn next_stale(&mut self, arena: &Arena) -> Option<(u32, Head)> {
        if let Some(stub) = self.bales.next_to_unbale() {
            return Some((stub, self.head(arena, stub)?));
        }
        let (start, len) = (self.cursor, self.directory.len());
        let count = len.min(STALE_SEARCH);
        self.cursor = (start + count).checked_rem(len)?;
        (start..start + count)
            .map(|id| id % len)
            .filter(|&id| (self.directory.get(id)).is_some_and(|it| it.role == Role::Cluster))
            .filter_map(|id| Some((id, self.head(arena, id)?)))
            .max_by_key(|(_, head)| head.count().saturating_sub(head.in_use()))
            .filter(|(_, head)| head.stale_bytes() > 0)
    }

    /// Starts a job off with the members still in use of a cluster that has unused ones.
    pub fn reopen_stale(&mut self, arena: &Arena, decoder: &mut Decoder, job: &mut Cluster) {
        let Some((cluster, head)) = self.next_stale(arena) else {
            return;
        };
        for position in (0..CLUSTER_PAGES).filter(|&position| head.users[position] > 0) {
            let member = Member { cluster, position };
            // Damage is for a read of one of its pages to report.
            if !self.read(arena, decoder, member, &mut job.pages[position]) {
                return job.clear();
            }
            job.keep(cluster, position, head.tags[position]);
        }
    }

    /// Writes an encoded job, under the id of the cluster that it replaces if that is still there.
    /// The new members have no users yet. `None` means that there is no room, and nothing changed.
    pub fn write(&mut self, arena: &mut Arena, job: &mut Cluster) -> Option<u32> {
        let old = job
            .replaces
            .and_then(|cluster| Some((cluster, self.head(arena, cluster)?)));
        for position in 0..CLUSTER_PAGES {
            let kept = old.as_ref().filter(|_| job.is_kept(position));
            job.head.users[position] = kept.map_or(0, |(_, head)| head.users[position]);
        }
        let head = job.head;
        let bytes = job.bytes()?;
        if !self.directory.has_room(MAX_PIECES) || !arena.has_segments(2) {
            return None;
        }
        let mut next = END;
        // The head comes last, so the chain is whole when it is published.
        for (position, payload) in bytes.chunks(MAX_PAYLOAD_BYTES).enumerate().rev() {
            let replaced = old
                .as_ref()
                .filter(|_| position == 0)
                .map(|(cluster, _)| *cluster);
            let id = replaced.unwrap_or_else(|| self.directory.take());
            let role = if position == 0 {
                Role::Cluster
            } else {
                Role::Sequel
            };
            let piece = self.insert(arena, id, role, next, payload);
            match replaced {
                Some(cluster) => self.replace(arena, cluster, piece),
                None => self.directory.publish(id, piece),
            }
            fail_point!("recompress.piece");
            next = id;
        }
        self.payload_bytes += u64::from(head.len);
        self.stale_bytes += head.stale_bytes();
        self.small_pages += head.small_pages();
        Some(next)
    }

    /// Makes a member findable. The index may grow by up to `budget` bytes, which it uses up.
    pub fn remember(&mut self, checksum: u32, member: Member, members: u64, budget: &mut u64) {
        self.index.grow(members, budget);
        self.index.insert(checksum, member);
    }

    /// Frees a cluster that was written if none of its members has found a user.
    pub fn free_if_unused(&mut self, arena: &mut Arena, cluster: u32) {
        if self
            .head(arena, cluster)
            .is_some_and(|head| head.in_use() == 0)
        {
            self.free(arena, cluster);
        }
    }
}
