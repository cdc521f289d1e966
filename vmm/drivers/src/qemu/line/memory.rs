//! Puts Bellows' memory behind each of the guest's writable backends.

use std::path::Path;

use bellows_api::{MIB, Size};

use super::edits::{Edits, Object, Pairs};
use super::flags::{Flag, Flags};
use super::mem_path::{self, PERSISTENT, USE_RAM};
use super::size;
use crate::findings::{Findings, HUGE_PAGES, OUTSIDE_PURCHASE, PINNED};
use crate::options::is_on;
use crate::qemu::alignment;

const DEFAULT_MEMORY: u64 = 128 * MIB;
/// QEMU rounds `-m` up to this.
const MEMORY_STEP: u64 = 8192;
const PAGE_BYTES: u64 = 4096;
const ANCHOR: &str = "bellows-anchor";
/// Whether a backend is named by its path in a migration, and not by its id.
const CANONICAL_PATH: &str = "x-use-canonical-path-for-ramblock-id";
/// The keys that are written anew, or that describe the file which a backend no longer has.
const REPLACED_KEYS: &str = "qom-type id size share mem-path offset discard-data pmem readonly \
    rom hugetlb hugetlbsize seal prealloc prealloc-threads prealloc-context";

/// The sizes of [`crate::Plan`].
pub struct Layout {
    pub memory_bytes: u64,
    pub ram_bytes: u64,
    pub backed_bytes: u64,
    /// Whether there is a second writable backend, or room to plug one.
    pub has_more: bool,
}

/// A writable memory backend.
struct Backend<'a> {
    flag: &'a Flag,
    id: &'a str,
    /// What follows `memory-backend-`.
    kind: &'a str,
    bytes: u64,
}

/// Whether a link to an object leads to this id. It may be the object's path.
fn leads_to(link: &str, id: &str) -> bool {
    link.rsplit('/').next() == Some(id)
}

/// Reads a size and rounds it up. One that cannot be read is refused.
fn rounded(flag: &Flag, text: &str, bytes: Option<u64>, step: u64, findings: &mut Findings) -> u64 {
    let bytes = bytes.and_then(|bytes| bytes.checked_next_multiple_of(step));
    bytes.unwrap_or_else(|| {
        let why = format!("has the size {text:?}, which QEMU cannot read");
        findings.refuse(flag, why, "write one such as 512M or 1.5G");
        DEFAULT_MEMORY
    })
}

/// The size that `-m` or the machine asks for. `-m` wins wherever it stands, unless it is zero.
fn asked_size(flags: &Flags, findings: &mut Findings) -> u64 {
    let by_m = (flags.last("m", "size")).map(|(flag, text)| (flag, text, size::of_memory(text)));
    let by_machine = flags.last("machine", "memory.size");
    let by_machine = by_machine.map(|(flag, text)| (flag, text, size::bytes(text)));
    let asked = by_m.filter(|(.., bytes)| *bytes != Some(0)).or(by_machine);
    asked.map_or(DEFAULT_MEMORY, |(flag, text, bytes)| {
        rounded(flag, text, bytes, MEMORY_STEP, findings)
    })
}

fn max_size(flags: &Flags, findings: &mut Findings) -> u64 {
    let given = (flags.last("m", "maxmem")).or(flags.last("machine", "memory.max-size"));
    given.map_or(0, |(flag, text)| {
        rounded(flag, text, size::bytes(text), 1, findings)
    })
}

/// The links to the backends that make up base RAM. With none, QEMU would make its own.
fn base_links(flags: &Flags) -> Vec<(&Flag, &str)> {
    let nodes = flags.named("numa");
    let nodes = nodes.filter_map(|flag| Some((flag, flag.options.get("memdev")?)));
    let machine = flags.last("machine", "memory-backend");
    machine.into_iter().chain(nodes).collect()
}

/// The devices that are given this backend.
fn users<'a>(flags: &'a Flags, id: &'a str) -> impl Iterator<Item = &'a Flag> {
    flags.named("device").filter(move |device| {
        let is_link = |key: &str| key.ends_with("memdev") || key == "lsa";
        let mut keys = device.options.pairs().map(|(key, _)| key);
        keys.any(|key| is_link(key) && leads_to(device.text(key), id))
    })
}

fn is_persistent(device: &Flag) -> bool {
    let driver = device.text("driver");
    driver == "nvdimm" || driver.starts_with("virtio-pmem")
}

