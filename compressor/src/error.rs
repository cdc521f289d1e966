//! What can go wrong.

use std::io;

use crate::PageIndex;

/// The result of a store operation.
pub type Result<T> = std::result::Result<T, Error>;

/// Why a store operation failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The page's entry or contents fail their checks. The page is lost.
    #[error("page {} is damaged: {reason}", page.0)]
    Damaged {
        /// The lost page.
        page: PageIndex,
        /// The check that failed.
        reason: &'static str,
    },
    /// The arena disagrees with the table, at a place that no one page answers for.
    #[error("the store's arena is damaged at byte {offset}: {reason}")]
    DamagedArena {
        /// The place in the arena file.
        offset: usize,
        /// The check that failed.
        reason: &'static str,
    },
    /// The files are not a store, or their header or sizes are damaged.
    #[error("not a usable store: {0}")]
    Format(String),
    /// The files are in a format that this build cannot read. They are left untouched.
    #[error("the store has format version {found}, and this build reads version {supported}")]
    Version {
        /// The version in the header.
        found: u32,
        /// The newest version this build reads.
        supported: u32,
    },
    /// The page compresses by less than 1.15x, so it is not worth storing.
    #[error("page {} is incompressible", .0.0)]
    Incompressible(PageIndex),
    /// The page to read is absent or spilled.
    #[error("page {} is not held in the store", .0.0)]
    NotHeld(PageIndex),
    /// The page to verify is not spilled.
    #[error("page {} is not spilled", .0.0)]
    NotSpilled(PageIndex),
    /// A snapshot cannot be read or written, for a reason that speaks of it as "it".
    #[error("{0}")]
    Snapshot(String),
    /// zstd refused to set up a context.
    #[error("cannot set up zstd: {0}")]
    Zstd(&'static str),
    /// A system call failed.
    #[error("cannot {action}")]
    Io {
        /// What was being done.
        action: &'static str,
        /// The kernel's answer.
        source: io::Error,
    },
}

/// Labels a failed system call, for `map_err`.
pub(crate) fn failed_to<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Error {
    move |source| Error::Io {
        action,
        source: source.into(),
    }
}
