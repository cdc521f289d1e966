//! One VM's spilled pages: their file, their key and seals, and whether the file works.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::time::Instant;

use arrayvec::ArrayVec;
use bellows_compressor::{Error::Damaged, Location, Page, PageIndex, SpillSlot, Store};
use bellows_policy::tuning::TICK;
use bellows_policy::{BATCH_PAGES, PAGE_BYTES};
use fail::fail_point;

use crate::error::{During, Result};
use crate::protocol::VmOptions;
use crate::sys::cipher::{Cipher, Seal};
use crate::sys::journal::Journal;
use crate::sys::spill_file::{SpillFile, Transfer};
use crate::sys::tracker::host_has_swap;
use crate::units::narrow;

/// A batch on its way to the file. Its slots are taken, and no entry names them yet.
pub(crate) struct Writing {
    pub transfer: Transfer,
    pub pages: ArrayVec<u32, BATCH_PAGES>,
    seals: ArrayVec<Seal, BATCH_PAGES>,
}

/// A slot is taken and has a seal before the store's table names it.
pub(crate) struct Spill {
    file: SpillFile,
    cipher: Cipher,
    pub journal: Journal,
    /// The latest error and when to try again, until the file works or nothing waits for it.
    trouble: Option<(String, Instant)>,
    read_again_at: Option<Instant>,
    /// Reads and writes that are under way.
    transfers: u32,
}

impl Spill {
    /// Takes over the slots that `store` names.
    pub(super) fn open(
        file: File,
        key: &OwnedFd,
        journal: File,
        store: &Store,
        options: &VmOptions,
    ) -> Result<Self> {
        let quota = options.spill_quota_bytes.unwrap_or(u64::MAX) / PAGE_BYTES;
        let mut file = SpillFile::new(file, narrow(quota.min(store.pages().into())));
        let stretches = store
            .stretches()
            .filter(|_| store.usage().spilled_pages > 0);
        for page in stretches.flatten().map(PageIndex) {
            match store.location(page) {
                Location::Spilled(slot) if slot.0 >= store.pages() => {
                    let reason = "its entry names a slot that the spill file cannot have";
                    return Err(Damaged { page, reason }.into());
                }
                Location::Spilled(slot) => file.take(slot),
                _ => {}
            }
        }
        let cipher = Cipher::open(key).during("read the spill file's key")?;
        if let Err(cause) = cipher.lock_in_memory()
            && host_has_swap()
            && !options.swap_shielded
        {
            return Err(cause).during("keep the spill file's key out of swap (raise `ulimit -l`)");
        }
        Ok(Self {
            journal: Journal::open(journal, file.end()).during("open the pager's notes")?,
            file,
            cipher,
            trouble: None,
            read_again_at: None,
            transfers: 0,
        })
    }

    /// The DRAM that the seals take.
    pub(super) fn bytes(&self) -> u64 {
        self.journal.bytes()
    }

    /// Encrypts `contents` in place as `pages`, a batch at most, and takes slots for as many as fit.
    pub(super) fn begin_write(&mut self, pages: &[u32], contents: &mut [Page]) -> Writing {
        let nonces = pages.iter().zip(self.journal.take_nonces(pages.len())..);
        let seals = (nonces.zip(contents))
            .map(|((&page, nonce), contents)| self.cipher.seal(PageIndex(page), nonce, contents))
            .collect();
        fail_point!("spill.encrypted");
        let mut transfer = self.file.transfer();
        while transfer.slots.len() < pages.len() && transfer.error.is_none() {
            match self.file.take_lowest() {
                Ok(slot) => transfer.slots.push(slot),
                Err(error) => transfer.error = Some(error),
            }
        }
        self.transfers += 1;
        let pages = pages.iter().copied().collect();
        Writing {
            transfer,
            pages,
            seals,
        }
    }

    /// Puts the pages that were written in `store`, but for those whose bit in `void` is set. Returns
    /// a bit for each of them.
    pub(super) fn end_write(
        &mut self,
        store: &mut Store,
        writing: &Writing,
        contents: &[Page],
        void: u64,
    ) -> u64 {
        fail_point!("spill.written");
        let (transfer, mut spilled) = (&writing.transfer, 0);
        for (at, &slot) in transfer.slots.iter().enumerate() {
            if at >= transfer.done || void >> at & 1 == 1 {
                self.file.free(slot);
                continue;
            }
            self.journal.set_seal(slot, &writing.seals[at]);
            fail_point!("spill.sealed");
            store.put_spilled(PageIndex(writing.pages[at]), slot, &contents[at]);
            fail_point!("spill.published");
            spilled |= 1 << at;
        }
        self.transfers -= 1;
        self.trouble = None;
        if let Some(cause) = &transfer.error {
            self.note_trouble("write", cause);
        }
        spilled
    }

    /// A read of `slots`, which [`Self::end_read`] must follow.
    pub fn begin_read(&mut self, slots: impl Iterator<Item = SpillSlot>) -> Transfer {
        self.transfers += 1;
        let mut transfer = self.file.transfer();
        transfer.slots.extend(slots);
        transfer
    }

