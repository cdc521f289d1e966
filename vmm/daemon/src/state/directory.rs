//! Private folders, and the lock that gives the state directory to one daemon.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::{Context, Result, ensure};

const PRIVATE: u32 = 0o700;
/// A daemon that was just killed, or a process that it was starting, may still have the lock.
const PATIENCE: Duration = Duration::from_secs(1);

/// Makes a directory that only its owner can enter, unless it exists.
pub fn create_private(dir: &Path) -> Result<()> {
    create_parent(dir)?;
    create(dir, PRIVATE)
}

pub fn create_parent(path: &Path) -> Result<()> {
    create(path.parent().unwrap_or(path), 0o755)
}

fn create(dir: &Path, mode: u32) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(mode).create(dir);
    created.with_context(|| format!("cannot create {dir:?}"))
}

/// Opens a file that only its owner can use, and makes it if need be.
pub fn open_private(path: &Path, truncate: bool) -> io::Result<File> {
    let mut options = File::options();
    options.write(true).create(true).truncate(truncate);
    (options.mode(0o600).custom_flags(libc::O_NOFOLLOW)).open(path)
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
    let lock = open_private(&dir.join("lock"), false)?;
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
