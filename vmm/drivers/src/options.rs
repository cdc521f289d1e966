//! The value of a VMM's option, as keys and values. It is `first,key=value,flag` or JSON.

use serde_json::Value;

#[derive(Default)]
pub struct Options(pub Vec<(String, String)>);

impl Options {
    /// `implied` is the key of a first part that has none. Two commas stand for one. JSON's nested
    /// keys are joined by dots, as QEMU writes them.
    pub fn parse(text: &str, implied: &str) -> Self {
        let mut options = Self::default();
        if let Ok(object @ Value::Object(_)) = serde_json::from_str(text) {
            options.flatten("", &object);
            return options;
        }
        // No argument has a NUL of its own.
        for (index, part) in text.replace(",,", "\0").split(',').enumerate() {
            let part = part.replace('\0', ",");
            let (key, value) = match part.split_once('=') {
                Some(pair) => pair,
                None if index == 0 => (implied, part.as_str()),
                None => (part.as_str(), "on"),
            };
            options.0.push((key.trim().to_owned(), value.to_owned()));
        }
        options
    }

    fn flatten(&mut self, key: &str, value: &Value) {
        match value {
            Value::Object(fields) => fields.iter().for_each(|(name, value)| {
                self.flatten(format!("{key}.{name}").trim_start_matches('.'), value);
            }),
            Value::Array(items) => items.iter().for_each(|item| self.flatten(key, item)),
            Value::String(text) => self.0.push((key.to_owned(), text.clone())),
            other => self.0.push((key.to_owned(), other.to_string())),
        }
    }

    /// The value that counts, which is the last.
    pub fn get(&self, key: &str) -> Option<&str> {
        let found = self.0.iter().rfind(|(known, _)| known == key);
        found.map(|(_, value)| value.as_str())
    }

    pub fn is_on(&self, key: &str) -> bool {
        self.get(key).is_some_and(is_on)
    }

    /// The values of `key`, at any depth.
    pub fn nested(&self, key: &str) -> impl Iterator<Item = &str> {
        let is_it = move |path: &str| path.rsplit('.').next() == Some(key);
        let found = self.0.iter().filter(move |(path, _)| is_it(path));
        found.map(|(_, value)| value.as_str())
    }
}

pub fn is_on(value: &str) -> bool {
    ["on", "true", "yes", "y"].contains(&value.trim().to_ascii_lowercase().as_str())
}
