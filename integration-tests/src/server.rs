//! Another project's server, run for the length of a test.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use anyhow::Result;

use crate::daemon::note_tail;
use crate::programs::spawn_tied;

/// Dropping it kills it, and prints the end of its log unless it reached [`Server::finish`].
pub struct Server {
    child: Child,
    log: Option<PathBuf>,
}

impl Server {
    /// Its output goes to `log`.
    pub fn start(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log)?;
        let command = command.stdin(Stdio::null()).stdout(file.try_clone()?);
        Ok(Self {
            child: spawn_tied(command.stderr(file))?,
            log: Some(log.to_owned()),
        })
    }

    /// Ends one that has done its part.
    pub fn finish(mut self) {
        self.log = None;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if let Some(log) = &self.log {
            let text = fs::read_to_string(log).unwrap_or_default();
            note_tail(&log.to_string_lossy(), &text);
        }
    }
}
