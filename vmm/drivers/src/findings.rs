//! What wrapping a VM would change, and what stands in its way.

use std::fmt::Display;

use bellows_api::{Size, guest_memory};

pub const PAST_PROTECTION: &str =
    "writes guest memory past write protection, and would lose data during eviction";
pub const OUTSIDE_PURCHASE: &str = "gives the guest memory that Bellows would not count";
pub const PINNED: &str = "keeps all of the guest's memory in DRAM";
pub const HUGE_PAGES: &str = "puts guest RAM in huge pages, which cannot be evicted";
pub const FOREIGN_BACK_END: &str = "has a vhost-user back end that Bellows cannot attach to, and \
    that would write guest memory past write protection";
pub const DIRECT_IO: &str = "uses direct I/O, which needs `bellows doctor` to say ok to pinned \
    pages, and the daemon, or with none the wrapper, to run as root";
pub const NO_DEFLATE: &str = "Bellows never inflates such a balloon, so the guest's page cache is \
    compressed or spilled instead of dropped";

/// One reason why a VM cannot be wrapped.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{subject} {why}; {fix}")]
pub struct Objection {
    /// The option or element, as the user wrote it.
    pub subject: String,
    /// The rest of a sentence that starts with the subject.
    pub why: String,
    /// What to do about it.
    pub fix: String,
}

/// All that there is to say about a VM before it starts.
#[derive(Debug, Default)]
pub struct Findings {
    /// What Bellows would do to it.
    pub changes: Vec<String>,
    /// What works, but that its operator should know.
    pub notes: Vec<String>,
    /// It cannot be wrapped while there are any.
    pub objections: Vec<Objection>,
}

impl Findings {
    /// Adds an objection.
    pub fn refuse(&mut self, subject: impl Display, why: impl Display, fix: impl Display) {
        self.objections.push(Objection {
            subject: subject.to_string(),
            why: why.to_string(),
            fix: fix.to_string(),
        });
    }

    /// Refuses a guest that sees too little memory at boot, or has too much in all.
    pub(crate) fn check_memory(&mut self, memory_bytes: u64, backed_bytes: u64) {
        let mut sizes = [memory_bytes, backed_bytes].into_iter();
        if let Some(refusal) = sizes.find_map(|bytes| guest_memory(Size(bytes)).err()) {
            let fix = "change its size, or run it without Bellows";
            self.refuse("the guest's", refusal, fix);
        }
    }

    /// Adds a change.
    pub fn change(&mut self, text: impl Display) {
        self.changes.push(text.to_string());
    }

    /// Adds a note.
    pub fn note(&mut self, text: impl Display) {
        self.notes.push(text.to_string());
    }
}
