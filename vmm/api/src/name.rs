//! The names of VMs and blocks.

use std::str::FromStr;

use anyhow::{Result, ensure};

const MAX_NAME_LENGTH: usize = 63;

/// A name that needs no escaping in a path, a URL or a metric.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(String);

impl Name {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Name {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        ensure!(
            text.len() <= MAX_NAME_LENGTH
                && text.starts_with(|c: char| c.is_ascii_alphanumeric())
                && text
                    .chars()
                    .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)),
            "a name has up to {MAX_NAME_LENGTH} ASCII letters, digits, '-', '_' and '.', \
             and starts with a letter or digit"
        );
        Ok(Self(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_need_no_escaping() {
        assert!("db-1.eu_west".parse::<Name>().is_ok());
        for text in ["", "..", "-x", "a/b", "a b", "a\"", "é", &"a".repeat(64)] {
            assert!(text.parse::<Name>().is_err(), "{text}");
        }
    }
}
