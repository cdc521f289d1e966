//! QEMU's command line.

pub mod additions;
mod config;
mod edits;
mod flags;
mod mem_path;
mod memory;
mod objections;
mod size;
mod virtio_fs;

use std::ffi::OsString;

use self::edits::Edits;
use self::flags::{Flag, Flags};
use crate::findings::{DIRECT_IO, Findings};
use crate::plan::{Control, Plan};

/// `-daemonize` forks, and the child forks again.
const DAEMON_FORKS: u32 = 2;

pub fn is_probe(arguments: &[OsString]) -> bool {
    let flags = Flags::of_arguments(arguments, &mut Findings::default());
    let is_question = |word: &str| word == "help" || word == "?";
    let asks = |flag: &Flag| match flag.name.as_str() {
        "h" | "help" | "version" | "audio-help" => true,
        "machine" | "cpu" | "accel" | "device" | "object" | "netdev" | "chardev" => {
            flag.value.to_str().is_some_and(is_question)
                || flag.options.pairs().any(|(key, _)| is_question(key))
        }
        "L" | "audio" | "audiodev" | "d" | "display" | "nic" | "tpmdev" | "trace" | "vga" => {
            flag.value == "help"
        }
        _ => false,
    };
    // A file could name another machine.
    flags.all.iter().any(asks) || flags.machine() == "none" && !flags.has("readconfig")
}

/// Raises the objections to options that libvirt puts after its own. Returns the size of their
/// writable backends.
pub fn review_extras(arguments: &[OsString], findings: &mut Findings) -> u64 {
    let flags = Flags::read(arguments, findings);
    objections::raise(&flags, findings);
    virtio_fs::devices(&flags, findings);
    memory::check_backends(&flags, findings)
}

/// The plan is of use only if `findings` gains no objection.
pub fn plan(arguments: &[OsString], agent: bool, findings: &mut Findings) -> Plan {
    let flags = Flags::read(arguments, findings);
    let mut edits = Edits::new(arguments, &flags);
    objections::raise(&flags, findings);
    // Newer versions of QEMU give a back end only the memory that they know to be shared.
    let may_share = flags.devices("vhost-user-fs").next().is_some();
    let layout = memory::take_over(&flags, may_share, &mut edits, findings);
    let virtio_fs = virtio_fs::devices(&flags, findings);
    additions::balloon(&flags, &mut edits, findings);
    if agent {
        additions::agent_port(&flags, &mut edits, findings);
    }
    additions::monitor(&flags, &mut edits, findings);
    for (at, _) in &flags.configs {
        let path = arguments[at + 1].display();
        findings.change(format_args!("QEMU reads a copy of {path} in its place"));
    }
    let (words, configs) = edits.finish();
    let direct_io = flags.all.iter().filter(objections::asks_for_direct_io);
    let direct_io: Vec<_> = direct_io.map(Flag::to_string).collect();
    (direct_io.iter()).for_each(|disk| findings.note(format_args!("{disk} {DIRECT_IO}")));
    Plan {
        memory_bytes: layout.memory_bytes,
        ram_bytes: layout.ram_bytes,
        backed_bytes: layout.backed_bytes,
        maps_more: layout.has_more || !virtio_fs.is_empty(),
        virtio_fs,
        agent,
        name: flags.last("name", "guest").map(|(_, name)| name.to_owned()),
        direct_io: direct_io.into_iter().next(),
        forks: if flags.has("daemonize") {
            DAEMON_FORKS
        } else {
            0
        },
        firecracker: None,
        control: Control::Qmp,
        words,
        configs,
    }
}
