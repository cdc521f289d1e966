//! The new command line and configuration files, as changes to the user's.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::flags::{Flag, Flags, Place};
use crate::plan::{Inherited, Word};

/// An option's keys and values.
pub type Pairs = Vec<(String, String)>;

/// What stands in the place of each of the user's words or lines.
type Slots = Vec<Vec<Word>>;

pub struct Edits {
    arguments: Slots,
    added: Vec<Word>,
    /// An option that stays last, since it would take one of ours for its value.
    last: Vec<Word>,
    /// Each file, and the index of its `-readconfig`.
    configs: Vec<(usize, Slots)>,
}

impl Edits {
    /// QEMU reads a copy of each file, even of one that is not changed: the original may have been
    /// a pipe, or may no longer be what was checked.
    pub fn new(arguments: &[OsString], flags: &Flags) -> Self {
        let mut arguments: Slots = arguments.iter().map(|word| vec![word.into()]).collect();
        let mut configs = Vec::new();
        for (at, lines) in &flags.configs {
            arguments[at + 1] = vec![Word::path("", Inherited::Config(configs.len()), "")];
            let slot = |line: &Vec<u8>| vec![OsString::from_vec(line.clone()).into()];
            configs.push((*at, lines.iter().map(slot).collect()));
        }
        let last = arguments.pop_if(|_| flags.ends_open).unwrap_or_default();
        Self {
            last,
            arguments,
            added: Vec::new(),
            configs,
        }
    }

    /// Adds an option at the end.
    pub fn add(&mut self, name: &str, value: impl Into<Word>) {
        self.added.extend([name.into(), value.into()]);
    }

    /// Adds an option that QEMU reads before `flag`.
    pub fn add_before(&mut self, flag: &Flag, name: &str, value: Word) {
        let at = match flag.place {
            Place::Argument(at) => at,
            Place::Section { config, .. } => self.configs[config].0,
        };
        self.arguments[at].splice(..0, [name.into(), value]);
    }

    /// Drops an option of the command line, and its value.
    pub fn remove(&mut self, flag: &Flag) {
        if let Place::Argument(at) = flag.place {
            let slots = self.arguments.iter_mut().skip(at).take(2);
            slots.for_each(|slot| drop(slot.pop()));
        }
    }

    /// Puts another object in the place of `flag`.
    pub fn replace_object(&mut self, flag: &Flag, object: &Object) {
        match &flag.place {
            Place::Argument(at) => self.arguments[at + 1] = vec![object.argument()],
            Place::Section { config, lines } => {
                let slots = &mut self.configs[*config].1[lines.clone()];
                slots.fill(Vec::new());
                slots[0] = vec![object.section()];
            }
        }
    }

    /// Sets properties of a device, to values that need no quoting. QEMU takes the last of a key.
    pub fn amend(&mut self, flag: &Flag, pairs: &[(&str, &str)]) {
        match (&flag.place, flag.json.clone()) {
            (Place::Argument(at), Some(mut json)) => {
                (pairs.iter()).for_each(|&(key, value)| json[key] = value.into());
                self.arguments[at + 1] = vec![json.to_string().into()];
            }
            (Place::Argument(at), None) => {
                let mut text = flag.value.clone().into_vec();
                // An odd number of commas ends in a separator, which a second would make a comma.
                if text.iter().rev().take_while(|&&byte| byte == b',').count() % 2 == 1 {
                    text.pop();
                }
                for (key, value) in pairs {
                    text.extend(format!(",{key}={value}").bytes());
                }
                self.arguments[at + 1] = vec![OsString::from_vec(text).into()];
            }
            (Place::Section { config, lines }, _) => {
                let line = |(key, value): &(_, _)| format!("\n{key} = \"{value}\"\n").into();
                self.configs[*config].1[lines.end - 1].extend(pairs.iter().map(line));
            }
        }
    }

    /// The arguments, and the contents of each file.
    pub fn finish(self) -> (Vec<Word>, Vec<Vec<Word>>) {
        let configs = self.configs.iter().map(|(_, slots)| slots.concat());
        let words = self.arguments.into_iter().flatten().chain(self.added);
        (words.chain(self.last).collect(), configs.collect())
    }
}

/// A memory backend to write.
pub struct Object {
    /// Whether it is the RAM file. Otherwise it is a memfd.
    pub is_ram_file: bool,
    pub pairs: Pairs,
}

impl Object {
    pub fn argument(&self) -> Word {
        let spell = |(key, value): &(_, String)| format!(",{key}={}", value.replace(',', ",,"));
        let keys: String = self.pairs.iter().map(spell).collect();
        match self.is_ram_file {
            true => {
                let start = format!("memory-backend-file{keys},mem-path=");
                Word::path(&start, Inherited::Ram, "")
            }
            false => format!("memory-backend-memfd{keys}").into(),
        }
    }

    fn section(&self) -> Word {
        let spell = |(key, value): &(_, _)| format!("{key} = \"{value}\"\n");
        let keys: String = self.pairs.iter().map(spell).collect();
        let start = |kind| format!("[object]\nqom-type = \"memory-backend-{kind}\"\n{keys}");
        match self.is_ram_file {
            true => Word::path(&(start("file") + "mem-path = \""), Inherited::Ram, "\"\n"),
            false => start("memfd").into(),
        }
    }
}
