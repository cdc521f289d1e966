//! How much a process's I/O may have added to the page cache, from the kernel's counters.

use bellows_api::MIB;
use procfs_core::FromRead;
use procfs_core::process::Io;

/// No counter has the holes that io_uring or Linux AIO read from a sparse file. But each such
/// request takes two or three calls on eventfds, so a call that moves no data stands for this much.
const SIGNAL_BYTES: u64 = MIB / 4;
/// Each time this much is moved, one call is taken to have moved data.
const BYTES_PER_CALL: u64 = 512;

pub struct Traffic {
    path: String,
    last: [u64; 4],
}

impl Traffic {
    pub fn of(pid: u32) -> Self {
        Self {
            path: format!("/proc/{pid}/io"),
            last: [0; 4],
        }
    }

    /// The growth since the last call. It errs upward, since sockets and direct disks count too.
    pub fn growth(&mut self) -> u64 {
        let Ok(io) = Io::from_file(&self.path) else {
            return 0;
        };
        // A written page counts twice: one drop starts its write-back, and only the next takes it.
        let now = [
            io.rchar + 2 * io.wchar,
            io.read_bytes + 2 * io.write_bytes,
            io.rchar + io.wchar,
            io.syscr + io.syscw,
        ];
        let last = std::mem::replace(&mut self.last, now);
        let [copied, stored, moved, calls] =
            std::array::from_fn(|at| now[at].saturating_sub(last[at]));
        let signals = calls.saturating_sub(moved / BYTES_PER_CALL);
        copied.max(stored).max(signals * SIGNAL_BYTES)
    }
}
