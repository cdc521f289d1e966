//! QEMU's command line.

use std::ffi::OsString;

use anyhow::{Context, Result, bail, ensure};
use bellows_api::MIB;

use crate::options::{Options, is_on};
use crate::plan::{Control, OUTSIDE_PURCHASE, PAST_PROTECTION, PINNED, Plan, Word, parse_size};

const DEFAULT_MEMORY: u64 = 128 * MIB;
/// `-daemonize` forks, and the child forks again.
const DAEMON_FORKS: u32 = 2;
/// The starts of the names of devices, and of network and block drivers, that do their own DMA.
const DMA_DRIVERS: [&str; 9] = [
    "vfio-",
    "vhost-user",
    "vhost-vdpa",
    "vhost-scsi",
    "virtio-blk-v",
    "scsi-block",
    "scsi-generic",
    "x-pci-proxy",
    "pvrdma",
];
/// Whether a backend's id is also its name in a migration.
const CANONICAL_PATH: &str = "x-use-canonical-path-for-ramblock-id";

/// An option, with its value if it has one.
struct Flag {
    /// Where it is among the arguments.
    at: usize,
    name: String,
    text: String,
    options: Options,
}

/// Any word that does not start with a dash is taken for the value of the option before it. That is
/// wrong only for a disk's path after an option that has none, which is then never looked at.
fn flags(arguments: &[OsString]) -> Vec<Flag> {
    let words = arguments.iter().map(|word| word.to_string_lossy());
    let (mut words, mut flags) = (words.enumerate().peekable(), Vec::new());
    while let Some((at, word)) = words.next() {
        let Some(name) = word.strip_prefix("--").or(word.strip_prefix('-')) else {
            continue;
        };
        let name = if name == "M" { "machine" } else { name };
        let is_text = ["append", "name"].contains(&name);
        let value = words.next_if(|(_, next)| is_text || !next.starts_with('-'));
        let text = value.map(|(_, text)| text.into_owned()).unwrap_or_default();
        let implied = match name {
            "m" => "size",
            "name" => "guest",
            "object" => "qom-type",
            "device" | "blockdev" => "driver",
            _ => "type",
        };
        flags.push(Flag {
            at,
            name: name.to_owned(),
            options: Options::parse(&text, implied),
            text,
        });
    }
    flags
}

fn named<'a>(flags: &'a [Flag], name: &'a str) -> impl DoubleEndedIterator<Item = &'a Flag> {
    flags.iter().filter(move |flag| flag.name == name)
}

/// Options of one name add up, and the last word counts.
fn last<'a>(flags: &'a [Flag], name: &'a str, key: &str) -> Option<&'a str> {
    let mut flags = named(flags, name).rev();
    flags.find_map(|flag| flag.options.get(key))
}

pub fn is_probe(arguments: &[OsString]) -> bool {
    let flags = flags(arguments);
    let asks = |flag: &Flag| match flag.name.as_str() {
        "h" | "help" | "version" => true,
        "machine" | "cpu" | "accel" | "device" | "object" | "netdev" | "chardev" => {
            let Options(options) = &flag.options;
            let is_question = |word: &str| word == "help" || word == "?";
            is_question(&flag.text) || options.iter().any(|(key, _)| is_question(key))
        }
        _ => false,
    };
    flags.iter().any(asks) || last(&flags, "machine", "type") == Some("none")
}

