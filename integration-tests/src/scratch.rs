//! Where tests keep their files.

use std::env;
use std::path::absolute;

use anyhow::{Context, Result};
use tempfile::TempDir;

/// A temporary folder on a disk.
pub fn scratch() -> Result<TempDir> {
    let parent = absolute(env::var_os("BELLOWS_TEST_DIR").unwrap_or_else(|| "/var/tmp".into()))?;
    TempDir::with_prefix_in("bellows-test-", &parent)
        .with_context(|| format!("cannot make a folder in {parent:?}"))
}
