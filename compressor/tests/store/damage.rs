//! Damage to the files gives an error, and never wrong bytes.

use std::fs::File;
use std::os::unix::fs::FileExt;

use bellows_compressor::{Error, Location, SpillSlot};
use nix::fcntl::{FallocateFlags, fallocate};

use crate::samples::{filled, noise, records};
use crate::*;

const SPILLED: u32 = 6;
const ABSENT: u32 = 7;

/// Pages 2 and 3 are neighbours in one class, as are 4 and 5.
fn contents(page: u32) -> Page {
    match page {
        0 | 1 => filled(page),
        2 | 3 => noise(page.into(), 3000),
        _ => records(1),
    }
}

fn sample() -> Store {
    let mut store = new_store(8);
    for page in 0..SPILLED {
        let codec = if page < 4 { Codec::Lz4 } else { Codec::Zstd };
        store
            .put(PageIndex(page), &encode(codec, &contents(page)))
            .unwrap();
    }
    store.put_spilled(PageIndex(SPILLED), SpillSlot(0), &contents(SPILLED));
    store
}

fn entry_offset(page: u32) -> u64 {
    4096 + u64::from(page) * 8
}

fn entry(store: &Store, page: u32) -> u64 {
    let mut word = [0; 8];
    store
        .files()
        .table
        .read_exact_at(&mut word, entry_offset(page))
        .unwrap();
    u64::from_le_bytes(word)
}

fn set_entry(store: &Store, page: u32, word: u64) {
    store
        .files()
        .table
        .write_all_at(&word.to_le_bytes(), entry_offset(page))
        .unwrap();
}

fn object_offset(store: &Store, page: u32) -> u64 {
    entry(store, page) % (1 << 44) * 16
}

fn flip(file: &File, bit: u64) {
    let mut byte = [0];
    file.read_exact_at(&mut byte, bit / 8).unwrap();
    file.write_all_at(&[byte[0] ^ (1 << (bit % 8))], bit / 8)
        .unwrap();
}

fn punch(file: &File, offset: u64) {
    let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
    fallocate(file, mode, offset.try_into().unwrap(), 4096).unwrap();
}

#[track_caller]
fn assert_damaged<T>(result: Result<T>, page: u32) {
    let error = result.err().expect("the damage went unnoticed");
    assert!(matches!(error, Error::Damaged { .. }), "{error}");
    assert!(
        error
            .to_string()
            .starts_with(&format!("page {page} is damaged")),
        "{error}"
    );
}

#[test]
fn any_flipped_bit_in_any_entry_is_reported() {
    for page in 0..=ABSENT {
        for bit in 0..64 {
            let mut store = sample();
            set_entry(&store, page, entry(&store, page) ^ (1 << bit));
            assert_eq!(store.location(PageIndex(page)), Location::Compressed);
            assert_damaged(read(&mut store, page), page);
            assert_damaged(reopen(store), page);
        }
    }
}

#[test]
fn two_flipped_bits_in_an_entry_give_no_wrong_bytes_and_allocate_nothing() {
    let mut store = sample();
    for page in 0..SPILLED {
        let (word, contents) = (entry(&store, page), contents(page));
        for (high, low) in (0..64).flat_map(|high| (0..high).map(move |low| (high, low))) {
            set_entry(&store, page, word ^ (1 << high) ^ (1 << low));
            assert!(
                read(&mut store, page)
                    .ok()
                    .is_none_or(|found| found == contents)
            );
        }
        set_entry(&store, page, word);
    }
    assert_kernel_agrees(&store);
}

#[test]
fn any_flipped_bit_in_an_object_gives_no_wrong_bytes() {
    let mut store = sample();
    for page in [2, 4] {
        let (start, contents) = (object_offset(&store, page) * 8, contents(page));
        let bits = (8 + (entry(&store, page) >> 44) % 4096) * 8;
        for bit in 0..bits {
            flip(&store.files().arena, start + bit);
            match read(&mut store, page) {
                // A payload has a few bits that do not change what it decodes to.
                Ok(found) => assert!(bit >= 64 && found == contents),
                error => assert_damaged(error, page),
            }
            flip(&store.files().arena, start + bit);
        }
    }
}

