//! Private folders, and the lock that gives the state directory to one daemon.

use std::fs::{self, DirBuilder, File, OpenOptions, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

const PRIVATE: u32 = 0o700;
/// A daemon that was just killed, or a process that it was starting, may still have the lock.
const PATIENCE: Duration = Duration::from_secs(1);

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
    let deadline = Instant::now() + PATIENCE;
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::Error(error)) => return Err(error.into()),
            Err(TryLockError::WouldBlock) => {
                ensure!(Instant::now() < deadline, "another daemon is using it");
                thread::sleep(PATIENCE / 50);
            }
        }
    }
}
