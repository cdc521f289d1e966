//! What a wrapped QEMU gains: a balloon, a port for the agent, and a monitor.

use std::os::unix::ffi::OsStrExt;

use serde_json::{Value, json};

use super::edits::Edits;
use super::flags::Flags;
use crate::findings::{Findings, NO_DEFLATE};
use crate::plan::{Inherited, Word};

/// The name of the agent's port.
pub const AGENT_PORT: &str = "org.bellows.agent";
const AGENT_CHARDEV: &str = "bellows-agent";

pub const ADDED_BALLOON: &str = "a balloon is added, which a migration's target needs too";
pub const ADDED_PORT: &str = "a port for the agent is added, which a migration's target needs too";
pub const TAKEN_PORT: &str = "the agent's port becomes a console that leads to Bellows";
pub const ADDED_MONITOR: &str = "a QMP monitor is added for Bellows";
pub const SECOND_CONSOLE: &str =
    "the guest has another virtio console, so its agent may need --port /dev/hvc1";

/// The end of the name of a virtio device that fits this machine, if it has a bus for one.
fn transport(flags: &Flags) -> Option<&'static str> {
    match flags.machine() {
        "isapc" => None,
        "microvm" => Some("device"),
        _ => Some("pci"),
    }
}

/// QEMU creates the devices that are written in JSON after all others. So ours must be JSON too if
/// one of those could otherwise find its address taken, or land on our bus.
fn add_device(flags: &Flags, driver: &str, properties: &[(&str, Value)], edits: &mut Edits) {
    let mut in_json = flags.named("device").filter(|flag| flag.json.is_some());
    let comes_last = in_json.any(|flag| {
        flag.options.get("addr").is_some()
            || ["virtserialport", "virtconsole"].contains(&flag.text("driver"))
    });
    let (mut object, mut text) = (json!({"driver": driver}), driver.to_owned());
    for (key, value) in properties {
        object[key] = value.clone();
        text += &match value {
            Value::Bool(true) => format!(",{key}=on"),
            Value::String(value) => format!(",{key}={value}"),
            value => format!(",{key}={value}"),
        };
    }
    let device = if comes_last { object.to_string() } else { text };
    edits.add("-device", device);
}

pub fn balloon(flags: &Flags, edits: &mut Edits, findings: &mut Findings) {
    let mut own = (flags.devices("virtio-balloon")).chain(flags.devices("hv-balloon"));
    if let Some(own) = own.next() {
        // The property belongs to the device that each transport wraps.
        let by_global = flags.named("global").any(|flag| {
            flag.text("driver") == "virtio-balloon-device"
                && flag.text("property") == "deflate-on-oom"
                && flag.options.is_on("value")
        });
        if !own.options.is_on("deflate-on-oom") && !by_global {
            findings.note(format_args!("{own} lacks deflate-on-oom=on: {NO_DEFLATE}"));
        }
    } else if let Some(transport) = transport(flags) {
        let properties = [
            ("id", json!("bellows-balloon")),
            ("deflate-on-oom", json!(true)),
            ("free-page-reporting", json!(true)),
        ];
        let driver = format!("virtio-balloon-{transport}");
        add_device(flags, &driver, &properties, edits);
        findings.change(ADDED_BALLOON);
    } else {
        findings.note("the machine has no bus for a balloon, so what does not compress is spilled");
    }
}

pub fn agent_port(flags: &Flags, edits: &mut Edits, findings: &mut Findings) {
    let socket = format!("socket,id={AGENT_CHARDEV},fd=");
    edits.add("-chardev", Word::number(&socket, Inherited::Agent));
    let mut ports = (flags.devices("virtserialport")).chain(flags.devices("virtconsole"));
    if let Some(port) = ports.find(|port| port.text("name") == AGENT_PORT) {
        // The agent needs a terminal. The two kinds of port are the same in a migration. The old
        // chardev stays, since libvirt looks for it.
        edits.amend(
            port,
            &[("driver", "virtconsole"), ("chardev", AGENT_CHARDEV)],
        );
        findings.change(TAKEN_PORT);
    } else if let Some(transport) = transport(flags) {
        let bus = [("id", json!("bellows-serial")), ("max_ports", json!(1))];
        add_device(flags, &format!("virtio-serial-{transport}"), &bus, edits);
        let port = [
            ("bus", json!("bellows-serial.0")),
            ("chardev", json!(AGENT_CHARDEV)),
            ("name", json!(AGENT_PORT)),
        ];
        add_device(flags, "virtconsole", &port, edits);
        findings.change(ADDED_PORT);
    } else {
        let why = "needs a bus for its port, which this machine lacks";
        findings.refuse("--agent", why, "leave it out, or use pc, q35 or microvm");
    }
    if (flags.devices("virtconsole")).any(|port| port.text("name") != AGENT_PORT) {
        findings.note(SECOND_CONSOLE);
    }
}

pub fn monitor(flags: &Flags, edits: &mut Edits, findings: &mut Findings) {
    if let Some((name, value)) = default_monitor(flags) {
        edits.add(name, value);
    }
    let socket = Word::number("socket,id=bellows-monitor,fd=", Inherited::Control);
    edits.add("-chardev", socket);
    // QEMU 11.1 warns of -mon, and none before it has the object that replaces it.
    edits.add("-qmp", "chardev:bellows-monitor");
    findings.change(ADDED_MONITOR);
}

/// The monitor that QEMU would have added by itself, which it leaves out once it has ours.
fn default_monitor(flags: &Flags) -> Option<(&'static str, &'static str)> {
    // A monitor in a configuration file does not replace it.
    let mut arguments = flags.all.iter().filter(|flag| flag.is_argument());
    let is_replaced = arguments.any(|flag| match flag.name.as_str() {
        "nodefaults" | "monitor" | "mon" | "qmp" | "qmp-pretty" => true,
        "serial" | "parallel" => flag.value.as_bytes().starts_with(b"mon:"),
        "object" => flag.text("qom-type").starts_with("monitor-"),
        _ => false,
    });
    if is_replaced {
        return None;
    }
    let mut devices = flags.named("device").chain(flags.named("global"));
    let has_serial = flags.has("serial") || devices.any(|it| it.text("driver") == "isa-serial");
    Some(match (flags.has("nographic"), has_serial) {
        (true, false) => ("-serial", "mon:stdio"),
        (true, true) => ("-monitor", "stdio"),
        (false, _) => ("-monitor", "vc:80Cx24C"),
    })
}
