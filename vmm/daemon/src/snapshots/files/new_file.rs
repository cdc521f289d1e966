//! A private file that gets its name only once it is whole, and keeps little in the page cache.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_api::MIB;
use parking_lot::Mutex;
use rustix::fs::{Advice, AtFlags, CWD, fadvise, linkat};
use rustix::io::Errno;
use tempfile::TempPath;

/// This much is sent to the disk at a time.
const WINDOW_BYTES: u64 = 4 * MIB;
/// The writer waits only for a disk that is this far behind.
const CACHED_BYTES: u64 = 8 * WINDOW_BYTES;
const DRAFT_PREFIX: &str = ".bellows-draft-";

/// Held while a file has the name from which it is renamed.
static RENAMING: Mutex<()> = Mutex::new(());

pub struct NewFile {
    file: File,
    /// Its name meanwhile, where the file system has no nameless files.
    draft: Option<TempPath>,
    /// How much has been written, how much of that is on its way to the disk, and how much has left the cache.
    written: u64,
    sent: u64,
    dropped: u64,
}

fn folder_of(path: &Path) -> Result<&Path> {
    let is_file = path.file_name().is_some() && !path.as_os_str().as_bytes().ends_with(b"/");
    (path.parent().filter(|_| is_file)).context("it names a folder")
}

impl NewFile {
    /// One that can become `path`.
    pub fn beside(path: &Path) -> Result<Self> {
        Self::inside(folder_of(path)?)
    }

    pub fn inside(folder: &Path) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600);
        let opened = match options.custom_flags(libc::O_TMPFILE).open(folder) {
            // As on NFS.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                let named = tempfile::NamedTempFile::with_prefix_in(DRAFT_PREFIX, folder);
                named
                    .map(|it| it.into_parts())
                    .map(|(file, path)| (file, Some(path)))
            }
            opened => opened.map(|file| (file, None)),
        };
        let (file, draft) = opened.with_context(|| format!("cannot make a file in {folder:?}"))?;
        Ok(Self {
            file,
            draft,
            written: 0,
            sent: 0,
            dropped: 0,
        })
    }

    /// A path by which this process can open it.
    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}", self.file.as_raw_fd()).into()
    }

    pub fn inode(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.ino())
    }

    pub fn as_file(&self) -> &File {
        &self.file
    }

    /// Takes note that all before `offset` is as it will stay.
    pub fn advance_to(&mut self, offset: u64) -> io::Result<()> {
        self.written = offset;
        if self.written - self.sent < WINDOW_BYTES {
            return Ok(());
        }
        // A page that is still being filled would be written twice.
        let end = self.written / WINDOW_BYTES * WINDOW_BYTES;
        self.sync_range(self.sent, end, libc::SYNC_FILE_RANGE_WRITE)?;
        self.sent = end;
        let old = end.saturating_sub(CACHED_BYTES);
        if old > self.dropped {
            self.sync_range(self.dropped, old, libc::SYNC_FILE_RANGE_WAIT_BEFORE)?;
            let length = (old - self.dropped).try_into().ok();
            fadvise(&self.file, self.dropped, length, Advice::DontNeed)?;
            self.dropped = old;
        }
        Ok(())
    }

    /// An error of the disk is reported once, so one that shows here would not show in a later sync.
    fn sync_range(&self, start: u64, end: u64, flags: u32) -> io::Result<()> {
        let (fd, length) = (self.file.as_raw_fd(), (end - start).cast_signed());
        // SAFETY: the call takes only integers, and the descriptor is open.
        match unsafe { libc::sync_file_range(fd, start.cast_signed(), length, flags) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Returns once all of it is on the disk, and none in the cache.
    pub fn sync(&mut self) -> io::Result<()> {
        self.file.sync_all()?;
        Ok(fadvise(&self.file, 0, None, Advice::DontNeed)?)
    }

    fn link(&self, path: &Path) -> rustix::io::Result<()> {
        linkat(CWD, self.path(), CWD, path, AtFlags::SYMLINK_FOLLOW)
    }

    /// Gives it a name that nothing has.
    pub fn place(mut self, path: &Path) -> Result<()> {
        match self.draft.take() {
            Some(draft) => draft.persist_noclobber(path).map_err(|it| it.error)?,
            None => self.link(path)?,
        }
        sync_folder_of(path)
    }

    /// Gives it a name in one step, whether or not a file has that.
    pub fn replace(mut self, path: &Path) -> Result<()> {
        if let Some(draft) = self.draft.take() {
            draft.persist(path).map_err(|it| it.error)?;
            return sync_folder_of(path);
        }
        // No call links over a file. What a kill leaves between these two, the next snapshot clears.
        let mut name = OsString::from(DRAFT_PREFIX);
        name.push(format!(
            "{:08x}",
            crc32fast::hash(path.as_os_str().as_bytes())
        ));
        let (draft, renaming) = (path.with_file_name(name), RENAMING.lock());
        let _ = fs::remove_file(&draft);
        match self.link(path) {
            Err(Errno::EXIST) => {
                self.link(&draft)?;
                fs::rename(&draft, path).inspect_err(|_| drop(fs::remove_file(&draft)))?;
            }
            linked => linked?,
        }
        drop(renaming);
        sync_folder_of(path)
    }
}

fn sync_folder_of(path: &Path) -> Result<()> {
    Ok(File::open(folder_of(path)?)?.sync_all()?)
}

impl Write for NewFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let length = self.file.write(bytes)?;
        self.advance_to(self.written + length as u64)?;
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_shows_the_old_file_or_the_new_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("file");
        let written = |bytes: &[u8]| {
            let mut file = NewFile::beside(&path).unwrap();
            bytes
                .chunks(1 << 20)
                .for_each(|it| file.write_all(it).unwrap());
            file
        };
        written(b"old").place(&path).unwrap();
        assert!(written(b"other").place(&path).is_err());
        drop(written(b"dropped"));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        let large = vec![7; usize::try_from(CACHED_BYTES + 3 * WINDOW_BYTES + 1).unwrap()];
        written(&large).replace(&path).unwrap();
        assert!(fs::read(&path).unwrap() == large);
        assert_eq!(path.metadata().unwrap().mode() & 0o777, 0o600);
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }
}
