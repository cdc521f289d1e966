//! The store: the table and the arena, changed in an order that survives a kill.

mod densify;
mod shipping;
mod stretches;

use fail::fail_point;

use crate::arena::{Arena, Layout};
use crate::checksum::{self, Checksum};
use crate::codec::{Decoder, Form};
use crate::cold::{CLUSTER_PAGES, Cold, Directory, Piece};
use crate::entry::{Entry, Extent};
use crate::mapping::expect_len;
use crate::object::Object;
use crate::parcel::Shelf;
use crate::table::{Table, read_header};
use crate::{Encoded, Error, Page, PageIndex, Parcel, Result, SpillSlot, StoreFiles};

/// Where a page's contents are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Location {
    /// Not with the store.
    Absent,
    /// In its table entry: the page repeats four bytes, as a page of zeros does.
    Filled,
    /// In the arena. A damaged entry also shows as this, so that [`Store::read`] reports it.
    Compressed,
    /// In the caller's spill file.
    Spilled(SpillSlot),
}

impl Location {
    fn of(entry: &Result<Entry>) -> Self {
        match entry {
            Ok(Entry::Absent) => Self::Absent,
            Ok(Entry::Filled(_)) => Self::Filled,
            Ok(Entry::Compressed { .. } | Entry::Cold { .. }) | Err(_) => Self::Compressed,
            Ok(Entry::Spilled { slot, .. }) => Self::Spilled(*slot),
        }
    }
}

/// What a store holds and what that costs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// What the kernel holds for the table.
    pub table_bytes: u64,
    /// What the kernel holds for the arena, fragmentation included.
    pub arena_bytes: u64,
    /// What a full compaction would return to the kernel, at least.
    pub reclaimable_bytes: u64,
    /// The codecs' output for the compressed pages, without headers or padding.
    pub payload_bytes: u64,
    /// Pages held in their table entries.
    pub filled_pages: u64,
    /// Pages held in the arena.
    pub compressed_pages: u64,
    /// Those of them that are in clusters.
    pub cold_pages: u64,
    /// About how much of the clusters holds pages that have left. Repacking returns it.
    pub stale_bytes: u64,
    /// Pages recorded as spilled.
    pub spilled_pages: u64,
}

impl Usage {
    /// Applies `step` to each counter that `entry` contributes to.
    fn count(&mut self, entry: Entry, step: impl Fn(u64, u64) -> u64) {
        match entry {
            Entry::Absent => {}
            Entry::Filled(_) => self.filled_pages = step(self.filled_pages, 1),
            Entry::Compressed { extent, .. } => {
                self.compressed_pages = step(self.compressed_pages, 1);
                self.payload_bytes = step(self.payload_bytes, extent.len as u64);
            }
            Entry::Cold { .. } => {
                self.compressed_pages = step(self.compressed_pages, 1);
                self.cold_pages = step(self.cold_pages, 1);
            }
            Entry::Spilled { .. } => self.spilled_pages = step(self.spilled_pages, 1),
        }
    }
}

/// The pages in the cluster that is being encoded.
#[derive(Default)]
struct Pending {
    ticket: u64,
    /// By position. A page whose entry changes is struck off.
    pages: [Option<(PageIndex, Checksum)>; CLUSTER_PAGES],
}

impl Pending {
    fn cancel(&mut self, page: PageIndex) {
        self.pages
            .iter_mut()
            .for_each(|slot| _ = slot.take_if(|(pending, _)| *pending == page));
    }
}

/// A map from page numbers to page contents.
///
/// # Panics
///
/// Like a slice, every method panics on a page that is not below [`Store::pages`].
pub struct Store {
    files: StoreFiles,
    table: Table,
    arena: Arena,
    cold: Cold,
    pending: Pending,
    decoder: Decoder,
    /// The counts of pages and payload. The table and the arena know their own sizes.
    counts: Usage,
    zero_pages: u64,
}

