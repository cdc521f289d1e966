//! virtio-fs devices. Bellows finds each one's back end as the virtiofsd that QEMU connects to.

use super::flags::{Flag, Flags};
use crate::findings::Findings;
use crate::virtiofsd;

const CONNECT: &str = "start virtiofsd with --socket-path, and give the chardev that path= alone";

/// Checks each device, and returns their names.
pub fn devices(flags: &Flags, findings: &mut Findings) -> Vec<String> {
    let check = |device: &Flag| {
        let name = format!("{},tag={}", device.text("driver"), device.text("tag"));
        let mut chardevs = flags.named("chardev");
        match chardevs.find(|chardev| chardev.text("id") == device.text("chardev")) {
            Some(chardev) => check_socket(&name, chardev, findings),
            None => findings.refuse(device, "has no chardev that is defined", CONNECT),
        }
        name
    };
    flags.devices("vhost-user-fs").map(check).collect()
}

fn check_socket(device: &str, chardev: &Flag, findings: &mut Findings) {
    let options = &chardev.options;
    let fault = match options.path("path") {
        _ if options.is_on("server") => "waits for its back end to connect",
        _ if options.get("fd").is_some() => "is handed its socket as a descriptor",
        Some(path) if chardev.text("backend") == "socket" => {
            return virtiofsd::judge(device, virtiofsd::other_at(path), findings);
        }
        _ => "is not on a Unix socket",
    };
    let why = format!("{fault} ({chardev}), so Bellows cannot tell which process serves it");
    findings.refuse(device, why, CONNECT);
}
