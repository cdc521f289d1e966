//! The names of VMs, blocks and tap devices.

use std::str::FromStr;

use anyhow::{Context, Result, ensure};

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

/// A tap device, written `tap=NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tap(String);

impl Tap {
    /// The host's name for the interface.
    pub fn interface(&self) -> &str {
        &self.0
    }
}

impl FromStr for Tap {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.strip_prefix("tap=").context(
            "write tap=NAME; VFIO, vDPA and vhost-user are refused because they write \
             guest memory past write protection",
        )?;
        ensure!(
            name.len() < libc::IFNAMSIZ && name.parse::<Name>().is_ok(),
            "a tap device's name has up to 15 ASCII letters, digits, '-', '_' and '.'"
        );
        Ok(Self(name.to_owned()))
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

    #[test]
    fn only_a_plain_tap_is_a_network() {
        assert_eq!("tap=tap0".parse::<Tap>().unwrap().interface(), "tap0");
        for text in [
            "tap0",
            "tap=",
            "tap=a,script=x",
            "tap=0123456789abcdef",
            "vdpa=x",
        ] {
            assert!(text.parse::<Tap>().is_err(), "{text}");
        }
    }
}
