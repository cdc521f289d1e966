//! What pages cost.

use bellows_compressor::{Location, table_bytes};

use crate::samples::{filled, noise};
use crate::*;

#[test]
fn the_table_costs_eight_bytes_a_page_in_the_stretches_that_are_in_use() {
    for (pages, bytes) in [
        (0, 4096),
        (512, 8192),
        (513, 12288),
        (1 << 20, (8 << 20) + 4096),
        (1 << 27, (1 << 30) + 12288),
    ] {
        assert_eq!(table_bytes(pages), bytes);
    }
    let (mut store, last) = (new_store(1 << 27), PageIndex((1 << 27) - 1));
    let expect = |store: Store, stretches: u64| {
        assert_kernel_agrees(&store);
        let store = reopen(store).unwrap();
        assert_eq!(store.usage().table_bytes, 12288 + stretches * 16384);
        assert_kernel_agrees(&store);
        store
    };
    assert_eq!(store.remove(last), Location::Absent);
    store = expect(store, 0);
    store.put(last, &encode(Codec::Lz4, &filled(7))).unwrap();
    store.add_stretch(PageIndex(5000));
    store = expect(store, 2);
    assert!(
        store
            .stretches()
            .eq([4096..6144, last.0 - 2047..last.0 + 1])
    );
    let skips = [0, 5000, 6144].map(|page| store.skip_to_stretch(page));
    assert_eq!(skips, [4096, 5000, last.0 - 2047]);
    assert!(store.drop_stretch(PageIndex(4096)).unwrap() && !store.drop_stretch(last).unwrap());
    assert_eq!(read(&mut expect(store, 1), last.0).unwrap(), filled(7));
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
