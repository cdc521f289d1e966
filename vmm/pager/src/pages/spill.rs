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
use crate::sys::cipher::Cipher;
use crate::sys::journal::Journal;
use crate::sys::spill_file::SpillFile;
use crate::sys::tracker::host_has_swap;
use crate::units::narrow;

/// Why a page's contents cannot be had.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unreadable {
    #[error("the spill file failed, and may work later")]
    ForNow,
    #[error(transparent)]
    Damaged(#[from] bellows_compressor::Error),
}

/// A slot is taken and has a seal before the store's table names it.
pub(crate) struct Spill {
    file: SpillFile,
    cipher: Cipher,
    journal: Journal,
    /// The latest error and when to try again, until the file works or nothing waits for it.
    trouble: Option<(String, Instant)>,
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
        for page in (0..store.pages()).map(PageIndex) {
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
        })
    }

    /// The DRAM that the seals take.
    pub(super) fn bytes(&self) -> u64 {
        self.journal.bytes()
    }

    /// Encrypts `contents` in place and writes them out as `pages`, a batch at most. Says how many
    /// of them, from the first, got there and into `store`.
    pub(super) fn write(
        &mut self,
        store: &mut Store,
        pages: &[u32],
        contents: &mut [Page],
    ) -> usize {
        let nonces = pages.iter().zip(self.journal.take_nonces(pages.len())..);
        let seals: ArrayVec<_, BATCH_PAGES> = (nonces.zip(&mut *contents))
            .map(|((&page, nonce), contents)| self.cipher.seal(PageIndex(page), nonce, contents))
            .collect();
        fail_point!("spill.encrypted");
        let mut done = 0;
        while done < pages.len() && self.is_worth_trying() {
            let written = self.file.write(&contents[done..pages.len()]);
            fail_point!("spill.written");
            self.trouble = None;
            let slots = written.inspect_err(|cause| self.note_trouble("write", cause));
            for slot in slots.unwrap_or_default().map(SpillSlot) {
                self.journal.set_seal(slot, &seals[done]);
                fail_point!("spill.sealed");
                store.put_spilled(PageIndex(pages[done]), slot, &contents[done]);
                fail_point!("spill.published");
                done += 1;
            }
        }
        done
    }

    /// Reads, checks and decrypts `first`, which is in `slot`, and the pages that follow it both in
    /// RAM and in the file. Says how many.
    pub(super) fn read(
        &mut self,
        store: &Store,
        first: u32,
        slot: SpillSlot,
        out: &mut [Page],
    ) -> Result<usize, Unreadable> {
        let places = (first..).map(PageIndex).zip((slot.0..).map(SpillSlot));
        let count = (places.clone().take(out.len()))
            .take_while(|&(page, slot)| store.location(page) == Location::Spilled(slot))
            .count();
        // A file that can be read may still be full, so only a failure is news.
        if let Err(cause) = self.file.read(slot, &mut out[..count]) {
            self.note_trouble("read", &cause);
            return Err(Unreadable::ForNow);
        }
        for ((page, slot), contents) in places.zip(&mut out[..count]) {
            store.verify_spilled(page, contents)?;
            if !self.cipher.unseal(page, self.journal.seal(slot), contents) {
                let reason = "its copy in the spill file is not the one that was written";
                return Err(Damaged { page, reason }.into());
            }
        }
        Ok(count)
    }

    pub(super) fn free(&mut self, slot: SpillSlot) {
        self.file.free(slot);
    }

    /// Returns the disk and the DRAM past the last slot in use.
    pub(super) fn trim(&mut self) -> Result<()> {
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
        assert_eq!(spill.write(&mut store, &[4, 5, 6, 7], &mut contents), 3);
        (spill, store, file)
    }

    #[test]
    fn a_full_file_can_still_be_read_and_stays_in_trouble() {
        let (mut spill, store, _) = overfull();
        let mut out = [[0; PAGE_SIZE]; 3];
        assert_eq!(spill.read(&store, 5, SpillSlot(1), &mut out).unwrap(), 2);
        assert_eq!(out, [5, 6, 0].map(|byte| [byte; PAGE_SIZE]));
        assert!(spill.trouble().unwrap().contains("quota"));
        spill.forget_trouble(Instant::now() + TICK);
        assert!(spill.trouble().is_none() && spill.is_worth_trying());
    }

    #[test]
    fn a_failed_read_is_told_from_a_changed_page() {
        let (mut spill, store, file) = overfull();
        let mut read = || spill.read(&store, 4, SpillSlot(0), &mut [[0; PAGE_SIZE]]);
        file.write_all_at(&[0; 64], 0).unwrap();
        assert!(matches!(read(), Err(Unreadable::Damaged(_))));
        file.set_len(0).unwrap();
        assert!(matches!(read(), Err(Unreadable::ForNow)));
    }
}
