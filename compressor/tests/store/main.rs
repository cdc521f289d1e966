//! The store, through its public interface and its files.

#![expect(
    clippy::cast_possible_truncation,
    reason = "the tests choose their own small numbers"
)]

mod allocation;
mod cold;
mod damage;
mod format;
mod hardware;
mod kill;
mod model;
mod samples;
mod snapshot;
mod space;

use std::os::unix::fs::MetadataExt;

use bellows_compressor::{
    Baler, Cluster, ClusterEncoder, Codec, Encoded, Encoder, PAGE_SIZE, Page, PageIndex, Result,
    Store, StoreFiles,
};

fn new_store(pages: u32) -> Store {
    Store::open(StoreFiles::create("test", pages).unwrap()).unwrap()
}

fn duplicate(files: &StoreFiles) -> StoreFiles {
    StoreFiles {
        table: files.table.try_clone().unwrap(),
        arena: files.arena.try_clone().unwrap(),
    }
}

/// Drops everything but the files, and opens them again.
fn reopen(store: Store) -> Result<Store> {
    let files = duplicate(store.files());
    drop(store);
    Store::open(files)
}

fn encode(codec: Codec, contents: &Page) -> Encoded {
    let mut encoded = Encoded::default();
    Encoder::new()
        .unwrap()
        .encode(codec, contents, &mut encoded);
    encoded
}

/// Moves `pages` to the cold tier, and with `repack` rewrites a stale cluster with each batch.
fn densify(store: &mut Store, pages: std::ops::Range<u32>, repack: bool) {
    let (mut cluster, mut encoder) = (Cluster::default(), ClusterEncoder::new().unwrap());
    let mut pages = pages.map(PageIndex).peekable();
    loop {
        store.gather(&mut cluster, &mut pages, repack).unwrap();
        encoder.encode(&mut cluster);
        assert_eq!(store.commit(&mut cluster, u64::MAX), !cluster.is_empty());
        if pages.peek().is_none() {
            return;
        }
    }
}

/// Puts the full clusters of `pages` in bales.
fn bale(store: &mut Store, pages: std::ops::Range<u32>) {
    let mut baler = Baler::new().unwrap();
    loop {
        store.gather_bale(&mut baler, pages.clone().map(PageIndex));
        if baler.is_empty() {
            return;
        }
        baler.encode();
        assert!(store.commit_bale(&baler));
    }
}

fn read(store: &mut Store, page: u32) -> Result<Page> {
    let mut contents = [0xa5; PAGE_SIZE];
    store
        .read(PageIndex(page), &mut contents)
        .map(|()| contents)
}

#[track_caller]
fn assert_kernel_agrees(store: &Store) {
    let (usage, files) = (store.usage(), store.files());
    assert_eq!(
        usage.table_bytes,
        files.table.metadata().unwrap().blocks() * 512
    );
    assert_eq!(
        usage.arena_bytes,
        files.arena.metadata().unwrap().blocks() * 512
    );
}