#[test]
fn another_pages_entry_is_refused() {
    for from in [0, 1, 2, 4] {
        let mut store = sample();
        set_entry(&store, ABSENT, entry(&store, from));
        assert_damaged(read(&mut store, ABSENT), ABSENT);
        assert_damaged(reopen(store), ABSENT);
    }
    let store = sample();
    set_entry(&store, ABSENT, entry(&store, SPILLED));
    assert_damaged(
        store.verify_spilled(PageIndex(ABSENT), &contents(SPILLED)),
        ABSENT,
    );
}

#[test]
fn a_changed_spilled_page_is_refused() {
    let (store, mut changed) = (sample(), contents(SPILLED));
    changed[PAGE_SIZE - 1] ^= 1;
    assert_damaged(store.verify_spilled(PageIndex(SPILLED), &changed), SPILLED);
    assert!(matches!(
        store.verify_spilled(PageIndex(0), &filled(0)),
        Err(Error::NotSpilled(_))
    ));
}

#[test]
fn compaction_stops_at_a_damaged_owner_and_harms_no_other_page() {
    for bit in 0..32 {
        let mut store = sample();
        store.remove(PageIndex(2));
        flip(&store.files().arena, object_offset(&store, 3) * 8 + bit);
        assert!(matches!(
            store.compact(usize::MAX),
            Err(Error::DamagedArena { .. })
        ));
        for page in [0, 1, 4, 5] {
            assert_eq!(read(&mut store, page).unwrap(), contents(page));
        }
        assert_kernel_agrees(&store);
    }
}

#[test]
fn missing_pages_are_found_on_opening() {
    let store = sample();
    punch(&store.files().arena, object_offset(&store, 2));
    assert_damaged(reopen(store), 2);

    let mut store = new_store(2000);
    store.add_stretch(PageIndex(0));
    punch(&store.files().table, 4096);
    let error = reopen(store).err().unwrap();
    assert!(error.to_string().contains("hole at byte 4096"), "{error}");
}

#[test]
fn a_flipped_bit_in_the_bitmap_of_stretches_is_refused() {
    for stretch in 0..2 {
        let mut store = new_store(4096);
        store.put_spilled(PageIndex(0), SpillSlot(0), &filled(1));
        flip(&store.files().table, 64 * 8 + stretch);
        assert!(matches!(reopen(store), Err(Error::Format(_))));
    }
}

#[test]
fn any_flipped_bit_in_the_header_is_refused() {
    for bit in 0..64 * 8 {
        let store = new_store(8);
        flip(&store.files().table, bit);
        assert!(matches!(
            reopen(store),
            Err(Error::Format(_) | Error::Version { .. })
        ));
    }
}

#[test]
fn a_newer_version_is_refused_untouched() {
    let mut store = sample();
    // Opening would punch the pages that this leaves empty.
    store.remove(PageIndex(3));
    store
        .files()
        .table
        .write_all_at(&4u32.to_le_bytes(), 8)
        .unwrap();
    let result = Store::open(duplicate(store.files()));
    assert!(matches!(
        result,
        Err(Error::Version {
            found: 4,
            supported: 3
        })
    ));
    assert_kernel_agrees(&store);
}

#[test]
fn files_that_do_not_belong_together_are_refused() {
    let create = |pages| StoreFiles::create("test", pages).unwrap();
    let (small, large) = (create(8), create(8000));
    let swapped = StoreFiles {
        table: small.arena,
        arena: large.table,
    };
    let mixed = StoreFiles {
        table: small.table,
        arena: large.arena,
    };
    for files in [swapped, mixed] {
        assert!(matches!(Store::open(files), Err(Error::Format(_))));
    }
}

#[test]
fn an_exported_copy_matches_only_its_own_bytes_even_if_the_checksum_agrees() {
    let (mut store, mut copy) = (new_store(1), bellows_compressor::Encoded::default());
    let page: Page = std::array::from_fn(|at| (at / 7) as u8);
    store
        .put(PageIndex(0), &encode(Codec::Zstd, &page))
        .unwrap();
    assert!(store.export(PageIndex(0), &mut copy));
    let mut twin = page;
    let polynomial = [0x41, 0x06, 0x71, 0xdb, 0x01];
    (twin.iter_mut().zip(polynomial)).for_each(|(byte, bits)| *byte ^= bits);
    assert_eq!(crc32fast::hash(&twin), crc32fast::hash(&page));
    let mut decoder = bellows_compressor::Decoder::new().unwrap();
    assert!(decoder.matches(&copy, &page) && !decoder.matches(&copy, &twin));
}