impl Store {
    /// Opens files that are fresh, or that a store left at any instruction.
    ///
    /// Checks the header and every entry, then frees the arena pages that a kill orphaned. Files
    /// that are refused are left untouched. Contents are checked when they are read.
    pub fn open(files: StoreFiles) -> Result<Self> {
        let mut table = Table::open(&files.table)?;
        let (mut counts, mut zero_pages) = (Usage::default(), 0);
        table.entries().try_for_each(|(_, entry)| {
            entry.map(|entry| {
                counts.count(entry, u64::saturating_add);
                zero_pages += u64::from(entry == Entry::ZEROS);
            })
        })?;
        let decoder = Decoder::new()?;
        let layout = Layout::of(table.shape().version, table.pages());
        expect_len(&files.arena, "arena", layout.file_bytes())?;
        let directory = Directory::open(&files.arena, layout.directory.clone(), table.pages())?;
        let mut arena = Arena::open(&files.arena, &layout, &table, &directory)?;
        let mut cold = Cold::new(&files.arena, &layout, directory)?;
        let cold_pages = table.entries().filter_map(|(page, entry)| match entry {
            Ok(Entry::Cold { member, check }) => {
                Some((page, member, Checksum::bind_short(check, page)))
            }
            _ => None,
        });
        let count = usize::try_from(counts.cold_pages).expect("a store has under 2^32 pages");
        cold.recover(&mut arena, cold_pages.take(count))?;
        table.tidy()?;
        Ok(Self {
            files,
            table,
            arena,
            cold,
            pending: Pending::default(),
            decoder,
            counts,
            zero_pages,
        })
    }

    /// Checks the header alone, which is safe beside a running store. Returns [`Self::pages`].
    pub fn check_format(files: &StoreFiles) -> Result<u32> {
        read_header(&files.table).map(|shape| shape.pages)
    }

    /// How many pages the table covers.
    pub fn pages(&self) -> u32 {
        self.table.pages()
    }

    /// The files behind the store.
    pub fn files(&self) -> &StoreFiles {
        &self.files
    }

    /// The current figures, in constant time.
    pub fn usage(&self) -> Usage {
        Usage {
            table_bytes: self.table.backed_bytes(),
            arena_bytes: (self.arena.backed_bytes() + self.cold.backed_bytes()) as u64,
            payload_bytes: self.counts.payload_bytes + self.cold.payload_bytes(),
            stale_bytes: self.cold.stale_bytes(),
            reclaimable_bytes: self.arena.reclaimable_bytes(),
            ..self.counts
        }
    }

    /// How many of [`Usage::filled_pages`] hold only zeros.
    pub fn zero_pages(&self) -> u64 {
        self.zero_pages
    }

    /// Where `page` is.
    pub fn location(&self, page: PageIndex) -> Location {
        Location::of(&self.table.get(page))
    }

    /// Stores `page`, replacing any entry. The arena grows by one page at most, and the table
    /// by the page's stretch.
    ///
    /// On an error, such as an incompressible page, the old entry stays.
    pub fn put(&mut self, page: PageIndex, encoded: &Encoded) -> Result<()> {
        let entry = match encoded.form {
            Form::Incompressible => return Err(Error::Incompressible(page)),
            Form::Filled(pattern) => Entry::Filled(pattern),
            Form::Compressed {
                codec,
                len,
                checksum,
            } => {
                let extent = self.insert(&Object {
                    owner: page,
                    checksum: checksum.bound_to(page),
                    payload: &encoded.buffer[..len],
                })?;
                Entry::Compressed { codec, extent }
            }
        };
        fail_point!("evict.written");
        self.replace(page, entry);
        Ok(())
    }

    /// Decodes and verifies a filled or compressed page, which stays in the store.
    ///
    /// After an error `out` holds nothing of use.
    pub fn read(&mut self, page: PageIndex, out: &mut Page) -> Result<()> {
        let damaged = |reason| Error::Damaged { page, reason };
        match self.table.get(page)? {
            Entry::Absent | Entry::Spilled { .. } => Err(Error::NotHeld(page)),
            Entry::Filled(pattern) => {
                out.as_chunks_mut().0.fill(pattern);
                Ok(())
            }
            Entry::Compressed { codec, extent } => {
                let Some(object) = self.arena.get(extent).filter(|object| object.owner == page)
                else {
                    return Err(damaged("its entry does not point to its contents"));
                };
                if !self.decoder.decode(codec, object.payload, out) {
                    return Err(damaged("its contents do not decode"));
                }
                checksum::verify(page, out, object.checksum)
            }
            Entry::Cold { member, check } => {
                if !self.cold.read(&self.arena, &mut self.decoder, member, out) {
                    return Err(damaged("its cluster does not decode"));
                }
                checksum::verify_short(page, out, check)
            }
        }
    }

    /// Copies out a page that is compressed by itself, for a [`Decoder`] to expand. False for any
    /// other page, and for damage, which [`Self::read`] reports.
    pub fn export(&self, page: PageIndex, out: &mut Encoded) -> bool {
        let Ok(Entry::Compressed { codec, extent }) = self.table.get(page) else {
            return false;
        };
        let object = self.arena.get(extent).filter(|object| object.owner == page);
        object.is_some_and(|object| {
            out.buffer[..extent.len].copy_from_slice(object.payload);
            out.form = Form::Compressed {
                codec,
                len: extent.len,
                checksum: Checksum::from_stored(object.checksum, page),
            };
            true
        })
    }

