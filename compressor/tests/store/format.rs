//! A store written in any format version still opens. The fixtures are never regenerated.

use std::os::unix::fs::FileExt;

use bellows_compressor::{Location, SpillSlot};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::samples::{filled, noise, records};
use crate::*;

/// Builds a file from its lines in the fixture.
fn load(fixture: &str, name: &str) -> std::fs::File {
    let file = std::fs::File::from(memfd_create(name, MFdFlags::MFD_CLOEXEC).unwrap());
    for line in fixture.lines().filter_map(|line| line.strip_prefix(name)) {
        let (place, value) = line.trim().split_once(' ').unwrap();
        if place == "length" {
            file.set_len(value.parse().unwrap()).unwrap();
            continue;
        }
        let byte = |at| u8::from_str_radix(&value[at..at + 2], 16).unwrap();
        let bytes: Vec<u8> = (0..value.len()).step_by(2).map(byte).collect();
        file.write_all_at(&bytes, place.parse().unwrap()).unwrap();
    }
    file
}

fn open(fixture: &str) -> Store {
    let files = StoreFiles {
        table: load(fixture, "table"),
        arena: load(fixture, "arena"),
    };
    Store::open(files).unwrap()
}

/// One page for each filter, a pair that is stored once, and enough noise for two pieces.
fn cold_pages() -> [Page; 6] {
    let words =
        |word: fn(u64) -> u64| std::array::from_fn(|at| word(at as u64 / 8).to_le_bytes()[at % 8]);
    let heap = words(|index| {
        if index % 37 == 0 {
            0x7f00_1234_0000 + index * 24
        } else {
            0
        }
    });
    let array = words(|index| 1_000_000 + index * 977);
    [
        heap,
        array,
        records(2),
        noise(3, 1700),
        noise(4, 1700),
        records(2),
    ]
}

#[test]
fn version_3_opens() {
    let mut store = open(include_str!("fixtures/version-3.txt"));
    assert!(store.stretches().eq([0..2048, 4096..5000]));
    for (page, contents) in (0..).zip(cold_pages()) {
        assert!(store.is_baled(PageIndex(page)));
        assert_eq!(read(&mut store, page).unwrap(), contents);
    }
    assert_eq!(read(&mut store, 4998).unwrap(), noise(6, 100));
    assert_eq!(read(&mut store, 4999).unwrap(), noise(7, 100));
    assert_eq!((store.usage().cold_pages, store.loose_pages()), (7, 2));
}

#[test]
fn version_2_opens() {
    let mut store = open(include_str!("fixtures/version-2.txt"));
    assert_eq!(store.usage().cold_pages, 6);
    for (page, contents) in (0..).zip(cold_pages()) {
        assert_eq!(read(&mut store, page).unwrap(), contents);
    }
    assert_eq!(read(&mut store, 6).unwrap(), noise(6, 100));
}

#[test]
fn version_1_opens() {
    let mut store = open(include_str!("fixtures/version-1.txt"));
    assert_eq!(store.pages(), 8);
    let held = [
        filled(0),
        filled(0x0102_0304),
        noise(2, 100),
        noise(3, 100),
        records(4),
    ];
    for (page, contents) in (0..).zip(held) {
        assert_eq!(read(&mut store, page).unwrap(), contents);
    }
    assert_eq!(
        store.location(PageIndex(5)),
        Location::Spilled(SpillSlot(0x0abc_def1))
    );
    store
        .verify_spilled(PageIndex(5), &noise(5, PAGE_SIZE))
        .unwrap();
    assert_eq!(store.location(PageIndex(6)), Location::Absent);
}
