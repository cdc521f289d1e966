//! What a process costs beside the guest's memory.

use procfs_core::FromRead;
use procfs_core::process::Status;

/// A process's resident memory, apart from shared memory, where guest RAM and the store live.
pub struct Footprint {
    /// Its heap, stacks and page tables.
    pub private: u64,
    /// Its program and libraries.
    pub code: u64,
}

impl Footprint {
    /// There is none once the process has begun to exit.
    pub fn of(pid: u32) -> Option<Self> {
        let status = Status::from_file(format!("/proc/{pid}/status")).ok()?;
        Some(Self {
            private: (status.rssanon? + status.vmpte?) * 1024,
            code: status.rssfile? * 1024,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_running_process_has_one() {
        assert!(Footprint::of(std::process::id()).unwrap().private > 0);
    }
}