/// Why an option cannot be allowed, if it cannot.
fn objection(flag: &Flag) -> Option<&'static str> {
    let options = &flag.options;
    let does_dma = |key| {
        let mut drivers = options.nested(key);
        drivers.any(|driver| DMA_DRIVERS.iter().any(|start| driver.starts_with(start)))
    };
    let kind = options.get("qom-type").unwrap_or_default();
    match flag.name.as_str() {
        "drive" | "blockdev" => {
            let own_driver = options.nested("driver").any(|it| it.starts_with("nvme"))
                || (options.get("file")).is_some_and(|path| path.starts_with("nvme:"));
            (own_driver || does_dma("driver")).then_some(PAST_PROTECTION)
        }
        "device" | "global" | "set" if turns_on_blobs(options) => Some(PINNED),
        "device" if does_dma("driver") => Some(PAST_PROTECTION),
        "netdev" | "nic" | "net" if does_dma("type") => Some(PAST_PROTECTION),
        "netdev" | "nic" | "net" => {
            let helped = options.get("type") == Some("bridge") || options.get("helper").is_some();
            (helped && !nix::unistd::geteuid().is_root())
                .then_some("needs a setuid helper, which a wrapped VMM cannot run; pass in a tap")
        }
        "incoming" if flag.text.starts_with("rdma:") => Some(PAST_PROTECTION),
        "mem-path" => Some("puts guest RAM in huge pages or in a file that others may map"),
        "mem-prealloc" => Some(PINNED),
        "overcommit" if options.get("mem-lock").is_some_and(|lock| lock != "off") => Some(PINNED),
        "m" if options.get("maxmem").is_some() => Some(OUTSIDE_PURCHASE),
        "machine" if options.0.iter().any(|(key, _)| key.starts_with("memory.")) => {
            Some("hides the size of the guest's memory; use -m")
        }
        "readconfig" => Some("hides options that have to be checked; spell them out"),
        "object" if kind.starts_with("sev") || kind.starts_with("tdx") => Some(PINNED),
        "object" if is_backend(flag) => match kind {
            _ if options.is_on("prealloc") => Some(PINNED),
            "memory-backend-ram" | "memory-backend-memfd" if !options.is_on("hugetlb") => None,
            _ => Some("puts guest RAM in huge pages or in a file that others may map"),
        },
        _ => None,
    }
}

/// With `blob`, virtio-gpu has the kernel pin whichever pages the guest names, through the RAM file.
fn turns_on_blobs(options: &Options) -> bool {
    options.nested("blob").any(is_on)
        || options.get("property") == Some("blob") && options.is_on("value")
}

fn asks_for_direct_io(flag: &&Flag) -> bool {
    let options = &flag.options;
    ["drive", "blockdev"].contains(&flag.name.as_str())
        && (options.nested("direct").any(is_on)
            || options.nested("aio").any(|aio| aio == "native")
            || matches!(options.get("cache"), Some("none" | "off" | "directsync")))
}

fn is_backend(flag: &Flag) -> bool {
    let kind = flag.options.get("qom-type").unwrap_or_default();
    flag.name == "object" && kind.starts_with("memory-backend-")
}

pub fn plan(arguments: &[OsString]) -> Result<Plan> {
    let flags = flags(arguments);
    for flag in &flags {
        if let Some(why) = objection(flag) {
            let option = format!("-{} {}", flag.name, flag.text);
            bail!("{} {why}", option.trim_end());
        }
    }
    let has = |name| named(&flags, name).next().is_some();
    ensure!(
        !has("daemonize")
            || !has("async-teardown") && last(&flags, "run-with", "async-teardown").is_none(),
        "with -daemonize and async-teardown together, there is no telling which process is the VMM"
    );
    let mut words: Vec<Word> = arguments.iter().map(Word::from).collect();
    let is_microvm = last(&flags, "machine", "type") == Some("microvm");
    let memory_bytes = take_over_ram(&flags, is_microvm, &mut words)?;

    let mut drivers = named(&flags, "device").filter_map(|flag| flag.options.get("driver"));
    if !drivers.any(|driver| driver.starts_with("virtio-balloon")) {
        let bus = if is_microvm { "device" } else { "pci" };
        let balloon = format!(
            "virtio-balloon-{bus},id=bellows-balloon,deflate-on-oom=on,free-page-reporting=on"
        );
        words.extend(["-device".into(), balloon.into()]);
    }
    let monitor = default_monitor(&flags).into_iter().flatten();
    words.extend(monitor.map(Word::from));
    words.extend([
        "-chardev".into(),
        Word::WithControl("socket,id=bellows-monitor,fd=".into()),
        "-mon".into(),
        "chardev=bellows-monitor,mode=control".into(),
    ]);
    Ok(Plan {
        memory_bytes,
        name: last(&flags, "name", "guest").map(str::to_owned),
        direct_io: (flags.iter().find(asks_for_direct_io))
            .map(|flag| format!("-{} {}", flag.name, flag.text)),
        forks: if has("daemonize") { DAEMON_FORKS } else { 0 },
        control: Control::Qmp,
        words,
    })
}