/// Checks each backend, and returns the writable ones in the order in which QEMU creates them.
fn backends<'a>(flags: &'a Flags, findings: &mut Findings) -> Vec<Backend<'a>> {
    let (mut writable, base) = (Vec::new(), base_links(flags));
    for flag in flags.named("object") {
        let Some(kind) = flag.text("qom-type").strip_prefix("memory-backend-") else {
            continue;
        };
        let id = flag.text("id");
        if id.is_empty() {
            findings.refuse(flag, "has no id", "give it one");
            continue;
        }
        let is_image = flag.options.is_on("readonly")
            && flag.text("rom") != "off"
            && !base.iter().any(|(_, link)| leads_to(link, id))
            && users(flags, id).all(is_persistent);
        if is_image {
            findings.note(format_args!(
                "the read-only backend {id} stays as it is, and is not counted as the VM's DRAM"
            ));
            continue;
        }
        let text = flag.text("size");
        let backend = Backend {
            flag,
            id,
            kind,
            bytes: rounded(flag, text, size::bytes(text), PAGE_BYTES, findings),
        };
        backend.check(flags, findings);
        writable.push(backend);
    }
    writable
}

/// Checks each backend, and returns the size of the writable ones.
pub fn check_backends(flags: &Flags, findings: &mut Findings) -> u64 {
    total(backends(flags, findings).iter().map(|it| it.bytes))
}

impl Backend<'_> {
    fn check(&self, flags: &Flags, findings: &mut Findings) {
        let (flag, options) = (self.flag, &self.flag.options);
        let is_ram = |driver: &str| driver == "pc-dimm" || driver.starts_with("virtio-mem");
        if let Some(device) = users(flags, self.id).find(|it| !is_ram(it.text("driver"))) {
            let fix = match is_persistent(device) {
                true => "give the backend readonly=on, or attach its file as a disk",
                false => "remove the device and its backend",
            };
            let why = format!("has the backend {}, so it {OUTSIDE_PURCHASE}", self.id);
            return findings.refuse(device, why, fix);
        }
        if options.is_on("prealloc") {
            findings.refuse(flag, PINNED, "remove prealloc");
        }
        if self.bytes == 0 {
            findings.refuse(flag, "has a size of zero", "give it one such as 512M");
        }
        match self.kind {
            "ram" | "shm" => {}
            "memfd" if options.is_on("hugetlb") => {
                findings.refuse(flag, HUGE_PAGES, "remove hugetlb and hugetlbsize");
            }
            "memfd" => {}
            "file" if options.is_on("pmem") => findings.refuse(flag, PERSISTENT, USE_RAM),
            "file" if options.is_on("readonly") => {
                let why = "starts the guest's RAM from a file, which Bellows would not read";
                findings.refuse(flag, why, USE_RAM);
            }
            "file" => match options.path("mem-path").map(mem_path::objection) {
                None => findings.refuse(flag, "has no mem-path", "give it one"),
                Some(Some((why, fix))) => findings.refuse(flag, why, fix),
                Some(None) => {}
            },
            _ => findings.refuse(flag, "is a kind of memory that cannot be paged", USE_RAM),
        }
    }

    /// On machines from 6.2 to 8.0, virtio-mem offers the guest one more feature if its backend is
    /// not anonymous. A guest that took it could not move to an unwrapped QEMU.
    fn keep_features(&self, flags: &Flags, edits: &mut Edits) {
        const PROPERTY: &str = "unplugged-inaccessible";
        let version = flags.machine().rsplit('-').next().unwrap_or_default();
        let versions = ["6.2", "7.0", "7.1", "7.2", "8.0"];
        let by_default = versions.iter().any(|it| version.starts_with(it));
        let depends_on_backend = |device: &&Flag| {
            device.text("driver").starts_with("virtio-mem")
                && (device.options.get(PROPERTY)).map_or(by_default, |value| value == "auto")
        };
        if self.kind == "ram" && !self.flag.options.is_on("share") {
            let devices = users(flags, self.id).filter(depends_on_backend);
            devices.for_each(|device| edits.amend(device, &[(PROPERTY, "off")]));
        }
    }

    /// The same backend under the same name in a migration, in memory that Bellows can page.
    fn replacement(&self, is_ram_file: bool, may_share: bool) -> Object {
        let options = &self.flag.options;
        let was_shared =
            (options.get("share")).map_or(["memfd", "shm"].contains(&self.kind), is_on);
        let mut pairs = basic_pairs(self.id, self.bytes, may_share && was_shared);
        // Old machine types name files and memfds by their path, and all other RAM by its id.
        if !["file", "memfd"].contains(&self.kind) && options.get(CANONICAL_PATH).is_none() {
            pairs.push((CANONICAL_PATH.into(), "off".into()));
        }
        let is_kept = |key: &str| {
            !REPLACED_KEYS.split(' ').any(|it| it == key) && (is_ram_file || key != "align")
        };
        let kept = options.pairs().filter(|(key, _)| is_kept(key));
        pairs.extend(kept.map(|(key, value)| (key.into(), value.into())));
        if is_ram_file && options.get("align").is_none() {
            pairs.extend(align_pair(self.bytes));
        }
        Object { is_ram_file, pairs }
    }
}

