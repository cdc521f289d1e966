//! Cloud Hypervisor's command line.
//!
//! Its RAM is at most made shared. Each piece becomes a
//! bank as it is mapped, so no snapshot and no migration names a file of Bellows'.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use bellows_api::{MIB, Size};
use bellows_policy::PAGE_BYTES;
use nix::sys::socket::{UnixAddr, getsockname};
use serde_json::Value;

use super::sharing::{CANNOT_SHARE, shared};
use crate::findings::{
    DIRECT_IO, FOREIGN_BACK_END, Findings, HUGE_PAGES, NO_DEFLATE, PAST_PROTECTION, PINNED,
};
use crate::options::Options;
use crate::plan::{Control, Inherited, Plan, Word};

const DEFAULT_MEMORY: u64 = 512 * MIB;
/// The lists and objects of a snapshot's configuration, each with the option that it stands for.
const SAVED: [(&str, &str); 11] = [
    ("/memory", "memory"),
    ("/memory/zones", "memory-zone"),
    ("/balloon", "balloon"),
    ("/disks", "disk"),
    ("/net", "net"),
    ("/fs", "fs"),
    ("/devices", "device"),
    ("/user_devices", "user-device"),
    ("/vdpa", "vdpa"),
    ("/generic_vhost_user", "generic-vhost-user"),
    ("/platform", "platform"),
];

pub fn is_probe(arguments: &[OsString]) -> bool {
    let questions = ["-h", "--help", "-V", "--version"];
    let asks = |word: &OsString| questions.iter().any(|question| word == question);
    arguments.iter().any(asks)
}

/// Each reason why one value of an option cannot be allowed, with its fix.
fn objections(name: &str, options: &Options) -> Vec<(&'static str, &'static str)> {
    let is_on = |key| options.is_on(key);
    let reason = match name {
        "device" | "user-device" | "vdpa" => (PAST_PROTECTION, "use --disk or --net"),
        "generic-vhost-user" => (FOREIGN_BACK_END, "use --disk, --net or --fs"),
        "disk" | "net" if is_on("vhost_user") => (FOREIGN_BACK_END, "use a file or a tap"),
        "platform" if is_on("tdx") || is_on("sev_snp") => {
            (PINNED, "run a confidential guest without Bellows")
        }
        "memory" | "memory-zone" | "restore" => {
            let has_file = options.get("file").is_some_and(|file| file != "null");
            let mode = options.get("memory_restore_mode");
            let reasons = [
                is_on("hugepages").then_some((HUGE_PAGES, "remove hugepages")),
                is_on("prefault").then_some((PINNED, "remove prefault")),
                has_file.then_some((
                    "puts guest RAM in a file that others may map",
                    "remove file",
                )),
                (mode.is_some_and(|mode| !mode.eq_ignore_ascii_case("copy"))).then_some((
                    "would serve the guest's faults in the pager's place",
                    "remove memory_restore_mode",
                )),
            ];
            return reasons.into_iter().flatten().collect();
        }
        _ => return Vec::new(),
    };
    vec![reason]
}

/// What the options of a line, or of its snapshot, add up to.
#[derive(Default)]
struct Machine {
    memory_bytes: Option<u64>,
    direct_io: Option<String>,
    deflates: Option<bool>,
    virtio_fs: Vec<String>,
    api_path: Option<PathBuf>,
}

impl Machine {
    fn take(&mut self, name: &str, shown: &str, options: &Options, findings: &mut Findings) {
        for (why, fix) in objections(name, options) {
            findings.refuse(shown, why, fix);
        }
        match name {
            "disk" if options.is_on("direct") => {
                self.direct_io.get_or_insert_with(|| shown.to_owned());
                findings.note(format_args!("{shown} {DIRECT_IO}"));
            }
            "balloon" => self.deflates = Some(options.is_on("deflate_on_oom")),
            "fs" => self.virtio_fs.push(format!(
                "--fs tag={}",
                options.get("tag").unwrap_or_default()
            )),
            "memory" | "memory-zone" => {
                match options.get("size").map_or(Some(DEFAULT_MEMORY), parse_size) {
                    Some(bytes) => {
                        self.memory_bytes =
                            Some(bytes.saturating_add(self.memory_bytes.unwrap_or(0)))
                    }
                    None => findings.refuse(
                        shown,
                        "has no size that Bellows can read",
                        "write one such as 512M",
                    ),
                }
            }
            "restore" => {
                let url = options.get("source_url").unwrap_or_default();
                let folder = Path::new(url.trim_matches('"').trim_start_matches("file://"));
                if let Err(error) = self.take_snapshot(&folder.join("config.json"), findings) {
                    findings.refuse(
                        shown,
                        format_args!("names no snapshot: {error:#}"),
                        "correct source_url",
                    );
                }
            }
            _ => {}
        }
    }