    /// Adds a copy of a page to `parcel`. An absent one unpacks as zeros. False if the parcel is full,
    /// for a page that is spilled or in a bale, and for damage, which [`Self::read`] reports.
    pub fn pack(&self, page: PageIndex, parcel: &mut Parcel) -> bool {
        (self.table.get(page)).is_ok_and(|entry| parcel.pack(self, page, entry))
    }

    /// Forgets `page` and returns where it was, in constant time and with no system call.
    pub fn remove(&mut self, page: PageIndex) -> Location {
        self.replace(page, Entry::Absent)
    }

    /// Records that `contents` are in `slot` of the spill file, replacing any entry. Call it
    /// once they have been written there.
    ///
    /// # Panics
    ///
    /// If `slot` is not below [`SpillSlot::LIMIT`].
    pub fn put_spilled(&mut self, page: PageIndex, slot: SpillSlot, contents: &Page) {
        let checksum = Checksum::of(contents).bound_to(page);
        self.replace(page, Entry::Spilled { slot, checksum });
    }

    /// Checks what was read back from the spill file for `page`.
    pub fn verify_spilled(&self, page: PageIndex, contents: &Page) -> Result<()> {
        match self.table.get(page)? {
            Entry::Spilled { checksum, .. } => checksum::verify(page, contents, checksum),
            _ => Err(Error::NotSpilled(page)),
        }
    }

    /// Moves at most `max_moves` objects into holes, and returns how many bytes went back to the
    /// kernel. The arena never grows meanwhile.
    ///
    /// Emptying a page can take 256 moves. With fewer, a call may return 0 while
    /// [`Usage::reclaimable_bytes`] is not; the next call carries on from there.
    pub fn compact(&mut self, max_moves: usize) -> Result<u64> {
        let before = self.usage().arena_bytes;
        let (table, directory) = (&mut self.table, &mut self.cold.directory);
        self.arena.compact(max_moves, |object, from, to| {
            if let Some(id) = directory.id_of(object.owner)
                && let Some(mut piece) = directory
                    .get(id)
                    .filter(|piece| piece.extent.offset == from)
            {
                piece.extent.offset = to;
                directory.publish(id, piece);
                return Ok(());
            }
            if object.owner.0 < table.pages()
                && let Entry::Compressed { codec, extent } = table.get(object.owner)?
                && extent.offset == from
            {
                let extent = Extent {
                    offset: to,
                    ..extent
                };
                table.publish(object.owner, Entry::Compressed { codec, extent });
                return Ok(());
            }
            Err(Error::DamagedArena {
                offset: from,
                reason: "no page owns the object there",
            })
        })?;
        self.cold.trim()?;
        Ok(before - self.usage().arena_bytes)
    }

    fn insert(&mut self, object: &Object) -> Result<Extent> {
        if let Some(extent) = self.arena.insert(object) {
            return Ok(extent);
        }
        // Holes in other classes have taken up all the address space.
        self.compact(usize::MAX)?;
        self.arena
            .insert(object)
            .ok_or_else(|| Error::DamagedArena {
                offset: self.arena.backed_bytes(),
                reason: "it is full of objects that no page owns",
            })
    }

    /// Publishes `entry`, and only then frees what it replaces. A damaged entry frees nothing,
    /// since it may point to another page's slot.
    fn replace(&mut self, page: PageIndex, entry: Entry) -> Location {
        let old = self.table.get(page);
        let location = Location::of(&old);
        self.table.publish(page, entry);
        fail_point!("store.published");
        self.counts.count(entry, u64::saturating_add);
        self.zero_pages += u64::from(entry == Entry::ZEROS);
        if let Ok(old) = old {
            self.zero_pages = (self.zero_pages).saturating_sub((old == Entry::ZEROS).into());
            self.counts.count(old, u64::saturating_sub);
            self.pending.cancel(page);
            match old {
                Entry::Compressed { extent, .. } => self.arena.free(extent),
                Entry::Cold { member, .. } => self.cold.remove_user(&mut self.arena, member),
                _ => {}
            }
        }
        location
    }
}

impl Shelf for Store {
    fn piece(&self, id: u32) -> Option<(Piece, PageIndex)> {
        Some((self.cold.directory.get(id)?, self.cold.directory.owner(id)))
    }

    fn copy(&self, extent: Extent, owner: PageIndex, out: &mut Vec<u8>) -> Option<u32> {
        let object = self.arena.get(extent).filter(|it| it.owner == owner)?;
        out.extend(object.payload);
        Some(object.checksum)
    }
}
