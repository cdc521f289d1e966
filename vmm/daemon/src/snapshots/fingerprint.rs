//! Enough of a disk to tell whether it has been written to since.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bellows_api::{MIB, check_file};
use rustix::fs::{Advice, fadvise};
use serde::{Deserialize, Serialize};

/// Partition tables and superblocks are in this much of a device.
const HEAD_BYTES: u64 = 4 * MIB;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Fingerprint {
    File {
        bytes: u64,
        modified_ns: i64,
    },
    /// A device has no time of its last change.
    Device {
        bytes: u64,
        head_crc32: u32,
    },
}

impl Fingerprint {
    pub fn of(path: &Path) -> Result<Self> {
        Self::read(path).with_context(|| format!("cannot read disk {path:?}"))
    }

    fn read(path: &Path) -> Result<Self> {
        check_file(path, File::options().read(true))?;
        // Opening it has NFS ask its server, where a look by the path may be answered from a cache.
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.is_file() {
            let seconds = metadata.mtime().saturating_mul(1_000_000_000);
            return Ok(Self::File {
                bytes: metadata.len(),
                modified_ns: seconds.saturating_add(metadata.mtime_nsec()),
            });
        }
        // Another host's writes leave this one's cache as it was.
        fadvise(&file, 0, HEAD_BYTES.try_into().ok(), Advice::DontNeed)?;
        let mut head = Vec::new();
        (&file).take(HEAD_BYTES).read_to_end(&mut head)?;
        Ok(Self::Device {
            bytes: file.seek(SeekFrom::End(0))?,
            head_crc32: crc32fast::hash(&head),
        })
    }

    /// Fails unless the disk at `path` is as it was.
    pub fn expect_at(self, path: &Path) -> Result<()> {
        ensure!(
            Self::of(path)? == self,
            "disk {path:?} has changed since the VM's memory was saved"
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_nanosecond_or_a_byte_is_a_change() {
        let disk = tempfile::NamedTempFile::new().unwrap();
        let (file, path) = (disk.as_file(), disk.path());
        file.set_len(512).unwrap();
        let then = file.metadata().unwrap().modified().unwrap();
        let before = Fingerprint::of(path).unwrap();
        before.expect_at(path).unwrap();
        for (bytes, later) in [(512, 1), (513, 0)] {
            file.set_len(bytes).unwrap();
            (file.set_modified(then + Duration::from_nanos(later))).unwrap();
            let error = before.expect_at(path).unwrap_err().to_string();
            assert!(error.contains(path.to_str().unwrap()), "{error}");
        }
    }
}
