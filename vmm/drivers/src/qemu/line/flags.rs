//! QEMU's options in the order in which it reads them, from its arguments and its files.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::Value;

use super::config::Config;
use crate::findings::Findings;
use crate::options::Options;

/// The options that take no value, in any QEMU since 7.2.
const BARE: &str = "h help version S s async-teardown audio-help daemonize enable-kvm \
    enable-sync-profile full-screen jitdump mem-prealloc no-acpi no-fd-bootchk no-hpet no-reboot \
    no-shutdown no-user-config nodefaults nographic old-param only-migratable perfmap portrait \
    preconfig semihosting singlestep snapshot usb win2k-hack xen-attach xen-domid-restrict";
/// The options whose value is a name, a path or other text that may start with a dash. Any other
/// option, even one that is not known here, takes the next word only if that has none.
const TEXTUAL: &str = "D L append bios cdrom chroot dtb dump-vmstate fda fdb fw_cfg hda hdb hdc \
    hdd initrd kernel loadvm mem-path mtdblock name option-rom pflash pidfile plugin qtest-log \
    readconfig runas sd shim trace";
/// The options whose value is the path of a disk.
const DISKS: &str = "cdrom fda fdb hda hdb hdc hdd mtdblock pflash sd";
const TAKE_JSON: &str = "blockdev device incoming netdev object";
const MAX_JSON_PARTS: usize = 256;

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

/// Where an option was given.
#[derive(Clone)]
pub enum Place {
    /// The index of its name among the arguments.
    Argument(usize),
    /// In one of [`Flags::configs`].
    Section { config: usize, lines: Range<usize> },
}

/// An option, with its value if it has one.
pub struct Flag {
    pub place: Place,
    /// Its usual name on the command line. Any disk but a `blockdev` is a `drive`.
    pub name: String,
    pub value: OsString,
    pub options: Options,
    pub json: Option<Value>,
    shown: String,
}

impl fmt::Display for Flag {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.shown)
    }
}

impl Flag {
    fn new(at: usize, given: &str, value: &OsStr, findings: &mut Findings) -> Self {
        let shown = match given {
            "" => value.display().to_string(),
            _ => format!("-{given} {}", value.display()).trim_end().into(),
        };
        let (mut options, mut json) = (Options::default(), None);
        let mut name = if given == "M" { "machine" } else { given };
        let text = value.as_bytes();
        if name.is_empty() || is_among(DISKS, name) {
            name = "drive";
            options.push("file", text);
        } else if text.starts_with(b"{") && is_among(TAKE_JSON, name) {
            match parse_json(&value.to_string_lossy()) {
                Ok(value) => options.flatten("", json.insert(value)),
                Err(error) => findings.refuse(
                    &shown,
                    format!("cannot be read as JSON: {error}"),
                    "correct it",
                ),
            }
        } else if name == "global" {
            options = parse_global(text);
        } else {
            options = Options::parse(text, implied_key(name));
        }
        Self {
            place: Place::Argument(at),
            name: name.to_owned(),
            value: value.to_owned(),
            options,
            json,
            shown,
        }
    }

    /// The value of a key, or nothing.
    pub fn text(&self, key: &str) -> &str {
        self.options.get(key).unwrap_or_default()
    }

    pub fn is_argument(&self) -> bool {
        matches!(self.place, Place::Argument(_))
    }
}

/// QEMU's JSON may have single quotes. The parser has no limit of its own on its recursion.
fn parse_json(text: &str) -> Result<Value> {
    let parts = text.matches(['{', '[']).count();
    ensure!(
        parts <= MAX_JSON_PARTS,
        "it has over {MAX_JSON_PARTS} brackets"
    );
    Ok(json5::from_str(text)?)
}

fn implied_key(name: &str) -> Option<&'static str> {
    Some(match name {
        "m" => "size",
        "name" => "guest",
        "accel" => "accel",
        "object" => "qom-type",
        "chardev" => "backend",
        "device" | "blockdev" => "driver",
        "machine" | "netdev" | "nic" | "net" | "numa" => "type",
        _ => return None,
    })
}

/// It is `driver.property=value`, or those three as keys.
fn parse_global(text: &[u8]) -> Options {
    let lossy = String::from_utf8_lossy(text);
    let short = lossy.split_once('=').and_then(|(path, value)| {
        let (driver, property) = path.split_once('.')?;
        Some([("driver", driver), ("property", property), ("value", value)])
    });
    let Some(pairs) = short else {
        return Options::parse(text, None);
    };
    let mut options = Options::default();
    for (key, value) in pairs {
        options.push(key, value.as_bytes());
    }
    options
}

pub struct Flags {
    pub all: Vec<Flag>,
    /// The lines of each file, and the index of its `-readconfig` among the arguments.
    pub configs: Vec<(usize, Vec<Vec<u8>>)>,
    /// Whether the last argument is an option that may lack its value. That is for QEMU to judge.
    pub ends_open: bool,
}

