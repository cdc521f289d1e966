//! The lab's swap.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{PAGE_LEN, counter, output};
use nix::sys::mman::{MapFlags, MmapAdvise, ProtFlags, madvise, mmap_anonymous};

/// Swap that is on, and known to take pages.
pub struct Swap {
    pages_before: u64,
}

impl Swap {
    pub fn turn_on(device: &Path) -> Result<Self> {
        output(Command::new("swapon").arg(device))?;
        page_out_a_page()?;
        // Linux 6.1 counts a page when its write has been submitted, which need not be at once.
        thread::sleep(Duration::from_millis(200));
        let pages_before = pages_swapped()?;
        ensure!(pages_before > 0, "swap is on, but takes no pages");
        Ok(Self { pages_before })
    }

    pub fn expect_unused(&self) -> Result<()> {
        let pages = pages_swapped()? - self.pages_before;
        ensure!(pages == 0, "{pages} pages went to swap");
        Ok(())
    }
}

fn pages_swapped() -> Result<u64> {
    counter(&fs::read_to_string("/proc/vmstat")?, "pswpout")
}

/// Does to a page of this process what access tracking does to a guest's.
fn page_out_a_page() -> Result<()> {
    let length = NonZeroUsize::new(PAGE_LEN).context("a page is not empty")?;
    let protection = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
    // SAFETY: the kernel picks the address, so the mapping is new and nothing else refers to it. It
    // is writable, `length` bytes long, and never unmapped.
    unsafe {
        let page = mmap_anonymous(None, length, protection, MapFlags::MAP_PRIVATE)?;
        page.cast::<u8>().write_volatile(1);
        madvise(page, length.get(), MmapAdvise::MADV_PAGEOUT)?;
    }
    Ok(())
}
