//! Cloud Hypervisor's command line.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::MIB;
use nix::sys::socket::{UnixAddr, getsockname};

use crate::options::Options;
use crate::plan::{Control, OUTSIDE_PURCHASE, PAST_PROTECTION, PINNED, Plan, Word, parse_size};

const DEFAULT_MEMORY: u64 = 512 * MIB;

pub fn is_probe(arguments: &[OsString]) -> bool {
    let questions = ["-h", "--help", "-V", "--version"];
    let asks = |word: &OsString| questions.iter().any(|question| word == question);
    arguments.iter().any(asks)
}

/// Why one value of an option cannot be allowed, if it cannot.
fn objection(name: &str, options: &Options) -> Option<&'static str> {
    let any_on = |keys: &[&str]| keys.iter().any(|key| options.is_on(key));
    match name {
        "device" | "user-device" | "vdpa" | "fs" | "generic-vhost-user" => Some(PAST_PROTECTION),
        "disk" | "net" if options.is_on("vhost_user") => Some(PAST_PROTECTION),
        "memory" if any_on(&["hugepages", "prefault"]) => Some(PINNED),
        "memory" if options.get("hotplug_size").is_some() => Some(OUTSIDE_PURCHASE),
        "platform" if any_on(&["tdx", "sev_snp"]) => Some(PINNED),
        "memory-zone" => Some("lays out RAM, which Bellows backs as one piece; use --memory"),
        "restore" => Some("takes the guest's RAM from the snapshot's own configuration"),
        "tpm" => Some("has to pass descriptors, which could hand out the guest's RAM too"),
        _ => None,
    }
}

pub fn plan(arguments: &[OsString]) -> Result<Plan> {
    let (mut words, mut names) = (Vec::new(), Vec::<String>::new());
    let (mut memory_bytes, mut control) = (DEFAULT_MEMORY, Control::NewApi);
    let mut direct_io = None;
    for argument in arguments {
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
        let options = Options::parse(value, "path");
        if let Some(why) = objection(name, &options) {
            bail!("{} {why}", format!("--{name} {value}").trim_end());
        }
        if name == "disk" && options.is_on("direct") {
            direct_io.get_or_insert_with(|| format!("--disk {value}"));
        }
        if name != "memory" {
            words.push(Word::from(argument));
        } else if let Some(size) = options.get("size") {
            memory_bytes = parse_size(size, "B")?;
        }
        if name == "api-socket" && !value.is_empty() {
            control = Control::ApiAt(api_path(value, &options)?);
        }
    }
    let has = |wanted: &str| names.iter().any(|name| name == wanted);
    ensure!(
        has("kernel") || has("firmware"),
        "with no --kernel or --firmware, the VM would come through the API with RAM of its own"
    );
    words.extend([
        "--memory".into(),
        "size=0,thp=off".into(),
        "--memory-zone".into(),
        Word::WithRam(format!("id=ram,size={memory_bytes},shared=on,file=")),
    ]);
    if !has("balloon") {
        let balloon = "size=0,deflate_on_oom=on,free_page_reporting=on";
        words.extend(["--balloon".into(), balloon.into()]);
    }
    if control == Control::NewApi {
        words.extend(["--api-socket".into(), Word::WithControl("fd=".into())]);
    }
    Ok(Plan {
        memory_bytes,
        name: None,
        direct_io,
        forks: 0,
        control,
        words,
    })
}

fn api_path(value: &str, options: &Options) -> Result<PathBuf> {
    let Some(fd) = options.get("fd") else {
        return Ok(options.get("path").unwrap_or(value).into());
    };
    let address = fd
        .parse()
        .ok()
        .and_then(|fd| getsockname::<UnixAddr>(fd).ok());
    let path = address.and_then(|address| address.path().map(PathBuf::from));
    path.with_context(|| format!("--api-socket {value} has no path by which to reach the balloon"))
}
