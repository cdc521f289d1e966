//! Which of a restored guest's pages are still as its snapshot has them, in a file that outlives pagers.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use bellows_compressor::PAGE_SIZE;
use bellows_compressor::snapshot::{Index, LEAF_PAGES};
use memmap2::{Advice, MmapMut};

use super::ram::sealed_memfd;
use crate::error::{During, Error, Result};

/// The magic number and the version. A bit for each page follows, lowest first.
const HEADER: &[u8; 12] = b"BLWHEIRS\x01\0\0\0";

fn bytes_for(pages: u32) -> usize {
    (HEADER.len() + pages.next_multiple_of(LEAF_PAGES) as usize / 8).next_multiple_of(PAGE_SIZE)
}

fn map(file: &File) -> io::Result<MmapMut> {
    // SAFETY: the file cannot shrink, and only the VM's one pager writes to it once it is made.
    let map = unsafe { MmapMut::map_mut(file)? };
    // This fails only on a kernel that has no huge pages to keep out.
    let _ = map.advise(Advice::NoHugePage);
    map.advise(Advice::PopulateWrite)?;
    Ok(map)
}

pub(crate) struct Unclaimed {
    /// Whoever counts the pager's files is to find it.
    _file: File,
    map: MmapMut,
    count: u32,
}

impl Unclaimed {
    /// The file for a guest of `pages` pages, which has all that `snapshot` does.
    pub fn create(name: &str, pages: u32, snapshot: &File) -> Result<File> {
        const ACTION: &str = "note which pages the snapshot has";
        let file = sealed_memfd(
            &format!("bellows-unclaimed:{name}"),
            bytes_for(pages) as u64,
        );
        let file = file.during(ACTION)?;
        let mut map = map(&file).during(ACTION)?;
        map[..HEADER.len()].copy_from_slice(HEADER);
        let index = Index::open_with(snapshot, |first, bits| {
            if first < pages {
                map[HEADER.len() + first as usize / 8..][..bits.len()].copy_from_slice(bits);
            }
        })?;
        match index.pages() == pages {
            true => Ok(file),
            false => Err(Error::Refused(format!(
                "the snapshot has {} pages of memory, and the VM {pages}",
                index.pages()
            ))),
        }
    }

    pub fn open(file: File, pages: u32) -> Result<Self> {
        let map = map(&file).during("open the list of its snapshot's pages")?;
        if !map.starts_with(HEADER) || map.len() != bytes_for(pages) {
            let reason = "the list of its snapshot's pages is damaged, or of a newer version";
            return Err(Error::Refused(reason.to_owned()));
        }
        Ok(Self {
            count: map[HEADER.len()..].iter().map(|it| it.count_ones()).sum(),
            map,
            _file: file,
        })
    }

    /// The DRAM that the file takes.
    pub fn bytes(&self) -> u64 {
        self.map.len() as u64
    }

    pub fn count(&self) -> u32 {
        self.count
    }

    pub fn has(&self, page: u32) -> bool {
        self.map[HEADER.len() + page as usize / 8] >> (page % 8) & 1 == 1
    }

    /// Whether it may have one of `pages`. That is exact for whole eights.
    pub fn has_any(&self, pages: Range<u32>) -> bool {
        let bytes = pages.start as usize / 8..pages.end.div_ceil(8) as usize;
        self.map[HEADER.len()..][bytes].iter().any(|&it| it != 0)
    }

    /// One store makes the change, after every earlier write and before every later one.
    pub fn set(&mut self, page: u32, is_unclaimed: bool) {
        if self.has(page) != is_unclaimed {
            compiler_fence(Ordering::SeqCst);
            self.map[HEADER.len() + page as usize / 8] ^= 1 << (page % 8);
            compiler_fence(Ordering::SeqCst);
            self.count = self.count + u32::from(is_unclaimed) - u32::from(!is_unclaimed);
        }
    }
}
