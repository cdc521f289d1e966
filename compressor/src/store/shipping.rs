//! Copies pages out for a snapshot, without decoding them.

use super::Store;
use crate::checksum::Checksum;
use crate::entry::Entry;
use crate::snapshot::{Form, Item, Shipment, Spot};
use crate::{Error, PageIndex, Result, narrow};

impl Store {
    /// Adds a filled or compressed page to `out`. Pages that share a cluster or a bale rely on the
    /// first of them, so all shipments must reach one writer, until [`Self::end_shipping`].
    pub fn ship(&mut self, page: PageIndex, out: &mut Shipment) -> Result<()> {
        let damaged = |reason| Error::Damaged { page, reason };
        let spot = |form, len, check| Spot {
            offset: 0,
            len,
            form,
            check,
        };
        let (spot, bytes) = match self.table.get(page)? {
            Entry::Absent | Entry::Spilled { .. } => return Err(Error::NotHeld(page)),
            Entry::ZEROS => {
                out.add_zeros(page.0..page.0 + 1);
                return Ok(());
            }
            Entry::Filled(pattern) => (spot(Form::Filled, 0, u32::from_le_bytes(pattern)), &[][..]),
            Entry::Compressed { codec, extent } => {
                let object = (self.arena.get(extent).filter(|it| it.owner == page))
                    .ok_or_else(|| damaged("its entry does not point to its contents"))?;
                let check = Checksum::from_stored(object.checksum, page).whole();
                (
                    spot(Form::Single(codec), narrow(extent.len), check),
                    object.payload,
                )
            }
            Entry::Cold { member, check } => {
                let check = Checksum::bind_short(check, page);
                let spot = self.cold.ship(&self.arena, member, check, out);
                (
                    spot.ok_or_else(|| damaged("its cluster is missing"))?,
                    &[][..],
                )
            }
        };
        out.add(Item::Page(page.0, spot, bytes));
        Ok(())
    }

    /// Forgets what has been shipped.
    pub fn end_shipping(&mut self) {
        self.cold.forget_shipped();
    }
}
