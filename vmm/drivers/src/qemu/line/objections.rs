//! The options that cannot be allowed, apart from memory backends and virtio-fs.

use std::os::unix::ffi::OsStrExt;

use super::flags::{Flag, Flags};
use crate::findings::{FOREIGN_BACK_END, Findings, PAST_PROTECTION, PINNED};
use crate::options::{is_off, is_on};

const USE_DISK: &str = "give the guest a virtio disk on a file or a block device";
const USE_TAP: &str = "use a tap, which may have vhost=on";
const USE_EMULATED: &str = "use a device that QEMU emulates itself";

/// The starts of the names of devices, and of network and block drivers, that reach guest memory
/// by themselves. Each has its reason and its fix, and the first that fits counts.
const DMA_DRIVERS: [(&str, &str, &str); 12] = [
    ("vhost-user-blk", FOREIGN_BACK_END, USE_DISK),
    ("vhost-user-scsi", FOREIGN_BACK_END, USE_DISK),
    ("vhost-user-", FOREIGN_BACK_END, USE_EMULATED),
    ("vhost-user", FOREIGN_BACK_END, USE_TAP),
    ("vhost-vdpa", PAST_PROTECTION, "use a tap or a virtio disk"),
    ("vhost-scsi", PAST_PROTECTION, USE_DISK),
    ("virtio-blk-v", PAST_PROTECTION, USE_DISK),
    ("scsi-block", PAST_PROTECTION, "use scsi-hd"),
    ("scsi-generic", PAST_PROTECTION, "use scsi-hd or scsi-cd"),
    ("vfio-", PAST_PROTECTION, USE_EMULATED),
    ("x-pci-proxy", PAST_PROTECTION, USE_EMULATED),
    ("pvrdma", PAST_PROTECTION, USE_TAP),
];

/// Why an option cannot be allowed, and the fix.
type Reason = (&'static str, &'static str);

pub fn raise(flags: &Flags, findings: &mut Findings) {
    for flag in &flags.all {
        if let Some((why, fix)) = objection(flag) {
            findings.refuse(flag, why, fix);
        }
    }
    if let Some((flag, lock)) = flags.last("overcommit", "mem-lock")
        && !is_off(lock)
    {
        findings.refuse(flag, PINNED, "set mem-lock=off");
    }
    if let Some((flag, kind)) = flags.last("machine", "type")
        && (kind.starts_with("xen") || ["none", "nitro-enclave", "x-remote"].contains(&kind))
    {
        let why = "is a machine whose guest RAM is not QEMU's own";
        findings.refuse(flag, why, "use pc, q35 or microvm");
    }
    let teardown = flags.last("run-with", "async-teardown");
    if flags.has("daemonize")
        && (flags.has("async-teardown") || teardown.is_some_and(|(_, value)| is_on(value)))
    {
        let why = "leaves no telling which process is the VMM";
        findings.refuse("-daemonize with async-teardown", why, "remove one of them");
    }
}

fn does_dma(flag: &Flag, key: &str) -> Option<Reason> {
    flag.options.nested(key).find_map(|driver| {
        let mut known = DMA_DRIVERS.into_iter();
        let (_, why, fix) = known.find(|(start, ..)| driver.starts_with(start))?;
        Some((why, fix))
    })
}

fn objection(flag: &Flag) -> Option<Reason> {
    let options = &flag.options;
    match flag.name.as_str() {
        "drive" | "blockdev" => {
            let own_driver = options.nested("driver").any(|it| it.starts_with("nvme"))
                || flag.text("file").starts_with("nvme:");
            does_dma(flag, "driver").or(own_driver.then_some((PAST_PROTECTION, USE_DISK)))
        }
        "device" | "global" if turns_on_blobs(flag) => Some((PINNED, "set blob=off")),
        "device" if flag.text("driver").starts_with("vhost-user-fs") => None,
        "device" => does_dma(flag, "driver"),
        "netdev" | "nic" | "net" => does_dma(flag, "type").or_else(|| {
            let helped = flag.text("type") == "bridge" || options.get("helper").is_some();
            let why = "needs a setuid helper, which a wrapped VMM cannot run";
            (helped && !nix::unistd::geteuid().is_root()).then_some((why, "pass in a tap"))
        }),
        "incoming" => {
            let is_rdma = flag.value.as_bytes().starts_with(b"rdma:")
                || options.nested("transport").any(|it| it == "rdma");
            is_rdma.then_some((PAST_PROTECTION, "migrate over tcp"))
        }
        "mem-prealloc" => Some((PINNED, "remove it")),
        "object" => match flag.text("qom-type") {
            kind if kind.starts_with("sev") || kind.starts_with("tdx") => {
                Some((PINNED, "run a confidential guest without Bellows"))
            }
            "cryptodev-vhost-user" => Some((FOREIGN_BACK_END, "use cryptodev-backend-builtin")),
            _ => None,
        },
        _ => None,
    }
}

/// With `blob`, virtio-gpu has the kernel pin whichever pages the guest names, through the RAM file.
fn turns_on_blobs(flag: &Flag) -> bool {
    flag.options.is_on("blob") || flag.text("property") == "blob" && flag.options.is_on("value")
}

pub fn asks_for_direct_io(flag: &&Flag) -> bool {
    let options = &flag.options;
    ["drive", "blockdev"].contains(&flag.name.as_str())
        && (options.nested("direct").any(is_on)
            || options.nested("aio").any(|aio| aio == "native")
            || matches!(flag.text("cache"), "none" | "off" | "directsync"))
}
