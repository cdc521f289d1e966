//! A domain's devices, apart from its memory.

use std::path::Path;

use super::element::Element;
use crate::findings::{
    DIRECT_IO, FOREIGN_BACK_END, Findings, NO_DEFLATE, OUTSIDE_PURCHASE, PAST_PROTECTION, PINNED,
};
use crate::qemu::line::additions::{
    ADDED_BALLOON, ADDED_PORT, AGENT_PORT, SECOND_CONSOLE, TAKEN_PORT,
};
use crate::virtiofsd;

const USE_DISK: &str = "use a <disk> of type file or block";
const USE_TAP: &str = "use an <interface> of type network or bridge";

pub fn review(domain: Element<'_>, agent: bool, findings: &mut Findings) {
    for device in domain
        .all("devices")
        .into_iter()
        .flat_map(Element::children)
    {
        if let Some((why, fix)) = objection(device) {
            findings.refuse(device, why, fix);
        } else if device.name() == "disk" && asks_for_direct_io(device) {
            findings.note(format_args!("{device} {DIRECT_IO}"));
        } else if device.name() == "filesystem" && device.get_at("driver", "type") == "virtiofs" {
            virtio_fs(device, findings);
        }
    }
    let advice = format!("lacks autodeflate='on': {NO_DEFLATE}");
    match domain.first("devices/memballoon") {
        Some(balloon) if balloon.get("model") == "none" => findings.change(ADDED_BALLOON),
        Some(balloon) if balloon.get("autodeflate") == "on" => {}
        Some(balloon) => findings.note(format_args!("{balloon} {advice}")),
        None => findings.note(format_args!("the balloon that libvirt adds {advice}")),
    }
    if agent {
        let channels = domain.all("devices/channel/target");
        let has_port = channels.iter().any(|it| it.get("name") == AGENT_PORT);
        findings.change(if has_port { TAKEN_PORT } else { ADDED_PORT });
        let consoles = domain.all("devices/console/target");
        if consoles.iter().any(|it| it.get("type") == "virtio") {
            findings.note(SECOND_CONSOLE);
        }
    }
}

/// Why a device cannot be allowed, and the fix.
fn objection(device: Element<'_>) -> Option<(&'static str, &'static str)> {
    Some(match (device.name(), device.get("type")) {
        ("hostdev", "pci" | "mdev") => (PAST_PROTECTION, "use a device that QEMU emulates itself"),
        ("hostdev", "scsi" | "scsi_host") | ("disk", "nvme" | "vhostvdpa") => {
            (PAST_PROTECTION, USE_DISK)
        }
        ("disk", "vhostuser") => (FOREIGN_BACK_END, USE_DISK),
        ("disk", _)
            if device.get("device") == "lun" && device.get_at("target", "bus") != "virtio" =>
        {
            (PAST_PROTECTION, "set device='disk'")
        }
        ("interface", "hostdev" | "vdpa") => (PAST_PROTECTION, USE_TAP),
        ("interface", "vhostuser") => (FOREIGN_BACK_END, USE_TAP),
        ("video", _) if device.get_at("driver", "name") == "vhostuser" => {
            (FOREIGN_BACK_END, "remove its <driver>")
        }
        ("video", _) if device.get_at("model", "blob") == "on" => (PINNED, "set blob='off'"),
        ("shmem", _) if device.get_at("model", "type") != "ivshmem-doorbell" => {
            (OUTSIDE_PURCHASE, "remove it")
        }
        _ => return None,
    })
}

fn asks_for_direct_io(disk: Element<'_>) -> bool {
    matches!(disk.get_at("driver", "cache"), "none" | "directsync")
        || disk.get_at("driver", "io") == "native"
}

/// Its back end is one that listens already, or else the one that libvirt starts.
fn virtio_fs(device: Element<'_>, findings: &mut Findings) {
    let other = match device.get_at("source", "socket") {
        "" => (Path::new(device.get_at("binary", "path")).file_name())
            .map(|name| name.display().to_string())
            .filter(|name| name != virtiofsd::NAME),
        socket => virtiofsd::other_at(Path::new(socket)),
    };
    virtiofsd::judge(device, other, findings);
}
