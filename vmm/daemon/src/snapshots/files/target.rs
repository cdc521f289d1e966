//! Which files a snapshot may take the place of.

use std::fs::File;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use nix::fcntl::{FcntlArg, fcntl};

/// Allows nothing, or a regular file that no VM needs. `needed` has each VM's name with each of its files.
pub fn check_replaceable(
    path: &Path,
    needed: impl IntoIterator<Item = (String, PathBuf)>,
) -> Result<()> {
    let old = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        old => old?,
    };
    ensure!(
        old.is_file(),
        "something other than a regular file is there"
    );
    for (vm, file) in needed {
        if (file.metadata()).is_ok_and(|it| (it.dev(), it.ino()) == (old.dev(), old.ino())) {
            bail!("it is a disk or a kernel of VM {vm:?}");
        }
    }
    // This finds backing files too, and the disks of VMs that are not this daemon's.
    ensure!(
        !is_locked(path),
        "it is locked, as a disk is that a VM uses"
    );
    Ok(())
}

#[expect(clippy::cast_possible_truncation, reason = "both constants are tiny")]
fn is_locked(path: &Path) -> bool {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    File::open(path).is_ok_and(|file| fcntl(&file, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok())
        && i32::from(lock.l_type) != libc::F_UNLCK
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_a_plain_file_that_no_vm_needs_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let at = |name: &str| folder.path().join(name);
        for name in ["plain", "disk", "locked"] {
            fs::write(at(name), "data").unwrap();
        }
        fs::hard_link(at("disk"), at("same")).unwrap();
        std::os::unix::fs::symlink("plain", at("link")).unwrap();
        let locked = File::options().write(true).open(at("locked")).unwrap();
        bellows_process::lock::take(&locked).unwrap();
        let check = |name| check_replaceable(&at(name), [("web".to_owned(), at("disk"))]);
        assert!(check("plain").is_ok() && check("absent").is_ok());
        for (name, words) in [
            (".", "regular"),
            ("link", "regular"),
            ("same", "\"web\""),
            ("locked", "locked"),
        ] {
            assert!(check(name).unwrap_err().to_string().contains(words));
        }
    }
}
