//! Serves a guest's faults straight from its files, while a new pager rebuilds its books.
//!
//! It only adds pages to RAM, and leaves their copies where they are. A page that is in both is current
//! in RAM, so that is safe at any instant. What it cannot serve waits for the books.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bellows_compressor::{PageIndex, Reader};
use bellows_policy::{PAGE_BYTES, STRETCH_PAGES};
use fail::fail_point;
use nix::poll::{PollFd, PollFlags, poll};

use super::kits::Kit;
use crate::guest_memory::metadata_bytes;
use crate::mapping::Mapping;
use crate::sys::uffd::{Access, Event, Message, Refusal};

pub(super) struct FirstAid {
    pub mapping: Mapping,
    pub reader: Reader,
    pub kit: Kit,
    /// The DRAM that it may still take.
    pub room: u64,
    pub stop: Arc<AtomicBool>,
    pub installed: Vec<u32>,
}

impl FirstAid {
    pub fn run(&mut self) {
        // The last pager may have read faults that it never answered.
        self.mapping.wake_all();
        while !self.stop.load(Ordering::Relaxed) && self.serve_some() {}
    }

    /// False if it cannot go on. A discard is left in the journal, for the books.
    fn serve_some(&mut self) -> bool {
        let uffd = self.mapping.reach().uffd.as_fd();
        let _ = poll(&mut [PollFd::new(uffd, PollFlags::POLLIN)], 1_u8);
        let Ok(messages) = self.mapping.read() else {
            return false;
        };
        if messages.iter().any(Message::is_discard) {
            return false;
        }
        self.mapping.mark_applied(&messages);
        for event in messages.iter().filter_map(Message::event) {
            let (Event::Missing(address) | Event::Protected(address)) = event else {
                continue;
            };
            let pages = self.mapping.pages_at(address..address + 1).next();
            match (event, pages) {
                (Event::Missing(_), Some(pages)) => self.install(pages.start),
                (_, Some(pages)) => _ = self.mapping.unprotect(pages),
                (_, None) => {}
            }
        }
        true
    }

    fn install(&mut self, page: u32) {
        let Kit { buffer, parcel } = &mut self.kit;
        parcel.clear();
        if !self.reader.pack(PageIndex(page), parcel) || parcel.unpack(0, &mut buffer[0]).is_err() {
            return;
        }
        // A page of zeros may be the first of its stretch.
        let is_zeros = buffer[0].iter().all(|&byte| byte == 0);
        let cost = PAGE_BYTES + u64::from(is_zeros) * metadata_bytes(STRETCH_PAGES);
        let Some(room) = self.room.checked_sub(cost) else {
            return;
        };
        match self.mapping.copy(page..page + 1, buffer, Access::ReadWrite) {
            Ok(_) => {
                fail_point!("aid.installed");
                self.room = room;
                self.installed.push(page);
            }
            Err(Refusal::Present) => _ = self.mapping.wake(page..page + 1),
            Err(_) => {}
        }
    }
}
