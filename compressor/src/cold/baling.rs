//! Moves clusters into bales, and reads them there.

use fail::fail_point;

use super::baler::{Baler, COUNT_BYTES, GATHERED_BYTES, MAX_BALE_PIECES};
use super::directory::{Piece, Role};
use super::head::{Head, Link};
use super::{Cold, END};
use crate::arena::Arena;
use crate::codec::Decoder;
use crate::object::MAX_PAYLOAD_BYTES;
use crate::{BALE_PAGES, Page, narrow};

impl Cold {
    /// A bale's pieces in order.
    pub(super) fn bale_pieces(&self, arena: &Arena, bale: u32) -> Option<Vec<(u32, Piece)>> {
        let (mut pieces, mut id) = (Vec::new(), bale);
        while id != END {
            let role = if pieces.is_empty() {
                Role::Bale
            } else {
                Role::Sequel
            };
            let (piece, object) = (self.object(arena, id))
                .filter(|(piece, _)| piece.role == role && pieces.len() < MAX_BALE_PIECES)?;
            pieces.push((id, piece));
            id = object.checksum;
        }
        Some(pieces)
    }

    /// Enters a stub that opening has found. Returns the pieces of its bale if they are new, and
    /// nothing if it is damaged.
    pub(super) fn recover_stub(
        &mut self,
        arena: &Arena,
        cluster: u32,
        link: Link,
    ) -> Option<Vec<(u32, Piece)>> {
        let mut pieces = Vec::new();
        if !self.bales.list.contains_key(&link.bale) {
            pieces = self.bale_pieces(arena, link.bale)?;
            let count = self.object(arena, link.bale)?.1.payload.first_chunk()?;
            let pages = Some(usize::from(u16::from_le_bytes(*count)))
                .filter(|pages| (1..=BALE_PAGES).contains(pages) && !self.bales.desk.is_empty())?;
            let bytes = pieces.iter().map(|(_, piece)| piece.extent.len).sum();
            self.bales.add(link.bale, bytes, pages);
        }
        self.bales
            .update(link.bale, |bale| bale.stubs.push(cluster));
        Some(pieces)
    }

    /// The filtered pages of a stub's cluster.
    pub(super) fn unbale(
        &mut self,
        arena: &Arena,
        decoder: &mut Decoder,
        link: Link,
        count: usize,
    ) -> Option<&[Page]> {
        let pages = self.bales.list.get(&link.bale)?.pages;
        let desk = self.bales.desk.clone();
        if self.bales.on_desk.take() != Some(link.bale) {
            let pieces = self.bale_pieces(arena, link.bale)?;
            let parts = (pieces
                .iter()
                .filter_map(|(_, piece)| arena.get(piece.extent)))
            .zip(std::iter::once(COUNT_BYTES).chain(std::iter::repeat(0)))
            .map(|(object, skipped)| object.payload.get(skipped..).unwrap_or_default());
            let out = &mut self.bales.map.bytes_mut()[desk.clone()][..pages * size_of::<Page>()];
            decoder.decode_zstd_parts(parts, out).then_some(())?;
        }
        self.bales.on_desk = Some(link.bale);
        let decoded = &self.bales.map.bytes()[desk].as_chunks().0[..pages];
        decoded.get(link.first as usize..)?.get(..count)
    }

    /// Whether a cluster could go into a bale.
    pub fn can_bale(&self, arena: &Arena, cluster: u32) -> bool {
        let is_sound = |head: Head| head.in_use() * 8 >= head.count() * 7;
        !self.bales.desk.is_empty()
            && (self.head(arena, cluster))
                .is_some_and(|head| head.link.is_none() && !head.is_small() && is_sound(head))
    }

    /// Fills `baler` from `clusters`, up to the first that it has no room for.
    pub fn gather_bale(
        &mut self,
        arena: &Arena,
        decoder: &mut Decoder,
        baler: &mut Baler,
        clusters: impl Iterator<Item = u32>,
    ) {
        self.bales.pending.clear();
        self.bales.ticket += 1;
        baler.ticket = self.bales.ticket;
        baler.pages.clear();
        baler.encoded.clear();
        let mut bytes = 0;
        for cluster in clusters {
            let is_new = self
                .bales
                .pending
                .iter()
                .all(|(other, _)| *other != cluster);
            let Some(head) =
                (self.head(arena, cluster)).filter(|_| is_new && self.can_bale(arena, cluster))
            else {
                continue;
            };
            bytes += usize::from(head.len);
            if baler.pages.len() + head.count() > BALE_PAGES || bytes > GATHERED_BYTES {
                return;
            }
            // Damage is for a read of one of its pages to report.
            if let Some(pages) = self.decode(arena, decoder, cluster, &head) {
                let first = narrow(baler.pages.len());
                baler.pages.extend(pages);
                self.bales.pending.push((cluster, first));
            }
        }
    }

    /// Writes an encoded bale, and makes stubs of its clusters that have not changed. False, with nothing
    /// changed, if it is void or there is no room.
    pub fn commit_bale(&mut self, arena: &mut Arena, baler: &Baler) -> bool {
        if baler.ticket != self.bales.ticket {
            return false;
        }
        let pending = std::mem::take(&mut self.bales.pending);
        if (pending.is_empty() || baler.encoded.is_empty())
            || !(self.directory.has_room(MAX_BALE_PIECES) && arena.has_segments(3))
        {
            return false;
        }
        let mut bale = END;
        for (position, payload) in baler.encoded.chunks(MAX_PAYLOAD_BYTES).enumerate().rev() {
            let role = if position == 0 {
                Role::Bale
            } else {
                Role::Sequel
            };
            let id = self.directory.take();
            let piece = self.insert(arena, id, role, bale, payload);
            self.directory.publish(id, piece);
            fail_point!("bale.piece");
            bale = id;
        }
        self.bales.add(bale, baler.encoded.len(), baler.pages.len());
        fail_point!("bale.written");
        for (cluster, first) in pending {
            let (Some(mut head), link) = (self.head(arena, cluster), Link { bale, first }) else {
                continue;
            };
            let mut stub = [0; Head::BYTES + Link::BYTES];
            head.len = narrow(stub.len());
            head.write(&mut stub);
            link.write(&mut stub);
            let piece = self.insert(arena, cluster, Role::Stub, END, &stub);
            self.replace(arena, cluster, piece);
            fail_point!("bale.linked");
            self.payload_bytes += u64::from(head.len);
            self.bales.update(bale, |bale| {
                bale.live += head.in_use();
                bale.stubs.push(cluster);
            });
        }
        true
    }
}