impl Flags {
    /// The arguments alone. No file is opened.
    pub fn of_arguments(arguments: &[OsString], findings: &mut Findings) -> Self {
        let (mut words, mut all) = (arguments.iter().enumerate().peekable(), Vec::new());
        let mut ends_open = false;
        while let Some((at, word)) = words.next() {
            let text = word.to_string_lossy();
            let Some(name) = text.strip_prefix("--").or(text.strip_prefix('-')) else {
                all.push(Flag::new(at, "", word, findings));
                continue;
            };
            let is_bare = is_among(BARE, name);
            if !is_bare && words.peek().is_none() {
                ends_open = true;
                break;
            }
            let is_value = |next: &OsStr| {
                !is_bare && (is_among(TEXTUAL, name) || !next.as_bytes().starts_with(b"-"))
            };
            let value = words.next_if(|(_, next)| is_value(next));
            let value = value.map_or(OsStr::new(""), |(_, value)| value);
            all.push(Flag::new(at, name, value, findings));
        }
        Self {
            all,
            configs: Vec::new(),
            ends_open,
        }
    }

    /// The arguments and their files, with `-set` and `-global` applied.
    pub fn read(arguments: &[OsString], findings: &mut Findings) -> Self {
        let mut flags = Self::of_arguments(arguments, findings);
        for flag in std::mem::take(&mut flags.all) {
            match (flag.name.as_str(), &flag.place) {
                ("readconfig", &Place::Argument(at)) => {
                    flags.include(at, Config::read(Path::new(&flag.value), findings));
                }
                ("set", _) => flags.set(&flag),
                _ => flags.all.push(flag),
            }
        }
        flags.apply_globals();
        flags.open_json_paths();
        flags
    }

    fn include(&mut self, at: usize, config: Config) {
        let index = self.configs.len();
        self.configs.push((at, config.lines));
        self.all.extend(config.sections.into_iter().map(|section| {
            let is_memory = section.group == "memory";
            Flag {
                place: Place::Section {
                    config: index,
                    lines: section.lines,
                },
                name: if is_memory { "m".into() } else { section.group },
                value: OsString::new(),
                options: section.options,
                json: None,
                shown: section.shown,
            }
        }));
    }

    /// `-set group.id.key=value` adds to an earlier option.
    fn set(&mut self, setting: &Flag) {
        let mut sides = setting.value.as_bytes().splitn(2, |&byte| byte == b'=');
        let path = String::from_utf8_lossy(sides.next().unwrap_or_default());
        let path: Vec<_> = path.splitn(3, '.').collect();
        if let (&[group, id, key], Some(value)) = (&path[..], sides.next())
            && let Some(flag) =
                (self.all.iter_mut()).find(|flag| flag.name == group && flag.text("id") == id)
        {
            flag.options.push(key, value);
            flag.shown += &format!(" with {setting}");
        }
    }

    /// `-global` gives a property to each device of a driver that does not set it.
    fn apply_globals(&mut self) {
        let globals = self.named("global").rev();
        let globals: Vec<_> = globals
            .map(|flag| ["driver", "property", "value"].map(|key| flag.text(key).to_owned()))
            .collect();
        for device in self.all.iter_mut().filter(|flag| flag.name == "device") {
            for [driver, property, value] in &globals {
                if device.text("driver") == driver && device.options.get(property).is_none() {
                    device.options.push(property, value.as_bytes());
                }
            }
        }
    }

    /// A disk's path may be `json:` and more options.
    fn open_json_paths(&mut self) {
        for flag in self.all.iter_mut().filter(|flag| flag.name == "drive") {
            let json = flag.text("file").strip_prefix("json:");
            if let Some(value) = json.and_then(|json| parse_json(json).ok()) {
                flag.options.flatten("file", &value);
            }
        }
    }

    pub fn named<'a>(&'a self, name: &'a str) -> impl DoubleEndedIterator<Item = &'a Flag> {
        self.all.iter().filter(move |flag| flag.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.named(name).next().is_some()
    }

    /// The devices whose driver's name starts so.
    pub fn devices<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a Flag> {
        (self.named("device")).filter(move |flag| flag.text("driver").starts_with(start))
    }

    /// Options of one name add up, and the last word counts. This is that word and its option.
    pub fn last<'a>(&'a self, name: &'a str, key: &str) -> Option<(&'a Flag, &'a str)> {
        // A machine's keys may have underscores for dashes.
        let is_it = |(given, _): &(&str, &str)| given.replace('_', "-") == key;
        let mut flags = self.named(name).rev();
        flags.find_map(|flag| Some((flag, flag.options.pairs().rfind(is_it)?.1)))
    }

    /// The machine's type, or nothing for the default one.
    pub fn machine(&self) -> &str {
        self.last("machine", "type").map_or("", |(_, name)| name)
    }
}
