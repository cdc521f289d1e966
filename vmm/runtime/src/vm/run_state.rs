//! What a supervisor knows and its VMM does not, kept in memory for the next supervisor.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::time::{ClockId, clock_gettime};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

/// A write of this much is never cut short by a kill.
const BYTES: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RunState {
    /// When the VM started, on the host's monotonic clock.
    pub started: Duration,
    /// The operator wants the VM paused.
    pub paused: bool,
    pub reboots: u64,
    /// What Bellows itself wants of the balloon.
    pub balloon_target_bytes: u64,
    /// The size that the operator has set, if the supervisor could tell the two apart.
    pub balloon_floor_bytes: Option<u64>,
    pub peak_balloon_bytes: u64,
}

/// The time on the clock of [`RunState::started`].
pub fn now() -> Duration {
    let now = clock_gettime(ClockId::CLOCK_MONOTONIC);
    now.expect("every Linux has this clock").into()
}

pub struct RunStateFile {
    file: File,
    written: RunState,
}

impl RunStateFile {
    /// The state of a VM whose VMM starts now, and that has been up so long under earlier ones.
    pub fn create(uptime: Duration, reboots: u64) -> Result<Self> {
        let mut file = Self {
            file: memfd_create("vm-memo", MemfdFlags::CLOEXEC)?.into(),
            written: RunState::default(),
        };
        file.write(RunState {
            started: now().saturating_sub(uptime),
            reboots,
            ..RunState::default()
        })?;
        Ok(file)
    }

    pub fn open(file: File) -> Result<Self> {
        let mut text = [0; BYTES];
        file.read_exact_at(&mut text, 0)?;
        let written = serde_json::from_slice(&text).context("cannot read the VM's run state")?;
        Ok(Self { file, written })
    }

    pub fn read(&self) -> RunState {
        self.written
    }

    pub fn write(&mut self, state: RunState) -> Result<()> {
        if state != self.written {
            let text = format!("{:BYTES$}", serde_json::to_string(&state)?);
            self.file.write_all_at(text.as_bytes(), 0)?;
            self.written = state;
        }
        Ok(())
    }
}

impl AsFd for RunStateFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_is_read() {
        let text = r#"{"started":{"secs":7,"nanos":0},"paused":true,"reboots":2,
            "balloon_target_bytes":4096,"peak_balloon_bytes":8192}"#;
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(format!("{text:BYTES$}").as_bytes(), 0)
            .unwrap();
        let expected = RunState {
            started: Duration::from_secs(7),
            paused: true,
            reboots: 2,
            balloon_target_bytes: 4096,
            balloon_floor_bytes: None,
            peak_balloon_bytes: 8192,
        };
        assert_eq!(RunStateFile::open(file).unwrap().read(), expected);
    }
}