    fn take_snapshot(&mut self, path: &Path, findings: &mut Findings) -> Result<()> {
        let read = || Ok::<Value, anyhow::Error>(serde_json::from_slice(&std::fs::read(path)?)?);
        let config = read().with_context(|| format!("cannot read {path:?}"))?;
        for (pointer, name) in SAVED {
            let found = config.pointer(pointer).filter(|it| !it.is_null());
            for item in found.into_iter().flat_map(|it| {
                it.as_array()
                    .map_or(std::slice::from_ref(it), Vec::as_slice)
            }) {
                let mut options = Options::default();
                options.flatten("", item);
                self.take(name, &format!("the {name} in {path:?}"), &options, findings);
                if name.starts_with("memory") && item["size"] != 0 && item["shared"] != true {
                    findings.note(format_args!(
                        "the {name} in {path:?} is not shared, so the balloon frees only pages that are out of RAM; set its \"shared\" to true"
                    ));
                }
            }
        }
        Ok(())
    }
}

/// The plan is of use only if `findings` gains no objection.
pub fn plan(arguments: &[OsString], can_share: bool, agent: bool, findings: &mut Findings) -> Plan {
    let (mut words, mut names) = (Vec::new(), Vec::<String>::new());
    let mut machine = Machine::default();
    for (at, argument) in arguments.iter().enumerate() {
        let word = argument.to_string_lossy();
        // An option's values follow its equals sign, or are the words up to the next option.
        let value = match word.strip_prefix('-') {
            Some(option) => {
                let (name, value) = option.split_once('=').unwrap_or((option, ""));
                names.push(name.trim_start_matches('-').to_owned());
                value
            }
            None => &word,
        };
        let name = names.last().map_or("", String::as_str);
        words.push(match name {
            "memory" | "memory-zone" if can_share && !value.is_empty() => {
                format!("{}{}", &word[..word.len() - value.len()], shared(value)).into()
            }
            _ => Word::from(argument),
        });
        let is_value = |next: &OsString| !next.as_encoded_bytes().starts_with(b"-");
        if value.is_empty() && arguments.get(at + 1).is_some_and(is_value) {
            continue;
        }
        let options = Options::parse(value.as_bytes(), Some("path"));
        let shown = format!("--{name} {value}");
        machine.take(name, shown.trim_end(), &options, findings);
        if name == "api-socket" && !value.is_empty() {
            machine.api_path = api_path(value, &options);
            if machine.api_path.is_none() {
                findings.refuse(
                    shown,
                    "has no path by which to reach the balloon",
                    "use path=",
                );
            }
        }
    }
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if agent {
        findings.refuse("--agent", "works only with QEMU", "leave it out");
    }
    findings.change("each piece of the guest's RAM becomes a file, which Bellows pages");
    if has("kernel") || has("firmware") {
        if !has("memory") {
            machine.memory_bytes.get_or_insert(DEFAULT_MEMORY);
        }
        if !can_share {
            findings.note(CANNOT_SHARE);
        } else if !has("memory") {
            words.extend([
                "--memory".into(),
                shared(&format!("size={DEFAULT_MEMORY}")).into(),
            ]);
        }
        if machine.deflates.is_none() {
            let balloon = "size=0,deflate_on_oom=on,free_page_reporting=on";
            words.extend(["--balloon".into(), balloon.into()]);
            findings.change("a balloon is added");
        }
    } else if !has("restore") {
        findings.note("a VM that comes through the API has only the balloon that it is given there; give it one with deflate_on_oom, and shared memory");
    }
    if machine.deflates == Some(false) {
        findings.note(format_args!(
            "--balloon lacks deflate_on_oom=on: {NO_DEFLATE}"
        ));
    }
    let control = machine.api_path.map_or(Control::NewApi, Control::ApiAt);
    if control == Control::NewApi {
        words.extend([
            "--api-socket".into(),
            Word::number("fd=", Inherited::Control),
        ]);
        findings.change("an API socket is added for Bellows");
    }
    Plan {
        // The first bank must never be unmapped, and each reboot unmaps all of the guest's.
        ram_bytes: PAGE_BYTES,
        maps_more: true,
        virtio_fs: machine.virtio_fs,
        direct_io: machine.direct_io,
        ..Plan::new(machine.memory_bytes, control, words)
    }
}

/// One with no unit is in bytes.
fn parse_size(text: &str) -> Option<u64> {
    (text.parse().ok()).or_else(|| text.parse().ok().map(|Size(bytes)| bytes))
}

fn api_path(value: &str, options: &Options) -> Option<PathBuf> {
    let Some(fd) = options.get("fd") else {
        return Some(options.get("path").unwrap_or(value).into());
    };
    let address = getsockname::<UnixAddr>(fd.parse().ok()?).ok()?;
    address.path().map(PathBuf::from)
}