/// Puts our file behind the guest's RAM, under the name that it has in a migration, and returns
/// its size. The tracer makes the mapping a shared one.
fn take_over_ram(flags: &[Flag], is_microvm: bool, words: &mut Vec<Word>) -> Result<u64> {
    let backend = |id: &str, bytes, more: &str| {
        Word::WithRam(format!(
            "memory-backend-file,id={id},size={bytes},share=off{more},mem-path="
        ))
    };
    let plain_name = format!(",{CANONICAL_PATH}=off");
    let mut backends = flags.iter().filter(|flag| is_backend(flag));
    let Some(Flag { at, options, .. }) = backends.next() else {
        let size = last(flags, "m", "size").map(|size| parse_size(size, "M"));
        let bytes = size.transpose()?.unwrap_or(DEFAULT_MEMORY);
        let id = if is_microvm { "microvm.ram" } else { "pc.ram" };
        let machine = format!("memory-backend={id}");
        words.extend(["-object".into(), backend(id, bytes, &plain_name)]);
        words.extend(["-machine".into(), machine.into()]);
        return Ok(bytes);
    };
    ensure!(
        backends.next().is_none(),
        "there are several memory backends, and Bellows backs only one; drop the guest's NUMA \
         nodes and memory devices"
    );
    let id = options.get("id").context("the memory backend has no id")?;
    let users = [("machine", "memory-backend"), ("numa", "memdev")];
    ensure!(
        users
            .map(|(name, key)| last(flags, name, key))
            .contains(&Some(id)),
        "the memory backend {id:?} is not the guest's RAM, so it {OUTSIDE_PURCHASE}"
    );
    // Old machine types name a file's RAM differently, and a memfd's in the same way.
    let mut more = match options.get("qom-type") {
        Some("memory-backend-ram") if options.get(CANONICAL_PATH).is_none() => plain_name,
        _ => String::new(),
    };
    for (key, value) in &options.0 {
        if ["host-nodes", "policy", CANONICAL_PATH].contains(&key.as_str()) {
            more += &format!(",{key}={}", value.replace(',', ",,"));
        }
    }
    let size = options.get("size");
    let bytes = parse_size(size.context("the memory backend has no size")?, "B")?;
    words[at + 1] = backend(&id.replace(',', ",,"), bytes, &more);
    Ok(bytes)
}

/// The monitor that QEMU would have added by itself, which it leaves out once it has ours.
fn default_monitor(flags: &[Flag]) -> Option<[&'static str; 2]> {
    let has = |name| named(flags, name).next().is_some();
    let shares_a_port = ["serial", "parallel"]
        .into_iter()
        .any(|port| named(flags, port).any(|flag| flag.text.starts_with("mon:")));
    let replaced = ["nodefaults", "monitor", "mon", "qmp", "qmp-pretty"];
    if replaced.into_iter().any(has) || shares_a_port {
        return None;
    }
    let mut drivers = named(flags, "device").filter_map(|flag| flag.options.get("driver"));
    let has_serial = has("serial") || drivers.any(|driver| driver == "isa-serial");
    Some(match (has("nographic"), has_serial) {
        (true, false) => ["-serial", "mon:stdio"],
        (true, true) => ["-monitor", "stdio"],
        (false, _) => ["-monitor", "vc:80Cx24C"],
    })
}
