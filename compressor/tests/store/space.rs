//! What pages cost.

use bellows_compressor::{Location, table_bytes};

use crate::samples::{filled, noise};
use crate::*;

#[test]
fn the_table_costs_eight_bytes_a_page_from_the_start() {
    for (pages, bytes) in [
        (0, 4096),
        (504, 4096),
        (505, 8192),
        (1 << 20, (8 << 20) + 4096),
    ] {
        assert_eq!(table_bytes(pages), bytes);
        assert_kernel_agrees(&new_store(pages));
    }
}

#[test]
fn filled_pages_take_no_arena() {
    let mut store = new_store(1);
    for pattern in [0, u32::MAX, 0xdead_beef] {
        let encoded = encode(Codec::Zstd, &filled(pattern));
        assert_eq!(encoded.arena_bytes(), 0);
        store.put(PageIndex(0), &encoded).unwrap();
        assert_eq!(store.location(PageIndex(0)), Location::Filled);
        assert_eq!(read(&mut store, 0).unwrap(), filled(pattern));
        assert_eq!(store.zero_pages(), u64::from(pattern == 0));
    }
    assert_eq!(store.usage().arena_bytes, 0);
}

#[test]
fn one_odd_byte_makes_a_page_not_filled() {
    for index in [0, 3, 4, 2048, PAGE_SIZE - 1] {
        let mut contents = filled(0);
        contents[index] = 1;
        assert_ne!(encode(Codec::Lz4, &contents).arena_bytes(), 0);
    }
}

#[test]
fn pages_are_stored_down_to_a_ratio_of_1_15() {
    for codec in [Codec::Lz4, Codec::Zstd] {
        let stored = (3400..=PAGE_SIZE)
            .map(|len| encode(codec, &noise(1, len)))
            .filter(|encoded| !encoded.is_incompressible());
        // 4096 / 3552 is 1.153, and the next class would give 1.148.
        assert_eq!(
            stored.map(|encoded| encoded.arena_bytes()).max(),
            Some(3552)
        );
    }
    assert!(Encoded::default().is_incompressible());
}

#[test]
fn compaction_makes_progress_one_move_at_a_time() {
    let (mut store, encoded) = (new_store(1000), encode(Codec::Lz4, &noise(1, 40)));
    (0..1000).for_each(|page| store.put(PageIndex(page), &encoded).unwrap());
    for page in 0..500 {
        store.remove(PageIndex(page));
    }
    assert_eq!(store.compact(0).unwrap(), 0);
    for _ in 0..500 {
        store.compact(1).unwrap();
    }
    let packed = (500 * encoded.arena_bytes()).next_multiple_of(PAGE_SIZE);
    assert_eq!(store.usage().arena_bytes, packed as u64);
    assert_kernel_agrees(&store);
}

#[test]
fn a_store_that_is_never_compacted_does_not_run_out_of_room() {
    const PAGES: u32 = 4096;
    let mut store = new_store(PAGES);
    let room = store.files().arena.metadata().unwrap().len();
    let mut written = 0;
    for len in (2900..3400).step_by(16) {
        let contents = noise(1, len);
        let encoded = encode(Codec::Lz4, &contents);
        (0..PAGES).for_each(|page| store.put(PageIndex(page), &encoded).unwrap());
        written += u64::from(PAGES) * encoded.arena_bytes() as u64;
        assert!((0..PAGES).all(|page| read(&mut store, page).unwrap() == contents));
        assert_kernel_agrees(&store);
    }
    assert!(written > room);
}
