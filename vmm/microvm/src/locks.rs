//! The locks on a VM's disks. They are of the kind that QEMU and Cloud Hypervisor take, so that each VMM
//! sees the others'.

use std::fs::File;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

fn set_lock(file: &File, kind: libc::c_int) -> Result<()> {
    let whole_file = libc::flock {
        l_type: kind.try_into()?,
        l_whence: libc::SEEK_SET.try_into()?,
        l_start: 0,
        l_len: 0,
        l_pid: 0,
    };
    match fcntl(file, FcntlArg::F_OFD_SETLK(&whole_file)) {
        Ok(_) => Ok(()),
        Err(Errno::EAGAIN | Errno::EACCES) => {
            bail!("it is locked: another VM is using it, or it is listed twice")
        }
        Err(errno) => Err(errno).context("cannot lock it"),
    }
}

/// For one writer or many readers.
pub(crate) fn lock(file: &File, read_only: bool) -> Result<()> {
    set_lock(
        file,
        if read_only {
            libc::F_RDLCK
        } else {
            libc::F_WRLCK
        },
    )
}

/// A guest that has been saved may go on elsewhere, so it has no locks until it runs again.
pub(crate) struct DiskLocks {
    /// Each with whether it is read-only.
    disks: Vec<(File, bool)>,
    are_held: bool,
}

impl DiskLocks {
    /// `disks` are locked.
    pub fn new(disks: &[(File, bool)]) -> Result<Self> {
        let copy = |(file, read_only): &(File, bool)| Ok((file.try_clone()?, *read_only));
        Ok(Self {
            disks: disks.iter().map(copy).collect::<Result<_>>()?,
            are_held: true,
        })
    }

    pub fn release(&mut self) {
        self.are_held = false;
        // A lock that stays only makes another VMM refuse the disk.
        (self.disks.iter()).for_each(|(file, _)| _ = set_lock(file, libc::F_UNLCK));
    }

    /// Takes all or none, and says which.
    pub fn take(&mut self) -> bool {
        let mut disks = self.disks.iter();
        match self.are_held || disks.all(|(file, read_only)| lock(file, *read_only).is_ok()) {
            true => self.are_held = true,
            false => self.release(),
        }
        self.are_held
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locks_that_were_released_come_back_only_once_the_other_has_gone() {
        let images = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let open = |at: usize| {
            let file = images[at].reopen().unwrap();
            lock(&file, false).map(|()| (file, false))
        };
        let mut locks = DiskLocks::new(&[open(0).unwrap(), open(1).unwrap()]).unwrap();
        assert!(open(1).is_err());
        locks.release();
        let other = open(1).unwrap();
        assert!(!locks.take() && open(0).is_ok());
        drop(other);
        assert!(locks.take() && open(0).is_err() && open(1).is_err());
    }
}
