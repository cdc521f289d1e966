//! Copies clusters and bales out as they are, each once for all of its pages.

use std::collections::HashMap;

use super::baler::COUNT_BYTES;
use super::head::Head;
use super::{Cold, Piece};
use crate::arena::Arena;
use crate::entry::Member;
use crate::snapshot::{Form, Item, Shipment, Spot};

impl Cold {
    /// Adds a member's frame to `out` if it has not been shipped, and returns the member's spot. None if
    /// its cluster is damaged.
    pub fn ship(
        &mut self,
        arena: &Arena,
        member: Member,
        check: u32,
        out: &mut Shipment,
    ) -> Option<Spot> {
        let head = self.head_with(arena, member)?;
        let (id, first, count) = match head.link {
            Some(link) => (
                link.bale,
                link.first,
                self.bales.list.get(&link.bale)?.pages,
            ),
            None => (member.cluster, 0, head.count()),
        };
        if !self.shipped.contains_key(&id) {
            let (pieces, skipped): (Vec<(u32, Piece)>, _) = match head.link {
                Some(_) => (self.bale_pieces(arena, id)?, COUNT_BYTES),
                None => (
                    self.chain(arena, id)?.into_iter().flatten().collect(),
                    Head::BYTES,
                ),
            };
            let payloads = pieces
                .iter()
                .map(|it| Some(arena.get(it.1.extent)?.payload));
            let joined = payloads.collect::<Option<Vec<_>>>()?.concat();
            let frame = joined.get(skipped..)?;
            out.add(Item::Frame(id, frame));
            self.shipped.insert(id, frame.len().try_into().ok()?);
        }
        let form = Form::Member {
            last: (count - 1).try_into().ok()?,
            slot: (first as usize + head.rank(member.position))
                .try_into()
                .ok()?,
            filter: head.filters[member.position],
        };
        Some(Spot {
            offset: id.into(),
            len: self.shipped[&id],
            form,
            check,
        })
    }

    pub fn forget_shipped(&mut self) {
        self.shipped = HashMap::new();
    }
}
