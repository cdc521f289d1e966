//! A store's files with any bytes changed: it refuses them, or works and keeps what it is given.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use bellows_compressor::{Codec, PAGE_SIZE, Page, PageIndex, SpillSlot, Store, StoreFiles};
use nix::unistd::{Whence, lseek};

use crate::codecs::{CODECS, TOOLS};

const PAGES: u32 = 32;
/// The words in use on each of the table's two pages: the header and the bitmap, and the entries.
const TABLE_WORDS: [usize; 2] = [9, PAGES as usize];

/// A file's allocated pages, by offset.
type Image = Vec<(u64, Page)>;

fn sample(seed: u32) -> Page {
    let words = [3, 40, 230, 400][seed as usize % 4];
    let mut page = [0; PAGE_SIZE];
    for (index, bytes) in (1_u64..).zip(page.as_chunks_mut().0.iter_mut().take(words)) {
        let word = (index + u64::from(seed / 2) * 977).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        // Some lines are regular enough for bit-plane compression.
        let regular = index / 16 % 3 == 0;
        *bytes = if regular {
            index << 32 | index
        } else {
            word.wrapping_mul(word >> 31)
        }
        .to_le_bytes();
    }
    page
}

fn capture(file: &File) -> Image {
    let (mut image, mut next) = (Image::new(), 0);
    while let Ok(offset) = lseek(file, next, Whence::SeekData) {
        let mut page = [0; PAGE_SIZE];
        file.read_exact_at(&mut page, offset.cast_unsigned())
            .unwrap();
        image.push((offset.cast_unsigned(), page));
        next = offset + 4096;
    }
    image
}

/// The table and the arena of a store that has every kind of entry, and holes.
static ORIGINAL: LazyLock<[Image; 2]> = LazyLock::new(|| {
    let mut store = Store::open(StoreFiles::create("fuzz", PAGES).unwrap()).unwrap();
    TOOLS.with_borrow_mut(|tools| {
        for page in 0..24 {
            let codec = CODECS[page as usize / 3 % 4];
            tools.put(&mut store, page, codec, &sample(page % 20));
        }
        tools.densify(&mut store, 0..6);
        tools.densify(&mut store, 18..24);
        assert!(tools.put(&mut store, 24, Codec::Lz4, &[7; PAGE_SIZE]));
    });
    store.put_spilled(PageIndex(25), SpillSlot(3), &sample(25));
    store.remove(PageIndex(2));
    store.compact(usize::MAX).unwrap();
    store.remove(PageIndex(8));
    [&store.files().table, &store.files().arena].map(capture)
});

fn damage(input: &mut Unstructured, [table, arena]: &mut [Image; 2]) -> Result<()> {
    let page = input.choose_index(arena.len())?;
    let (bytes, at) = match input.int_in_range(0..=8)? {
        0 if arena.len() > 1 => {
            arena.remove(page);
            return Ok(());
        }
        1 => (&mut table[0].1, input.choose_index(TABLE_WORDS[0])?),
        2..=3 => (&mut table[1].1, input.choose_index(TABLE_WORDS[1])?),
        _ => (&mut arena[page].1, input.choose_index(PAGE_SIZE / 8)?),
    };
    let word = &mut bytes.as_chunks_mut().0[at];
    let mut flips: u64 = input.arbitrary()?;
    // An odd number of flips would stop at an entry's parity.
    flips ^= u64::from(flips.count_ones() % 2 == 1 && input.arbitrary()?) << 63;
    *word = (u64::from_le_bytes(*word) ^ flips).to_le_bytes();
    Ok(())
}

pub fn run(input: &[u8]) {
    let (mut input, mut images) = (Unstructured::new(input), ORIGINAL.clone());
    while !input.is_empty() && damage(&mut input, &mut images).is_ok() {}
    let files = StoreFiles::create("fuzz", PAGES).unwrap();
    for (file, image) in [&files.table, &files.arena].into_iter().zip(&images) {
        for (offset, page) in image {
            file.write_all_at(page, *offset).unwrap();
        }
    }
    let Ok(mut store) = Store::open(files) else {
        return;
    };
    let mut found = [0; PAGE_SIZE];
    for page in 0..PAGES {
        let _ = store.read(PageIndex(page), &mut found);
    }
    let fresh = 26..PAGES;
    TOOLS.with_borrow_mut(|tools| {
        let taken: Vec<_> = fresh
            .clone()
            .filter(|&page| tools.put(&mut store, page, Codec::Lz4, &sample(page - 24)))
            .collect();
        for page in (0..fresh.start).step_by(3) {
            store.remove(PageIndex(page));
        }
        let _ = store.compact(usize::MAX);
        tools.densify(&mut store, fresh);
        for page in taken {
            // Damage may spread to a page, but never unseen.
            if store.read(PageIndex(page), &mut found).is_ok() {
                assert!(found == sample(page - 24), "page {page} changed");
            }
        }
    });
}
