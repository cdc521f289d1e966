//! The value of a VMM's option, as keys and values. It is `first,key=value,flag` or JSON.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::Path;

use serde_json::Value;

#[derive(Clone)]
struct Pair {
    key: String,
    text: String,
    /// The value as it was given, which need not be UTF-8.
    exact: OsString,
}

#[derive(Clone, Default)]
pub struct Options(Vec<Pair>);

impl Options {
    /// `implied` is the key of a first part that has none. Two commas stand for one. A bare key is
    /// on, or off if `no` is put before it.
    pub fn parse(text: &[u8], implied: Option<&str>) -> Self {
        let mut options = Self::default();
        for (index, part) in split_at_commas(text).iter().enumerate() {
            let equals = part.iter().position(|&byte| byte == b'=');
            let (key, value): (&[u8], &[u8]) = match (equals, implied) {
                _ if part.is_empty() => continue,
                (Some(at), _) => (&part[..at], &part[at + 1..]),
                (None, Some(key)) if index == 0 => (key.as_bytes(), part),
                (None, _) => match part.strip_prefix(b"no") {
                    Some(key) => (key, b"off"),
                    None => (part, b"on"),
                },
            };
            options.push(String::from_utf8_lossy(key).trim(), value);
        }
        options
    }

    /// Adds JSON's values. Nested keys are joined by dots, as QEMU writes them.
    pub fn flatten(&mut self, key: &str, value: &Value) {
        match value {
            Value::Object(fields) => fields.iter().for_each(|(name, value)| {
                self.flatten(format!("{key}.{name}").trim_start_matches('.'), value);
            }),
            Value::Array(items) => items.iter().for_each(|item| self.flatten(key, item)),
            Value::String(text) => self.push(key, text.as_bytes()),
            other => self.push(key, other.to_string().as_bytes()),
        }
    }

    pub fn push(&mut self, key: &str, value: &[u8]) {
        self.0.push(Pair {
            key: key.to_owned(),
            text: String::from_utf8_lossy(value).into_owned(),
            exact: OsString::from_vec(value.to_vec()),
        });
    }

    pub fn pairs(&self) -> impl DoubleEndedIterator<Item = (&str, &str)> {
        self.0.iter().map(|it| (it.key.as_str(), it.text.as_str()))
    }

    /// The pair that counts, which is the last.
    fn find(&self, key: &str) -> Option<&Pair> {
        self.0.iter().rfind(|pair| pair.key == key)
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.find(key).map(|pair| pair.text.as_str())
    }

    pub fn path(&self, key: &str) -> Option<&Path> {
        self.find(key).map(|pair| Path::new(&pair.exact))
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(is_on)
    }

    /// The values of `key`, at any depth.
    pub fn nested(&self, key: &str) -> impl Iterator<Item = &str> {
        let is_it = move |path: &str| path.rsplit('.').next() == Some(key);
        let found = self.pairs().filter(move |(path, _)| is_it(path));
        found.map(|(_, value)| value)
    }
}

fn split_at_commas(text: &[u8]) -> Vec<Vec<u8>> {
    let (mut parts, mut part) = (Vec::new(), Vec::new());
    let mut bytes = text.iter().copied().peekable();
    while let Some(byte) = bytes.next() {
        if byte != b',' || bytes.next_if_eq(&b',').is_some() {
            part.push(byte);
        } else {
            parts.push(std::mem::take(&mut part));
        }
    }
    parts.push(part);
    parts
}

pub fn is_on(value: &str) -> bool {
    ["on", "true", "yes", "y"].contains(&value.trim().to_ascii_lowercase().as_str())
}

pub fn is_off(value: &str) -> bool {
    ["off", "false", "no", "n"].contains(&value)
}