    /// A file that can be read may still be full, so only a failure is news.
    pub fn end_read(&mut self, transfer: &Transfer) {
        self.transfers -= 1;
        if let Some(cause) = &transfer.error {
            self.note_trouble("read", cause);
            self.read_again_at = Some(Instant::now() + TICK);
        }
    }

    pub fn is_worth_reading(&self) -> bool {
        self.read_again_at.is_none_or(|at| Instant::now() >= at)
    }

    /// Checks and decrypts what was read from the slot that `page` is in.
    pub(super) fn unseal(
        &self,
        store: &Store,
        page: PageIndex,
        slot: SpillSlot,
        contents: &mut Page,
    ) -> bellows_compressor::Result<()> {
        store.verify_spilled(page, contents)?;
        let reason = "its copy in the spill file is not the one that was written";
        let is_sound = self.cipher.unseal(page, self.journal.seal(slot), contents);
        is_sound.then_some(()).ok_or(Damaged { page, reason })
    }

    pub(super) fn free(&mut self, slot: SpillSlot) {
        self.file.free(slot);
    }

    /// Returns the disk and the DRAM past the last slot in use.
    pub(super) fn trim(&mut self) -> Result<()> {
        if self.transfers > 0 {
            return Ok(());
        }
        // A file that cannot shrink wastes disk and nothing else.
        let _ = self.file.trim();
        (self.journal.shrink_to(self.file.end())).during("free the spill file's seals")
    }

    fn note_trouble(&mut self, verb: &str, cause: &io::Error) {
        let reason = format!("cannot {verb} the spill file: {cause}");
        self.trouble = Some((reason, Instant::now() + TICK));
    }

    /// Why the file does not work, if it does not.
    pub fn trouble(&self) -> Option<&str> {
        self.trouble.as_ref().map(|(reason, _)| reason.as_str())
    }

    pub fn is_worth_trying(&self) -> bool {
        (self.trouble.as_ref()).is_none_or(|(_, retry_at)| Instant::now() >= *retry_at)
    }

    /// Forgets an error whose retry is due. If it still matters, it comes again.
    pub fn forget_trouble(&mut self, now: Instant) {
        self.trouble.take_if(|(_, retry_at)| now >= *retry_at);
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use bellows_compressor::PAGE_SIZE;

    use super::*;
    use crate::guest_memory::GuestMemory;

    /// A file of three slots, after a try at spilling pages 4 to 7, each filled with its number.
    fn overfull() -> (Spill, Store, File) {
        let memory = GuestMemory::without_disk(8);
        let options = VmOptions {
            spill_quota_bytes: Some(3 * PAGE_BYTES),
            swap_shielded: true,
            ..VmOptions::default()
        };
        let (mut store, file) = (
            Store::open(memory.store).unwrap(),
            memory.spill.try_clone().unwrap(),
        );
        let mut spill =
            Spill::open(memory.spill, &memory.key, memory.journal, &store, &options).unwrap();
        let mut contents = [4, 5, 6, 7].map(|byte| [byte; PAGE_SIZE]);
        let mut writing = spill.begin_write(&[4, 5, 6, 7], &mut contents);
        writing.transfer.write(&contents);
        assert_eq!(spill.end_write(&mut store, &writing, &contents, 0), 0b111);
        (spill, store, file)
    }

    /// Nothing if the file fails.
    fn read(
        spill: &mut Spill,
        store: &Store,
        page: u32,
    ) -> Option<bellows_compressor::Result<Page>> {
        let (slot, mut out) = (SpillSlot(page - 4), [[0; PAGE_SIZE]]);
        let mut transfer = spill.begin_read([slot].into_iter());
        transfer.read(&mut out);
        spill.end_read(&transfer);
        let unseal = || spill.unseal(store, PageIndex(page), slot, &mut out[0]);
        let unsealed = (transfer.done == 1).then(unseal)?;
        Some(unsealed.map(|()| out[0]))
    }

    #[test]
    fn a_full_file_can_still_be_read_and_stays_in_trouble() {
        let (mut spill, store, _) = overfull();
        assert_eq!(
            read(&mut spill, &store, 5).unwrap().unwrap(),
            [5; PAGE_SIZE]
        );
        assert!(spill.is_worth_reading());
        assert!(spill.trouble().unwrap().contains("quota"));
        spill.forget_trouble(Instant::now() + TICK);
        assert!(spill.trouble().is_none() && spill.is_worth_trying());
    }

    #[test]
    fn a_failed_read_is_told_from_a_changed_page() {
        let (mut spill, store, file) = overfull();
        file.write_all_at(&[0; 64], 0).unwrap();
        assert!(matches!(read(&mut spill, &store, 4), Some(Err(_))));
        file.set_len(0).unwrap();
        assert!(read(&mut spill, &store, 4).is_none() && !spill.is_worth_reading());
    }
}
