//! Writes the "newc" archives that Linux unpacks as an initramfs.

use std::collections::HashSet;

use anyhow::{Context, Result};

const DIRECTORY: u32 = 0o040_000;
const FILE: u32 = 0o100_000;
const SYMLINK: u32 = 0o120_000;

/// An archive in which root owns everything. It is not compressed: unpacking would slow an
/// emulated boot, and the files take the same guest memory either way.
#[derive(Default)]
pub(crate) struct Archive {
    bytes: Vec<u8>,
    folders: HashSet<String>,
}

impl Archive {
    pub(crate) fn file(&mut self, path: &str, mode: u32, contents: &[u8]) -> Result<()> {
        self.add(path, FILE | (mode & 0o7777), contents)
    }

    pub(crate) fn symlink(&mut self, path: &str, target: &str) -> Result<()> {
        self.add(path, SYMLINK | 0o777, target.as_bytes())
    }

    pub(crate) fn finish(mut self) -> Result<Vec<u8>> {
        self.add("TRAILER!!!", 0, &[])?;
        Ok(self.bytes)
    }

    fn add(&mut self, path: &str, mode: u32, contents: &[u8]) -> Result<()> {
        let path = path.trim_start_matches('/');
        if let Some((parent, _)) = path.rsplit_once('/')
            && self.folders.insert(parent.to_owned())
        {
            self.add(parent, DIRECTORY | 0o755, &[])?;
        }
        let size = u32::try_from(contents.len()).with_context(|| format!("{path} is too large"))?;
        let (links, name_size) = (1, u32::try_from(path.len() + 1)?);
        self.bytes.extend_from_slice(b"070701");
        // The zeros are the inode, owner, group, time, device numbers and checksum.
        for field in [0, mode, 0, 0, links, 0, size, 0, 0, 0, 0, name_size, 0] {
            self.bytes
                .extend_from_slice(format!("{field:08x}").as_bytes());
        }
        self.padded(format!("{path}\0").as_bytes());
        self.padded(contents);
        Ok(())
    }

    fn padded(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}
