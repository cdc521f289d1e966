//! The cold tier: what it saves, and that it keeps its savings and its contents.

use std::os::unix::fs::FileExt;

use bellows_compressor::Error;

use crate::samples::{noise, random, records};
use crate::*;

fn store_of(pages: u32, contents: impl Fn(u64) -> Page) -> Store {
    let (mut store, mut encoder, mut encoded) = (
        new_store(pages),
        Encoder::new().unwrap(),
        Encoded::default(),
    );
    for page in 0..pages {
        encoder.encode(Codec::Zstd, &contents(page.into()), &mut encoded);
        store.put(PageIndex(page), &encoded).unwrap();
    }
    store
}

/// The payload before and after all pages go cold.
fn payloads(pages: u32, contents: impl Fn(u64) -> Page) -> (u64, u64) {
    let mut store = store_of(pages, &contents);
    let before = store.usage().payload_bytes;
    densify(&mut store, 0..pages, false);
    assert_eq!(store.usage().cold_pages, pages.into());
    assert!((0..pages).all(|page| read(&mut store, page).unwrap() == contents(page.into())));
    (before, store.usage().payload_bytes)
}

#[test]
fn identical_pages_are_stored_once_however_far_apart() {
    let (before, after) = payloads(1024, |page| noise(page % 128, 2000));
    assert!(after * 4 < before, "{before} became {after}");
}

#[test]
fn records_of_pointers_are_filtered() {
    let word = |page: u64, index: u64| {
        [
            0x7f00_0000_0000 + (page * 512 + index) * 40,
            1,
            0xffff_8880_0000_0000 + page * 4096 + index * 8,
        ][index as usize % 3]
    };
    let (before, after) = payloads(64, |page| {
        std::array::from_fn(|at| word(page, at as u64 / 8).to_le_bytes()[at % 8])
    });
    assert!(after * 5 < before, "{before} became {after}");
}

#[test]
fn a_page_that_leaves_a_cluster_takes_nothing_else_with_it() {
    let mut store = store_of(16, records);
    densify(&mut store, 0..16, false);
    store.compact(usize::MAX).unwrap();
    let before = store.usage();
    (3..9).for_each(|page| _ = store.remove(PageIndex(page)));
    assert_eq!(
        (store.usage().arena_bytes, store.usage().stale_bytes),
        (before.arena_bytes, before.payload_bytes * 6 / 16)
    );
    densify(&mut store, 0..0, true);
    assert!(
        store.usage().stale_bytes == 0
            && store.usage().payload_bytes < before.payload_bytes * 3 / 4
    );
    assert!(
        (0..3)
            .chain(9..16)
            .all(|page| read(&mut store, page).unwrap() == records(page.into()))
    );
}

#[test]
fn a_page_that_changes_while_its_cluster_is_encoded_keeps_the_change() {
    let (mut store, mut cluster) = (store_of(16, |page| noise(page, 900)), Cluster::default());
    store
        .gather(&mut cluster, &mut (0..16).map(PageIndex), false)
        .unwrap();
    // The new contents get the same slot, and so the same entry, as the old.
    store.remove(PageIndex(4));
    store
        .put(PageIndex(4), &encode(Codec::Zstd, &noise(99, 900)))
        .unwrap();
    ClusterEncoder::new().unwrap().encode(&mut cluster);
    assert!(store.commit(&mut cluster, u64::MAX) && !store.commit(&mut cluster, u64::MAX));
    assert_eq!(
        (read(&mut store, 4).unwrap(), store.usage().cold_pages),
        (noise(99, 900), 15)
    );
}

#[test]
fn a_damaged_cluster_gives_no_wrong_bytes() {
    let mut noticed = 0;
    for trial in 0..300 {
        let mut store = store_of(16, records);
        densify(&mut store, 0..16, false);
        store.compact(usize::MAX).unwrap();
        let arena = duplicate(store.files()).arena;
        let start = nix::unistd::lseek(&arena, 0, nix::unistd::Whence::SeekData)
            .unwrap()
            .cast_unsigned();
        let mut pieces = vec![0; 4 * 3552];
        arena.read_exact_at(&mut pieces, start).unwrap();
        // Every other trial hits the start of a piece, where the headers are.
        let at = if trial % 2 == 0 {
            random(1, trial) % 3 * 3552 + random(2, trial) % 96
        } else {
            random(1, trial) % 10_000
        };
        if pieces[at as usize..][..8] != [0; 8] {
            arena
                .write_all_at(&[pieces[at as usize] ^ 1 << (trial % 8)], start + at)
                .unwrap();
        }
        for page in 0..16 {
            match read(&mut store, page) {
                Ok(found) => assert!(found == records(page.into())),
                Err(Error::Damaged { .. }) => noticed += 1,
                Err(other) => panic!("{other}"),
            }
            store.remove(PageIndex(page));
        }
    }
    assert!(noticed > 0);
}

