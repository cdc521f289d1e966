//! Cloud Hypervisor's command line.

use std::ffi::OsString;
use std::path::PathBuf;

use bellows_api::{MIB, Size};
use nix::sys::socket::{UnixAddr, getsockname};

use crate::findings::{
    DIRECT_IO, FOREIGN_BACK_END, Findings, HUGE_PAGES, NO_DEFLATE, OUTSIDE_PURCHASE,
    PAST_PROTECTION, PINNED,
};
use crate::options::Options;
use crate::plan::{Control, Inherited, Plan, Word};

const DEFAULT_MEMORY: u64 = 512 * MIB;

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
        "fs" => (FOREIGN_BACK_END, "use --disk, or QEMU for virtio-fs"),
        "generic-vhost-user" => (FOREIGN_BACK_END, "use --disk or --net"),
        "disk" | "net" if is_on("vhost_user") => (FOREIGN_BACK_END, "use a file or a tap"),
        "platform" if is_on("tdx") || is_on("sev_snp") => {
            (PINNED, "run a confidential guest without Bellows")
        }
        "memory-zone" => (
            "lays out RAM, which Bellows backs as one piece",
            "use --memory",
        ),
        "restore" => (
            "takes the guest's RAM from the snapshot's own configuration",
            "restore it without Bellows",
        ),
        "tpm" => (
            "has to pass descriptors, which could hand out the guest's RAM too",
            "remove it, or use QEMU",
        ),
        "memory" => {
            let can_grow = options.get("hotplug_size").is_some();
            let reasons = [
                is_on("hugepages").then_some((HUGE_PAGES, "remove hugepages")),
                is_on("prefault").then_some((PINNED, "remove prefault")),
                can_grow.then_some((OUTSIDE_PURCHASE, "remove hotplug_size, or use QEMU")),
            ];
            return reasons.into_iter().flatten().collect();
        }
        _ => return Vec::new(),
    };
    vec![reason]
}

/// The plan is of use only if `findings` gains no objection.
pub fn plan(arguments: &[OsString], agent: bool, findings: &mut Findings) -> Plan {
    let (mut words, mut names) = (Vec::new(), Vec::<String>::new());
    let (mut memory_bytes, mut control) = (DEFAULT_MEMORY, Control::NewApi);
    let (mut direct_io, mut deflates) = (None, false);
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
        if name != "memory" {
            words.push(Word::from(argument));
        }
        let is_value = |next: &OsString| !next.as_encoded_bytes().starts_with(b"-");
        if value.is_empty() && arguments.get(at + 1).is_some_and(is_value) {
            continue;
        }
        let options = Options::parse(value.as_bytes(), Some("path"));
        let shown = format!("--{name} {value}");
        let shown = shown.trim_end();
        for (why, fix) in objections(name, &options) {
            findings.refuse(shown, why, fix);
        }
        match (name, options.get("size")) {
            ("disk", _) if options.is_on("direct") => {
                direct_io.get_or_insert_with(|| shown.to_owned());
                findings.note(format_args!("{shown} {DIRECT_IO}"));
            }
            ("balloon", _) => deflates = options.is_on("deflate_on_oom"),
            ("memory", Some(size)) => match parse_size(size) {
                Some(bytes) if bytes.is_multiple_of(MIB) => memory_bytes = bytes,
                _ => findings.refuse(
                    shown,
                    "is not a whole number of MiB",
                    "write one such as 512M",
                ),
            },
            ("api-socket", _) if !value.is_empty() => match api_path(value, &options) {
                Some(path) => control = Control::ApiAt(path),
                None => findings.refuse(
                    shown,
                    "has no path by which to reach the balloon",
                    "use path=",
                ),
            },
            _ => {}
        }
    }
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    if !has("kernel") && !has("firmware") && !has("restore") {
        let why = "would come through the API with RAM of its own";
        findings.refuse(
            "a VM with no --kernel or --firmware",
            why,
            "describe it on the command line",
        );
    }
    if agent {
        findings.refuse("--agent", "works only with QEMU", "leave it out");
    }
    let zone = format!("id=ram,size={memory_bytes},shared=on,file=");
    words.extend([
        "--memory".into(),
        "size=0,thp=off".into(),
        "--memory-zone".into(),
        Word::path(&zone, Inherited::Ram, ""),
    ]);
    findings.change(format_args!(
        "the guest's RAM ({}) becomes a memory zone, which Bellows pages",
        Size(memory_bytes)
    ));
    if !has("balloon") {
        let balloon = "size=0,deflate_on_oom=on,free_page_reporting=on";
        words.extend(["--balloon".into(), balloon.into()]);
        findings.change("a balloon is added");
    } else if !deflates {
        findings.note(format_args!(
            "--balloon lacks deflate_on_oom=on: {NO_DEFLATE}"
        ));
    }
    if control == Control::NewApi {
        words.extend([
            "--api-socket".into(),
            Word::number("fd=", Inherited::Control),
        ]);
        findings.change("an API socket is added for Bellows");
    }
    Plan {
        memory_bytes,
        ram_bytes: memory_bytes,
        backed_bytes: memory_bytes,
        maps_more: false,
        virtio_fs: Vec::new(),
        agent: false,
        name: None,
        direct_io,
        forks: 0,
        control,
        words,
        configs: Vec::new(),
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
