//! The pin test: which pages of a RAM file does the kernel or a device still hold?
//!
//! A device writes to a pinned page past write protection, so a page that is evicted meanwhile
//! loses that write. No call reports pins, but the kernel moves a page to another frame only if
//! nothing holds it. So the test asks for each page to be moved, and looks at which frames changed.
//! Whatever else keeps a page in its frame makes it count as pinned, which is the safe mistake.
//!
//! So does a part of a huge page that cannot be split. Punching that would only zero it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use arrayvec::ArrayVec;
use bellows_compressor::PAGE_SIZE;
use bellows_policy::{BATCH_PAGES, FRAME_PAGES, PAGE_BYTES};
use fail::fail_point;
use linux_raw_sys::mempolicy::MPOL_MF_MOVE_ALL;
use memmap2::UncheckedAdvice::DontNeed;
use memmap2::{Advice, MmapOptions, MmapRaw};
use nix::errno::Errno;
use procfs_core::process::MemoryPageFlags;

use super::huge::PageFlags;
use super::ram::{Ram, sealed_memfd};
use super::tracker::{PAGEMAP_PRESENT, read_pagemap};
use super::uffd::{HostRange, Refusal, Uffd};
use crate::error::{During, Error};
use crate::units::{bytes, narrow};

const PAGEMAP_FRAME: u64 = MemoryPageFlags::PFN.bits();

/// The means to make the test. Any number of threads may use them at once.
pub(crate) struct PinTest {
    /// Maps pages that are in a file. Unlike a fault, it never fills a hole.
    uffd: Uffd,
    pagemap: File,
    flags: Option<PageFlags>,
}

/// Has the VMM's mapping split the huge page that a page is part of.
pub(crate) type Split<'a> = &'a dyn Fn(u32);

impl PinTest {
    /// Tries the test on a page of its own. Call it while the process has `CAP_SYS_ADMIN`: a pagemap
    /// shows frames only if its opener had.
    pub fn open() -> Result<Self, Error> {
        let test = Self {
            uffd: Uffd::for_own_mappings().during("create a userfaultfd of the pager's own")?,
            pagemap: File::open("/proc/self/pagemap").during("open the pager's pagemap")?,
            flags: PageFlags::open().ok(),
        };
        let ram = Ram(sealed_memfd("pin-test", PAGE_BYTES).during("create a page to test")?);
        ram.0.write_all_at(&[1], 0).during("fill a page to test")?;
        let map = MmapRaw::map_raw(&ram.0).during("map a page to test")?;
        let page = whole(&map);
        (map.advise(Advice::PopulateWrite))
            .and_then(|()| Ok(test.uffd.register(page)?))
            .and_then(|()| (test.uffd.protect(page)).map_err(|_| Errno::EINVAL.into()))
            .during("write-protect a page to test")?;
        let mut frame = [0];
        test.frames(page.start, &mut frame)
            .during("read the pager's pagemap")?;
        let unfit = |why: &str| Err(Error::Refused(why.to_owned()));
        if frame == [0] {
            return unfit("the pager lacks CAP_SYS_ADMIN");
        }
        // The kernel's own housekeeping may hold a page for a moment.
        let mut tries = (0..10).map(|_| test.pinned(&ram, std::iter::once(0..1), None));
        match tries.find(|pinned| !matches!(pinned, Ok(1))) {
            Some(Ok(_)) if map.advise(Advice::PopulateWrite).is_err() => Ok(test),
            Some(Ok(_)) => unfit("this kernel drops write protection when it moves a page"),
            Some(Err(cause)) => Err(cause)
                .during("move a page with mbind, which needs CAP_SYS_NICE and CONFIG_NUMA"),
            None => unfit("this kernel moves no pages; it needs CONFIG_MIGRATION"),
        }
    }

    /// Whether it can tell the parts of huge pages from small ones.
    pub fn sees_huge_pages(&self) -> bool {
        self.flags.is_some()
    }

