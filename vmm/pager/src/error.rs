//! What can go wrong between a supervisor, its pager and the kernel.

use std::io;
use std::path::PathBuf;

use bellows_policy::Death;

use crate::protocol::Refusal;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to set up or talk to a pager. Each message includes its cause.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A system call failed.
    #[error("cannot {action}: {cause}")]
    System {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        cause: io::Error,
    },
    /// The guest's size is not one that a pager can back.
    #[error("guest memory of {0} bytes is not a multiple of 4 KiB between 4 KiB and 2 TiB")]
    MemorySize(u64),
    /// The spill directory cannot hold a spill file.
    #[error("cannot spill to {}: {reason}", dir.display())]
    SpillDir {
        /// The directory.
        dir: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The VMM does not map guest RAM in a way that can be paged.
    #[error("the VMM {0}")]
    Mapping(&'static str),
    /// The store cannot be created, opened or trusted.
    #[error("{0}")]
    Store(#[from] bellows_compressor::Error),
    /// The pager turned a request down.
    #[error("{0}")]
    Refused(String),
    /// The pager cannot tell which pages a device holds, for this reason.
    #[error("pinned pages cannot be found: {0}")]
    NoPinTest(String),
    /// The pager found the VM's store damaged.
    #[error("{0}")]
    Damaged(String),
    /// The pager has died or does not answer. Replace it.
    #[error("the pager {ending}")]
    Lost {
        /// Whose doing it was.
        death: Death,
        /// What became of it, with its last words.
        ending: String,
    },
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        use bellows_compressor::Error::{Damaged, DamagedArena, Format};
        let reason = error.to_string();
        let damaged = matches!(
            error,
            Error::Store(Damaged { .. } | DamagedArena { .. } | Format(_))
        );
        Self { reason, damaged }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { reason, damaged }: Refusal) -> Self {
        if damaged {
            Self::Damaged(reason)
        } else {
            Self::Refused(reason)
        }
    }
}

/// Names the action that a failed system call was part of.
pub(crate) trait During<T> {
    fn during(self, action: &'static str) -> Result<T>;
}

impl<T, E: Into<io::Error>> During<T> for Result<T, E> {
    fn during(self, action: &'static str) -> Result<T> {
        self.map_err(|cause| Error::System {
            action,
            cause: cause.into(),
        })
    }
}
