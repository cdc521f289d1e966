//! A guest's disk, as the host sees it.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_integration_tests::{PAGE, for_each_page};
use bellows_workload::{Header, Place};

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