    /// One bit for each page of `runs`, set if it is pinned. They are in order, and one batch at most.
    ///
    /// A page that was write-protected before the call, and passes, cannot change until it faults.
    /// With `split`, which a file that may have huge pages needs, it is a small page too.
    pub fn pinned(
        &self,
        ram: &Ram,
        runs: impl Iterator<Item = Range<u32>> + Clone,
        split: Option<Split<'_>>,
    ) -> io::Result<u64> {
        let Some(span) = runs.clone().reduce(|first, last| first.start..last.end) else {
            return Ok(0);
        };
        // A mapping that lasted would gather page tables, and keep its pages from being tracked.
        let map = MmapOptions::new()
            .offset(bytes(span.start))
            .len(narrow(bytes(span.end - span.start)))
            .map_raw_read_only(&ram.0)?;
        let view = whole(&map);
        self.uffd.register_minor(view)?;
        let pages: ArrayVec<u32, BATCH_PAGES> = runs.clone().flatten().collect();
        let places = runs.scan(0, |slot, run| {
            let slots = *slot..*slot + run.len();
            *slot = slots.end;
            Some((view.start + bytes(run.start - span.start), slots))
        });
        let (mut before, mut after) = ([0; BATCH_PAGES], [0; BATCH_PAGES]);
        let offset = |slot: usize| narrow::<usize>(bytes(pages[slot] - span.start));
        // SAFETY: nothing borrows the mapping, and its pages stay in the file.
        let unmap = |at, len| unsafe { map.unchecked_advise_range(DontNeed, at, len) };
        let mut candidates = 0;
        // The kernel splits a page only for the one process that maps it, and then unmaps it.
        for attempt in [Attempt::Here, Attempt::InVmm, Attempt::GiveUp] {
            candidates = 0;
            for (address, slots) in places.clone() {
                candidates |= self.map_run(address, slots.len()) << slots.start;
                self.frames(address, &mut before[slots])?;
            }
            let Some((flags, split)) = self.flags.as_ref().zip(split) else {
                break;
            };
            let mut large = ArrayVec::<_, BATCH_PAGES>::new();
            for slot in (0..pages.len()).filter(|&slot| before[slot] != 0) {
                large.extend(flags.is_compound(before[slot])?.then_some(slot));
            }
            if large.is_empty() {
                break;
            }
            fail_point!("frame.splitting");
            match attempt {
                Attempt::Here => large.iter().for_each(|&slot| cool(&map, offset(slot))),
                Attempt::InVmm => {
                    unmap(0, map.len())?;
                    let frame = |slot: &usize| pages[*slot] / FRAME_PAGES;
                    (large.chunk_by(|a, b| frame(a) == frame(b)))
                        .for_each(|it| split(pages[it[0]]));
                }
                // They count as pinned, since what is not mapped does not move.
                Attempt::GiveUp => {
                    (large.iter()).try_for_each(|&it| unmap(offset(it), PAGE_SIZE))?
                }
            }
            fail_point!("frame.split");
        }
        move_pages(view)?;
        for (address, slots) in places {
            self.frames(address, &mut after[slots])?;
        }
        let mapped = (0..BATCH_PAGES).filter(|&slot| before[slot] != 0 && after[slot] != 0);
        let pass = |pinned: u64, slot: usize| pinned & !(1 << slot);
        // It lets pinned pages go, but no part of a huge page: that would be a different fault.
        fail_point!("pins.skip", |_| Ok(mapped.clone().fold(candidates, pass)));
        let moved = mapped.filter(|&slot| before[slot] != after[slot]);
        Ok(moved.fold(candidates, pass))
    }

    /// Maps what the file has of a run. Returns a bit for each page that is no hole.
    fn map_run(&self, address: u64, pages: usize) -> u64 {
        let (mut done, mut filled) = (0, u64::MAX >> (u64::BITS as usize - pages));
        while done < pages {
            let mapped = self.uffd.map_existing(HostRange {
                start: address + done as u64 * PAGE_BYTES,
                len: (pages - done) as u64 * PAGE_BYTES,
            });
            if mapped == Err(Refusal::Failed(Errno::EFAULT)) {
                filled &= !(1 << done);
            }
            done += mapped.unwrap_or(1) as usize;
        }
        filled
    }

    /// The frame of each page from `address` on, or zero if none is mapped.
    fn frames(&self, address: u64, frames: &mut [u64]) -> io::Result<()> {
        read_pagemap(&self.pagemap, address, frames)?;
        for entry in frames {
            *entry &= PAGEMAP_FRAME * u64::from(*entry & PAGEMAP_PRESENT != 0);
        }
        Ok(())
    }
}

/// Where a huge page is split.
enum Attempt {
    Here,
    InVmm,
    GiveUp,
}

/// Advice about one page of a huge one has the kernel try to split it.
fn cool(map: &MmapRaw, offset: usize) {
    let page = map.as_mut_ptr().wrapping_add(offset);
    // SAFETY: this advice changes no contents. Whether it worked shows in the page's flags.
    unsafe { libc::madvise(page.cast(), PAGE_SIZE, libc::MADV_COLD) };
}

fn whole(map: &MmapRaw) -> HostRange {
    HostRange {
        start: map.as_ptr() as u64,
        len: map.len() as u64,
    }
}

/// Asks for every page that is mapped in `view` to be moved, though other processes map it too. The
/// default policy is the one that a new mapping has, so the file keeps its own NUMA policy.
fn move_pages(view: HostRange) -> nix::Result<()> {
    let (policy, no_nodes) = (libc::MPOL_DEFAULT, std::ptr::null::<u64>());
    // SAFETY: the only pointer is null, and a page that moves keeps its address and its contents.
    let moved = unsafe {
        libc::syscall(
            libc::SYS_mbind,
            view.start,
            view.len,
            policy,
            no_nodes,
            0_usize,
            MPOL_MF_MOVE_ALL,
        )
    };
    match Errno::result(moved) {
        Ok(_) | Err(Errno::ENOMEM) => Ok(()),
        Err(errno) => Err(errno),
    }
}
