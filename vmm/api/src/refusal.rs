//! Why a request changed nothing. The kind decides the HTTP status, and whether to try again.

use std::fmt::Display;

/// A refusal in words, after the key of the request that is at fault if there is one.
#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    /// A field is wrong whatever the host's state: 422.
    #[error("{1}")]
    Invalid(&'static str, String),
    /// The VM or block in the path does not exist: 404.
    #[error("{0}")]
    NotFound(String),
    /// The host's state does not allow it, as when the DRAM is not there: 409.
    #[error("{1}")]
    Conflict(Option<&'static str>, String),
    /// The host failed: 500.
    #[error("{0}")]
    Failed(String),
}

/// [`Refusal::Invalid`], with an error's causes too.
pub fn invalid(field: &'static str, detail: impl Display) -> Refusal {
    Refusal::Invalid(field, format!("{detail:#}"))
}

/// [`Refusal::Conflict`], with an error's causes too.
pub fn conflict(field: impl Into<Option<&'static str>>, detail: impl Display) -> Refusal {
    Refusal::Conflict(field.into(), format!("{detail:#}"))
}

/// [`Refusal::Failed`], with an error's causes too.
pub fn failed(detail: impl Display) -> Refusal {
    Refusal::Failed(format!("{detail:#}"))
}
