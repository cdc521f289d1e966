//! What a pager leaves for the next beside the store: the events and the call that it has read and
//! not applied, and the seal of each spilled page. The file, and messages to operators, call it the notes.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{Ordering, compiler_fence};

use bellows_compressor::{PAGE_SIZE, SpillSlot};
use bellows_process::gate::Slot;
use memmap2::{Advice, MmapMut, MmapOptions};

use super::cipher::Seal;
use super::ram::{punch, sealed_memfd};
use super::uffd::Message;
use crate::error::{During, Error, Result};

const MAGIC: &[u8; 8] = b"BLWNOTES";
const VERSION_AT: usize = 8;
/// What a new file has.
const VERSION: u32 = 1;
/// The same layout, for RAM that may have huge pages. A pager that knows none must not punch that.
const HUGE_VERSION: u32 = 2;
const NONCE_AT: usize = 16;
const EVENTS_AT: u64 = 64;
/// How many messages one read of a userfaultfd takes.
pub(crate) const EVENTS: usize = 32;
const CALL_AT: u64 = 1536;
const SEALS_AT: usize = 2048;

fn bytes_for(slots: u32) -> usize {
    (SEALS_AT + slots as usize * size_of::<Seal>()).next_multiple_of(PAGE_SIZE)
}

/// Pages are allocated only through the mapping, which keeps them small and out of core dumps.
fn map(file: &File, part: &MmapOptions) -> io::Result<MmapMut> {
    // SAFETY: the file cannot shrink, and only the VM's one pager writes to it.
    let map = unsafe { part.map_mut(file)? };
    // This fails only on a kernel that has no huge pages to keep out.
    let _ = map.advise(Advice::NoHugePage);
    map.advise(Advice::DontDump)?;
    Ok(map)
}

/// The part of a journal that holds events. [`Journal`] never touches it.
pub(crate) struct EventLog(MmapMut);

impl EventLog {
    /// Opens a file that has passed [`Journal::check`].
    pub fn open(file: &File) -> io::Result<Self> {
        let len = EVENTS * size_of::<Message>();
        map(file, MmapOptions::new().offset(EVENTS_AT).len(len)).map(Self)
    }

    /// Where the kernel is to put messages. Clear it once they have been applied.
    pub fn messages(&mut self) -> &mut [Message] {
        compiler_fence(Ordering::SeqCst);
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

/// The part that holds the latest call at a VMM's discard gate. It is all zeros for a VMM with none.
pub(crate) struct CallLog(MmapMut);

impl CallLog {
    /// Opens a file that has passed [`Journal::check`].
    pub fn open(file: &File) -> io::Result<Self> {
        map(
            file,
            MmapOptions::new().offset(CALL_AT).len(size_of::<Slot>()),
        )
        .map(Self)
    }

    pub fn slot(&mut self) -> &mut Slot {
        bytemuck::from_bytes_mut(&mut self.0)
    }
}

pub(crate) struct Journal {
    file: File,
    map: MmapMut,
    /// The file is allocated up to here, and no further.
    backed: usize,
}

impl Journal {
    /// The file for a guest of `pages` pages.
    pub fn create(name: &str, pages: u32) -> io::Result<File> {
        let file = sealed_memfd(&format!("bellows-notes:{name}"), bytes_for(pages) as u64)?;
        let header = [MAGIC, &VERSION.to_le_bytes()[..]].concat();
        map(&file, &MmapOptions::new())?[..12].copy_from_slice(&header);
        Ok(file)
    }

    /// Says whether this build can use the file, and leaves it untouched.
    pub fn check(file: &File, pages: u32) -> Result<()> {
        let mut header = [0; 12];
        file.read_exact_at(&mut header, 0)
            .during("read the pager's notes")?;
        let version = u32::from_le_bytes(header.as_chunks().0[2]);
        let len = file.metadata().during("measure the pager's notes")?.len();
        let fault = if header.starts_with(MAGIC) && ![VERSION, HUGE_VERSION].contains(&version) {
            format!("have format version {version}, and this build reads version {HUGE_VERSION}")
        } else if !header.starts_with(MAGIC) || len != bytes_for(pages) as u64 {
            "are damaged".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::Refused(format!("the pager's notes {fault}")))
    }

    /// Opens a file that has passed [`Self::check`], and whose first `slots` slots may be in use.
    pub fn open(file: File, slots: u32) -> io::Result<Self> {
        let map = map(&file, &MmapOptions::new())?;
        let backed = map.len();
        let mut journal = Self { file, map, backed };
        journal.shrink_to(slots)?;
        (journal.map).advise_range(Advice::PopulateWrite, 0, journal.backed)?;
        Ok(journal)
    }

    /// Whether a pager may have made huge pages of the VM's RAM.
    pub fn tells_of_huge_pages(&self) -> bool {
        self.map[VERSION_AT..][..4] == HUGE_VERSION.to_le_bytes()
    }

    /// Call this before the first is made. It changes one byte.
    pub fn tell_of_huge_pages(&mut self) {
        self.map[VERSION_AT] = HUGE_VERSION.to_le_bytes()[0];
    }

    /// The DRAM that the file takes.
    pub fn bytes(&self) -> u64 {
        self.backed as u64
    }

    /// The first of `count` nonces that no pager of this VM has had, or will have.
    pub fn take_nonces(&mut self, count: usize) -> u64 {
        let word: &mut u64 = bytemuck::from_bytes_mut(&mut self.map[NONCE_AT..][..8]);
        let first = *word;
        // SAFETY: the pointer comes from a reference. One store leaves a kill nothing to tear.
        unsafe { std::ptr::from_mut(word).write_volatile(first + count as u64) };
        first
    }

    pub fn seal(&self, slot: SpillSlot) -> Seal {
        *bytemuck::from_bytes(&self.map[Self::place(slot)])
    }

    /// Slots are taken lowest first, so the file grows without holes.
    pub fn set_seal(&mut self, slot: SpillSlot, seal: &Seal) {
        let backed = self.backed.max(bytes_for(slot.0 + 1));
        for page in (self.backed..backed).step_by(PAGE_SIZE) {
            self.map[page] = 0;
        }
        self.backed = backed;
        self.map[Self::place(slot)].copy_from_slice(bytemuck::bytes_of(seal));
    }

    fn place(slot: SpillSlot) -> std::ops::Range<usize> {
        let start = SEALS_AT + slot.0 as usize * size_of::<Seal>();
        start..start + size_of::<Seal>()
    }

    /// Returns the memory of the seals past the first `slots`.
    pub fn shrink_to(&mut self, slots: u32) -> io::Result<()> {
        let needed = bytes_for(slots);
        if needed < self.backed {
            punch(&self.file, needed as u64..self.backed as u64)?;
            self.backed = needed;
        }
        Ok(())
    }
}
