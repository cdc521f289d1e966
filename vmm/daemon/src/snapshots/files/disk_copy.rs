//! Copies a disk image as cheaply as its file system allows.

use std::fs::{File, Permissions};
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::Path;

use anyhow::{Result, ensure};
use bellows_api::MIB;
use rustix::fs::{Advice, SeekFrom, fadvise, ioctl_ficlone, seek};
use rustix::io::Errno;

use super::new_file::NewFile;
use crate::transfers::Claim;

const PIECE_BYTES: u64 = 4 * MIB;

/// A copy of `disk` that can become `path`. It shares the disk's blocks if it can, and else has its holes.
pub fn copy_disk(disk: &Path, path: &Path, claim: &Claim) -> Result<NewFile> {
    let (original, mut copy) = (File::open(disk)?, NewFile::beside(path)?);
    let metadata = original.metadata()?;
    if ioctl_ficlone(copy.as_file(), &original).is_err() {
        copy.as_file().set_len(metadata.len())?;
        copy_data(&original, &mut copy, metadata.len(), claim)?;
    }
    // The copy may have another group, which is therefore given nothing.
    (copy.as_file()).set_permissions(Permissions::from_mode(metadata.mode() & 0o700))?;
    copy.sync()?;
    Ok(copy)
}

fn copy_data(original: &File, copy: &mut NewFile, length: u64, claim: &Claim) -> Result<()> {
    let mut offset = 0;
    loop {
        claim.check()?;
        let start = match seek(original, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        let bytes = (seek(original, SeekFrom::Hole(start))? - start).min(PIECE_BYTES);
        seek(original, SeekFrom::Start(start))?;
        seek(copy.as_file(), SeekFrom::Start(start))?;
        // This is `copy_file_range`, which a file server can do by itself.
        let copied = io::copy(&mut original.take(bytes), &mut copy.as_file())?;
        ensure!(copied == bytes, "it has shrunk meanwhile");
        fadvise(original, start, bytes.try_into().ok(), Advice::DontNeed)?;
        offset = start + bytes;
        copy.advance_to(offset)?;
        claim.advance(offset, length);
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::transfers::Transfers;

    #[test]
    fn a_copy_has_the_same_bytes_and_the_same_holes() {
        let folder = tempfile::tempdir().unwrap();
        let [disk, path] = ["disk", "copy"].map(|name| folder.path().join(name));
        let file = File::create(&disk).unwrap();
        file.set_len(64 * MIB + 3).unwrap();
        file.write_all_at(&vec![1; 5 << 20], MIB + 1).unwrap();
        file.write_all_at(b"far", 50 * MIB).unwrap();
        let claim = Transfers::default().begin("vm", "clone").unwrap();
        (copy_disk(&disk, &path, &claim).unwrap().place(&path)).unwrap();
        assert!(fs::read(&disk).unwrap() == fs::read(&path).unwrap());
        assert!(path.metadata().unwrap().blocks() * 512 < 16 * MIB);
    }
}
