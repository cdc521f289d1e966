//! The state directory, which one daemon has to itself.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};

const PRIVATE: u32 = 0o700;

/// Makes a directory that only its owner can enter, unless it exists.
pub fn create_private(dir: &Path) -> Result<()> {
    create_parent(dir)?;
    DirBuilder::new()
        .recursive(true)
        .mode(PRIVATE)
        .create(dir)
        .with_context(|| format!("cannot create {dir:?}"))
}

pub fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().unwrap_or(path);
    DirBuilder::new()
        .recursive(true)
        .mode(0o755)
        .create(parent)
        .with_context(|| format!("cannot create {parent:?}"))
}

/// Takes the directory until the returned file is closed.
pub fn claim(dir: &Path) -> Result<File> {
    try_claim(dir).with_context(|| format!("cannot use the state directory {dir:?}"))
}

fn try_claim(dir: &Path) -> Result<File> {
    create_private(dir)?;
    // A directory that is shared, or that holds anything, may have other users: its mode stays.
    let metadata = dir.metadata()?;
    if metadata.mode() & libc::S_ISVTX == 0
        && metadata.uid() == nix::unistd::geteuid().as_raw()
        && dir.read_dir()?.next().is_none()
    {
        fs::set_permissions(dir, Permissions::from_mode(PRIVATE))?;
    }
    let lock = OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .custom_flags(libc::O_NOFOLLOW)
        .open(dir.join("lock"))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => bail!("another daemon is using it"),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}
