//! A guest's disk, as the host sees it.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{PAGE, for_each_page, workload_page};
use bellows_workload::{Data, Header, PAGE_BYTES, Place};

/// An image of this many of the workload's pages.
pub fn pages(count: u64) -> Vec<u8> {
    let pages = (0..count).map(|page| workload_page(Place::File, Data::Compressible, page));
    pages.collect::<Vec<_>>().into_flattened()
}

/// Checks that `write-file` with `seed` has put each page of `size` bytes in its place.
pub fn expect_written(disk: &Path, seed: u64, size: u64) -> Result<()> {
    let mut pages = 0;
    for_each_page::<{ Header::BYTES }>(&File::open(disk)?, |offset, bytes| {
        let header = Header::parse(bytes).with_context(|| format!("no data at byte {offset}"))?;
        ensure!((header.place, header.seed, header.page) == (Place::File, seed, offset / PAGE));
        pages += 1;
        Ok(())
    })?;
    ensure!(pages == size / PAGE);
    Ok(())
}

/// The number of the workload's page that these bytes are, if each of them is right.
pub fn whole_page(bytes: &[u8; PAGE_BYTES]) -> Option<u64> {
    let page = std::array::from_fn(|word| u64::from_le_bytes(bytes.as_chunks().0[word]));
    let header = Header::parse(bytes).filter(|header| header.check(&page).is_ok());
    header.map(|header| header.page)
}
