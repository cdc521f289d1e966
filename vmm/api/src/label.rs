//! Labels: an operator's own words on a VM or a block. Bellows keeps them and never acts on them.

use std::collections::BTreeMap;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub(crate) const MAX_LABELS: usize = 32;
const MAX_KEY_LENGTH: usize = 63;
pub(crate) const MAX_VALUE_CHARACTERS: usize = 255;

/// New values by key. A key without one is removed.
pub type LabelChanges = BTreeMap<String, Option<String>>;

/// One label, written `KEY=VALUE`. Space around either part is dropped.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    /// Needs no escaping anywhere.
    pub key: String,
    /// Any text, so it must be escaped wherever it goes.
    pub value: String,
}

impl FromStr for Label {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let (key, value) = (text.split_once('=')).context("write a label as KEY=VALUE")?;
        let (key, value) = (key.trim().to_owned(), value.trim().to_owned());
        check(&key, &value)?;
        Ok(Self { key, value })
    }
}

/// Labels that are within the limits, by key.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, String>")]
pub struct Labels(BTreeMap<String, String>);

impl Labels {
    /// Gathers labels. Of two with one key, the later counts.
    pub fn of(labels: impl IntoIterator<Item = Label>) -> Result<Self> {
        let pairs = labels.into_iter().map(|label| (label.key, label.value));
        pairs.collect::<BTreeMap<_, _>>().try_into()
    }

    /// These labels after some changes. Removing one that is not there is no error.
    pub fn with(&self, changes: &LabelChanges) -> Result<Self> {
        changes.keys().try_for_each(|key| check(key, ""))?;
        let mut labels = self.0.clone();
        for (key, value) in changes {
            match value {
                Some(value) => labels.insert(key.clone(), value.clone()),
                None => labels.remove(key),
            };
        }
        labels.try_into()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each key and its value, in the keys' order.
    pub fn iter(&self) -> impl Iterator<Item = (&String, &String)> {
        self.0.iter()
    }
}

impl TryFrom<BTreeMap<String, String>> for Labels {
    type Error = anyhow::Error;

    fn try_from(labels: BTreeMap<String, String>) -> Result<Self> {
        let count = labels.len();
        ensure!(
            count <= MAX_LABELS,
            "a VM or a block has up to {MAX_LABELS} labels, not {count}"
        );
        (labels.iter()).try_for_each(|(key, value)| check(key, value))?;
        Ok(Self(labels))
    }
}

fn check(key: &str, value: &str) -> Result<()> {
    ensure!(
        key.len() <= MAX_KEY_LENGTH
            && key.starts_with(|c: char| c.is_ascii_alphanumeric())
            && (key.chars()).all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)),
        "a label's key has up to {MAX_KEY_LENGTH} ASCII letters, digits, '-', '_', '.' and '/', \
         and starts with a letter or digit; {:?} does not",
        key.chars().take(MAX_KEY_LENGTH + 1).collect::<String>()
    );
    ensure!(
        value.chars().nth(MAX_VALUE_CHARACTERS).is_none(),
        "the value of label {key} is longer than {MAX_VALUE_CHARACTERS} characters"
    );
    ensure!(
        !value.contains(|c: char| c.is_control() && !"\t\n".contains(c)),
        "the value of label {key} has a control character other than a tab or a line feed"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(texts: &[&str]) -> Result<Labels> {
        let labels: Result<Vec<_>> = texts.iter().map(|text| text.parse()).collect();
        Labels::of(labels?)
    }

    #[test]
    fn a_label_is_cut_at_its_first_equals_sign_and_trimmed() {
        let found = labels(&["a=old", " a = =1+1\r", "k8s.io/app=Zoë, \"B\"", "empty="]).unwrap();
        assert_eq!(
            serde_json::json!(found),
            serde_json::json!({"a": "=1+1", "k8s.io/app": "Zoë, \"B\"", "empty": ""})
        );
    }

    #[test]
    fn each_limit_is_exact_and_named() {
        let (key, value) = ("k".repeat(63), "é".repeat(255));
        assert!(labels(&[&format!("{key}={value}"), "a=two\nlines"]).is_ok());
        for (text, cause) in [
            ("team", "KEY=VALUE"),
            ("=x", "key"),
            ("-a=x", "key"),
            ("cost centre=x", "\"cost centre\""),
            (&format!("{key}k=x"), "up to 63"),
            (&format!("a={value}é"), "255 characters"),
            ("a=\x1b[2J", "control character"),
        ] {
            let error = labels(&[text]).unwrap_err().to_string();
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn the_count_is_checked_after_all_changes() {
        let full = Labels::default()
            .with(&(0..32).map(|n| (n.to_string(), Some("x".into()))).collect())
            .unwrap();
        let mut changes = LabelChanges::from([("new".into(), Some("x".into()))]);
        let error = full.with(&changes).unwrap_err().to_string();
        assert!(error.contains("up to 32 labels, not 33"), "{error}");
        changes.extend([("0".into(), None), ("absent".into(), None)]);
        assert_eq!(full.with(&changes).unwrap().iter().count(), 32);
    }

    #[test]
    fn json_is_held_to_the_same_limits() {
        assert!(serde_json::from_str::<Labels>(r#"{"a b": "x"}"#).is_err());
    }
}