fn assert_whole(store: &mut Store, pages: impl Iterator<Item = u32>) {
    for page in pages {
        assert!(
            read(store, page).unwrap() == records(page.into()),
            "page {page}"
        );
    }
}

#[test]
fn each_older_form_is_denser_than_the_last() {
    let (mut store, mut cluster) = (store_of(512, records), Cluster::default());
    let mut payloads = vec![store.usage().payload_bytes];
    let (mut encoder, mut pages) = (ClusterEncoder::new().unwrap(), (0..512).map(PageIndex));
    cluster.set_small(true);
    while pages.len() > 0 {
        let expected = pages.len().min(3);
        store.gather(&mut cluster, &mut pages, false).unwrap();
        encoder.encode(&mut cluster);
        assert!(cluster.len() == expected && store.commit(&mut cluster, u64::MAX));
    }
    assert_eq!((store.usage().cold_pages, store.loose_pages()), (512, 512));
    payloads.push(store.usage().payload_bytes);
    densify(&mut store, 0..512, false);
    assert_eq!(store.loose_pages(), 0);
    payloads.push(store.usage().payload_bytes);
    bale(&mut store, 0..512);
    assert!((0..512).all(|page| store.is_baled(PageIndex(page))));
    payloads.push(store.usage().payload_bytes);
    assert!(payloads.is_sorted_by(|a, b| a > b), "{payloads:?}");
    assert_whole(&mut reopen(store).unwrap(), 0..512);
}

#[test]
fn a_worn_bale_is_taken_apart_and_freed() {
    let mut store = store_of(256, records);
    densify(&mut store, 0..256, false);
    bale(&mut store, 0..256);
    (0..256)
        .step_by(4)
        .for_each(|page| _ = store.remove(PageIndex(page)));
    assert_eq!(store.usage().stale_bytes, 0);
    store.remove(PageIndex(1));
    assert!(store.usage().stale_bytes * 4 > store.usage().payload_bytes * 9 / 10);
    (0..16).for_each(|_| densify(&mut store, 0..0, true));
    store.compact(usize::MAX).unwrap();
    assert!(store.usage().stale_bytes == 0 && store.usage().arena_bytes < 1 << 20);
    assert_whole(&mut store, (2..256).filter(|page| page % 4 != 0));
    assert_kernel_agrees(&store);
}

#[test]
fn a_cluster_that_changes_while_its_bale_is_encoded_keeps_the_change() {
    let (mut store, mut baler) = (store_of(32, records), Baler::new().unwrap());
    densify(&mut store, 0..32, false);
    store.gather_bale(&mut baler, (0..32).map(PageIndex));
    // The new cluster gets the same id as the old.
    for page in 0..16 {
        let contents = encode(Codec::Zstd, &noise(page.into(), 900));
        store.put(PageIndex(page), &contents).unwrap();
    }
    densify(&mut store, 0..16, false);
    baler.encode();
    assert!(store.commit_bale(&baler) && !store.commit_bale(&baler));
    assert!((0..16).all(|page| read(&mut store, page).unwrap() == noise(page.into(), 900)));
    assert_whole(&mut store, 16..32);
}

#[test]
fn a_damaged_bale_gives_no_wrong_bytes() {
    let mut store = store_of(32, records);
    densify(&mut store, 0..32, false);
    bale(&mut store, 0..32);
    store.compact(usize::MAX).unwrap();
    let (files, mut noticed) = (duplicate(store.files()), 0);
    drop(store);
    let data = |from| nix::unistd::lseek(&files.arena, from, nix::unistd::Whence::SeekData).ok();
    let pages = std::iter::successors(data(0), |page| data(page + 4096));
    // The rest is the directory, the index and the desk.
    let pages: Vec<_> = pages.take_while(|&page| page < 200 << 20).collect();
    for trial in 0..600 {
        let page = pages[random(1, trial) as usize % pages.len()].cast_unsigned();
        let (at, mut byte) = (
            page + random(2, trial) % [128, 4096][trial as usize % 2],
            [0],
        );
        files.arena.read_exact_at(&mut byte, at).unwrap();
        (files.arena.write_all_at(&[byte[0] ^ 1 << (trial % 8)], at)).unwrap();
        if let Ok(mut store) = Store::open(duplicate(&files)) {
            for page in [0, 15, 31] {
                match read(&mut store, page) {
                    Ok(found) => assert!(found == records(page.into())),
                    Err(Error::Damaged { .. }) => noticed += 1,
                    Err(other) => panic!("{other}"),
                }
            }
        }
        files.arena.write_all_at(&byte, at).unwrap();
    }
    assert!(noticed > 0);
    assert_whole(&mut Store::open(files).unwrap(), 0..32);
}