fn align_pair(bytes: u64) -> Option<(String, String)> {
    alignment::for_huge_pages(bytes).map(|align| ("align".into(), align.to_string()))
}

/// QEMU is told that memory is private, so that it never leaves it out of a migration. The tracer
/// makes the mapping a shared one.
fn basic_pairs(id: &str, bytes: u64, is_shared: bool) -> Pairs {
    let share = if is_shared { "on" } else { "off" };
    let pairs = [("id", id), ("size", &bytes.to_string()), ("share", share)];
    pairs.map(|(key, value)| (key.into(), value.into())).into()
}

/// Adds the backend that QEMU would have made for `-m`, ahead of `first`, and returns its size.
fn add_base(
    flags: &Flags,
    first: Option<&Flag>,
    edits: &mut Edits,
    findings: &mut Findings,
) -> u64 {
    let bytes = asked_size(flags, findings);
    let is_microvm = flags.machine() == "microvm";
    let id = if is_microvm { "microvm.ram" } else { "pc.ram" };
    let mut pairs = basic_pairs(id, bytes, false);
    pairs.push((CANONICAL_PATH.into(), "off".into()));
    pairs.extend(align_pair(bytes));
    let is_ram_file = true;
    let object = Object { is_ram_file, pairs }.argument();
    match first {
        Some(first) => edits.add_before(first, "-object", object),
        None => edits.add("-object", object),
    }
    edits.add("-machine", format!("memory-backend={id}"));
    findings.change(format_args!(
        "the guest's RAM ({}) becomes the backend {id}, which Bellows pages",
        Size(bytes)
    ));
    if let Some(flag) = flags.named("mem-path").next_back()
        && let Some((why, _)) = mem_path::objection(Path::new(&flag.value))
    {
        findings.refuse(flag, why, "remove it");
    }
    bytes
}

/// The RAM file is the first that QEMU maps, and must never be unplugged. So where `first` could be,
/// a backend that nothing uses goes ahead of it. Returns its size.
fn add_anchor(first: &Flag, edits: &mut Edits, findings: &mut Findings) -> u64 {
    let (pairs, is_ram_file) = (basic_pairs(ANCHOR, PAGE_BYTES, false), true);
    edits.add_before(first, "-object", Object { is_ram_file, pairs }.argument());
    findings.change(format_args!("an unused backend, {ANCHOR}, is added"));
    PAGE_BYTES
}

/// The first writable backend becomes the RAM file, and the others memfds. With `may_share`, those
/// that were shared stay so.
pub fn take_over(
    flags: &Flags,
    may_share: bool,
    edits: &mut Edits,
    findings: &mut Findings,
) -> Layout {
    let (backends, links) = (backends(flags, findings), base_links(flags));
    let mut sizes = Vec::new();
    let base = if links.is_empty() {
        let first = backends.first().map(|backend| backend.flag);
        sizes.push(add_base(flags, first, edits, findings));
        sizes[0]
    } else {
        total(links.iter().map(|(flag, link)| {
            let backend = backends.iter().find(|it| leads_to(link, it.id));
            backend.map(|it| it.bytes).unwrap_or_else(|| {
                let why = format!("names the memory backend {link:?}, which is not defined");
                findings.refuse(flag, why, "define it with -object");
                DEFAULT_MEMORY
            })
        }))
    };
    if let Some(first) = backends.first().filter(|_| sizes.is_empty())
        && !links.iter().any(|(_, link)| leads_to(link, first.id))
    {
        sizes.push(add_anchor(first.flag, edits, findings));
    }
    for flag in flags.named("mem-path") {
        edits.remove(flag);
        findings.change(format_args!("{flag} is dropped"));
    }
    for backend in &backends {
        edits.replace_object(
            backend.flag,
            &backend.replacement(sizes.is_empty(), may_share),
        );
        backend.keep_features(flags, edits);
        sizes.push(backend.bytes);
        let (id, size) = (backend.id, Size(backend.bytes));
        let unused = backend.flag.options.path("mem-path");
        let unused = unused.map(|path| format!(", and nothing is put in {}", path.display()));
        findings.change(format_args!(
            "the backend {id} ({size}) is paged by Bellows{}",
            unused.unwrap_or_default()
        ));
    }
    let is_dimm = |it: &&Backend| users(flags, it.id).any(|it| it.text("driver") == "pc-dimm");
    let dimms = backends.iter().filter(is_dimm).map(|it| it.bytes);
    Layout {
        memory_bytes: total(dimms.chain([base])),
        ram_bytes: sizes.first().copied().unwrap_or(base),
        has_more: max_size(flags, findings) > base || sizes.len() > 1,
        backed_bytes: total(sizes),
    }
}

fn total(sizes: impl IntoIterator<Item = u64>) -> u64 {
    sizes.into_iter().fold(0, u64::saturating_add)
}
