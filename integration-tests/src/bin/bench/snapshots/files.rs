//! Snapshots as files.

use std::fs::File;
use std::path::Path;

use anyhow::Result;
use bellows_integration_tests::MIB;
use rustix::fs::{Advice, fadvise};

pub fn in_mib(bytes: u64) -> f64 {
    bytes as f64 / MIB as f64
}

pub fn size_in_mib(file: &Path) -> Result<f64> {
    Ok(in_mib(file.metadata()?.len()))
}

/// Drops a synced file from the host's cache.
pub fn uncache(file: &Path) -> Result<()> {
    Ok(fadvise(File::open(file)?, 0, None, Advice::DontNeed)?)
}
