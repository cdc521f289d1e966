//! Flushes and unlocks the disks of a stock VMM whose guest has been saved, and may go on elsewhere.
//!
//! A lock belongs to an open file, so a copy of the VMM's descriptor drops it and takes it again. No
//! copy is kept, since it would keep the lock after the VMM had gone.

use std::fs::{self, File};
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use bellows_process::PidFd;
use nix::fcntl::{FcntlArg, fcntl};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::envelope::contents;

/// A writer's lock: the VMM's descriptor, the first byte, and how many follow or 0 for all.
type Lock = (RawFd, i64, i64);

pub struct DiskLocks {
    pid: u32,
    process: PidFd,
    /// Lists the locks that have been dropped. It is one of the VMM's handles, so the next daemon has it
    /// too. A VMM from an earlier Bellows has none, and keeps its locks.
    dropped: Option<File>,
}

/// The lock that a line of `fdinfo` tells of, such as `lock: 1: OFDLCK ADVISORY WRITE -1 fe:00:7 0 EOF`.
fn parse(number: RawFd, line: &str) -> Option<Lock> {
    let words: Vec<_> = line.split_whitespace().collect();
    let ["lock:", _, "OFDLCK", _, "WRITE", _, _, first, last] = words[..] else {
        return None;
    };
    let first = first.parse().ok()?;
    let bytes = last.parse::<i64>().map_or(0, |last| last - first + 1);
    Some((number, first, bytes))
}

impl DiskLocks {
    /// The handle that a new VMM needs.
    pub fn handle() -> Result<OwnedFd> {
        Ok(memfd_create("bellows-unlocked", MemfdFlags::CLOEXEC)?)
    }

    pub fn new(pid: u32, process: PidFd, handle: Option<OwnedFd>) -> Self {
        Self {
            pid,
            process,
            dropped: handle.map(File::from),
        }
    }

    /// The VMM's.
    pub fn pid(&self) -> u32 {
        self.pid
    }

    /// The VMM must be paused, with no request under way.
    pub fn flush_and_release(&self) -> Result<()> {
        let mut locks = self.noted()?;
        let folder = format!("/proc/{}/fdinfo", self.pid);
        for entry in fs::read_dir(folder).context("cannot list the VMM's disks")? {
            let entry = entry?;
            let number = entry.file_name().to_string_lossy().parse()?;
            // A connection to its API may have closed since.
            let info = fs::read_to_string(entry.path()).unwrap_or_default();
            locks.extend(info.lines().filter_map(|line| parse(number, line)));
        }
        for (number, ..) in &locks {
            let disk = File::from(self.process.copy_descriptor(*number)?);
            disk.sync_data().context("cannot flush a disk")?;
        }
        if let Some(dropped) = self.dropped.as_ref().filter(|_| !locks.is_empty()) {
            // The list only grows, so one write replaces it.
            dropped.write_all_at(&serde_json::to_vec(&locks)?, 0)?;
            self.set(&locks, libc::F_UNLCK)?;
        }
        Ok(())
    }

    /// Takes back all or none, and says which. The guest must not run without them.
    pub fn take(&self) -> Result<bool> {
        let locks = self.noted()?;
        if self.set(&locks, libc::F_WRLCK).is_err() {
            return self.set(&locks, libc::F_UNLCK).map(|()| false);
        }
        (self.dropped.iter()).try_for_each(|dropped| dropped.set_len(0))?;
        Ok(true)
    }

    fn noted(&self) -> Result<Vec<Lock>> {
        match self.dropped.as_ref().map(contents).transpose()? {
            Some(list) if !list.is_empty() => Ok(serde_json::from_slice(&list)?),
            _ => Ok(Vec::new()),
        }
    }

    fn set(&self, locks: &[Lock], kind: libc::c_int) -> Result<()> {
        for &(number, l_start, l_len) in locks {
            let range = libc::flock {
                l_type: kind.try_into()?,
                l_whence: libc::SEEK_SET.try_into()?,
                l_start,
                l_len,
                l_pid: 0,
            };
            let disk = self.process.copy_descriptor(number)?;
            fcntl(disk, FcntlArg::F_OFD_SETLK(&range)).context("cannot change a disk's lock")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::process::{Command, Stdio};

    use bellows_microvm::{Disk, open_locked};

    use super::*;

    #[test]
    fn only_a_writers_lock_on_an_open_file_counts() {
        let parse = |rest| parse(7, &format!("lock:\t1: {rest}"));
        let range = parse("OFDLCK ADVISORY  WRITE -1 fe:00:9 0 511");
        assert_eq!(range, Some((7, 0, 512)));
        assert_eq!(parse("OFDLCK ADVISORY  READ -1 fe:00:9 0 EOF"), None);
        assert_eq!(parse("POSIX  ADVISORY  WRITE 12 fe:00:9 0 EOF"), None);
    }

    #[test]
    fn the_next_daemon_takes_the_locks_back_once_the_other_vm_has_gone() {
        let images = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
        let open = |at: usize| {
            let (path, read_only) = (images[at].path().to_owned(), false);
            open_locked(&Disk { path, read_only }, false)
        };
        // It says when it has closed what it got from other tests, and ends with its input.
        let mut vmm = {
            let disks = [0, 1].map(|at| open(at).unwrap());
            let mut command = Command::new("sh");
            command.args(["-c", "echo; read line"]);
            bellows_process::rights::bequeath(&mut command, &disks);
            let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
            command.spawn().unwrap()
        };
        std::io::Read::read_exact(vmm.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        let handle = DiskLocks::handle().unwrap();
        let locks = || {
            let handle = handle.as_fd().try_clone_to_owned().ok();
            DiskLocks::new(vmm.id(), PidFd::open(vmm.id()).unwrap(), handle)
        };
        assert!(open(0).is_err());
        (0..2).for_each(|_| locks().flush_and_release().unwrap());
        let other = open(1).unwrap();
        assert!(!locks().take().unwrap());
        // A child of another test may have a copy for a moment, so closing would not do.
        let let_go = |file: File| {
            let ours = std::process::id();
            let ours = DiskLocks::new(ours, PidFd::open(ours).unwrap(), None);
            let lock = (std::os::fd::AsRawFd::as_raw_fd(&file), 0, 0);
            ours.set(&[lock], libc::F_UNLCK).unwrap();
        };
        let_go(open(0).unwrap());
        let_go(other);
        assert!(locks().take().unwrap() && open(0).is_err() && open(1).is_err());
        vmm.wait().unwrap();
    }
}
