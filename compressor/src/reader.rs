//! Reads pages from a store's files while the store is still being opened.

use std::os::unix::fs::FileExt;

use crate::arena::Layout;
use crate::cold::Piece;
use crate::entry::{Entry, Extent};
use crate::error::failed_to;
use crate::object::{MAX_SLOT_BYTES, Object};
use crate::parcel::Shelf;
use crate::table::{Shape, Table};
use crate::{PageIndex, Parcel, Result, StoreFiles};

/// It takes no time to open, since it needs no free lists, and it changes and allocates nothing.
///
/// [`Store::open`](crate::Store::open) may run beside it, and pages may be removed. Nothing may be
/// stored or compacted meanwhile.
pub struct Reader {
    files: StoreFiles,
    shape: Shape,
    layout: Layout,
}

impl Reader {
    /// Checks the header, and that no part of the table is missing. It keeps copies of the descriptors.
    pub fn open(files: &StoreFiles) -> Result<Self> {
        let shape = Table::open(&files.table)?.shape();
        let [table, arena] = [&files.table, &files.arena]
            .map(|file| (file.try_clone()).map_err(failed_to("copy a store's descriptor")));
        Ok(Self {
            files: StoreFiles {
                table: table?,
                arena: arena?,
            },
            layout: Layout::of(shape.version, shape.pages),
            shape,
        })
    }

    /// Like [`Store::pack`](crate::Store::pack).
    pub fn pack(&self, page: PageIndex, parcel: &mut Parcel) -> bool {
        let word = read_word(&self.files.table, self.shape.offset(page));
        let entry = word.and_then(|word| Entry::unpack(word, page).ok());
        entry.is_some_and(|entry| parcel.pack(self, page, entry))
    }
}

fn read_word(file: &std::fs::File, offset: usize) -> Option<u64> {
    let mut word = [0; 8];
    file.read_exact_at(&mut word, offset as u64).ok()?;
    Some(u64::from_le_bytes(word))
}

impl Shelf for Reader {
    fn piece(&self, id: u32) -> Option<(Piece, PageIndex)> {
        let offset = (self.layout.directory.clone().step_by(8)).nth(id as usize)?;
        let piece = Piece::unpack(read_word(&self.files.arena, offset)?)?;
        Some((piece, PageIndex(self.shape.pages.checked_add(id)?)))
    }

    fn copy(&self, extent: Extent, owner: PageIndex, out: &mut Vec<u8>) -> Option<u32> {
        let slot = &mut [0; MAX_SLOT_BYTES][..extent.slot_bytes()];
        (self.files.arena.read_exact_at(slot, extent.offset as u64)).ok()?;
        let object = Some(Object::in_slot(slot)).filter(|object| object.owner == owner)?;
        out.extend(&object.payload[..extent.len]);
        Some(object.checksum)
    }
}
