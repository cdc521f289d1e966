//! Firecracker's configuration file: ours for a VM of Bellows', and what becomes of an operator's.

use std::path::{Path, absolute};

use anyhow::{Context, Result, ensure};
use bellows_api::{Aio, Disk, MIB, VmSpec};
use serde_json::{Value, json};

use crate::api::path_text;
use crate::findings::{FOREIGN_BACK_END, Findings, HUGE_PAGES, NO_DEFLATE, OUTSIDE_PURCHASE};

/// What its guest sees if nothing says otherwise.
pub const DEFAULT_MEMORY_MIB: u64 = 128;
/// Linux can reset it only through the keyboard's controller, which has no mouse to probe for.
const KERNEL_PARAMETERS: &str = "reboot=k i8042.noaux=1 i8042.nomux=1 i8042.dumbkbd=1";
const POLLING: &str = "stats_polling_interval_s";

fn balloon() -> Value {
    json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true, POLLING: 1})
}

/// A disk's id. It is also its path, which is a link in Firecracker's working folder. So a saved state
/// is bound to no file of the host.
pub fn disk_id(index: usize) -> String {
    format!("disk{index}")
}

pub fn card_id(index: usize) -> String {
    format!("net{index}")
}

pub fn of(spec: &VmSpec, kernel: &Path) -> Result<Value> {
    let drive = |(index, disk): (usize, &Disk)| {
        json!({
            "drive_id": disk_id(index), "path_on_host": disk_id(index),
            "is_root_device": false, "is_read_only": disk.read_only,
            // By default it would ignore the guest's flushes.
            "cache_type": "Writeback",
            "io_engine": if disk.aio == Some(Aio::IoUring) { "Async" } else { "Sync" },
        })
    };
    let cards = spec.cards().enumerate().map(|(index, (net, mac))| {
        json!({"iface_id": card_id(index), "host_dev_name": net.tap(), "guest_mac": mac.to_string()})
    });
    // Its working folder is not ours.
    let whole = |path: &Path| anyhow::Ok(path_text(&absolute(path)?)?.to_owned());
    Ok(json!({
        "boot-source": {
            "kernel_image_path": whole(kernel)?,
            "initrd_path": spec.initrd.as_deref().map(whole).transpose()?,
            "boot_args": format!("{KERNEL_PARAMETERS} {}", spec.cmdline),
        },
        "machine-config": {"vcpu_count": spec.cpus, "mem_size_mib": spec.memory_bytes / MIB},
        "drives": spec.disks.iter().enumerate().map(drive).collect::<Vec<_>>(),
        "network-interfaces": cards.collect::<Vec<_>>(),
        "balloon": balloon(),
        "entropy": {},
    }))
}

/// An operator's file, with a balloon that gives statistics.
pub fn amend(file: impl std::io::Read, findings: &mut Findings) -> Result<Value> {
    let mut text = String::new();
    let length = std::io::Read::read_to_string(&mut file.take(MIB + 1), &mut text);
    ensure!(
        length.context("it is not plain text; save it as UTF-8")? as u64 <= MIB,
        "it is longer than 1 MiB"
    );
    let mut config: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).context("it is not JSON")?;
    ensure!(config.is_object(), "it is not a JSON object");
    review(&config, findings);
    match &mut config["balloon"] {
        Value::Object(own) => {
            if own.get(POLLING).is_none_or(|interval| interval == 0) {
                own.insert(POLLING.into(), 1.into());
                findings.change("the balloon is asked for statistics each second");
            }
            if own.get("deflate_on_oom").is_none_or(|it| it != true) {
                findings.note(format_args!(
                    "the balloon lacks deflate_on_oom: {NO_DEFLATE}"
                ));
            }
        }
        absent @ Value::Null => {
            *absent = balloon();
            findings.change("a balloon is added");
        }
        // Firecracker says what is wrong with it.
        _ => {}
    }
    Ok(config)
}

fn review(config: &Value, findings: &mut Findings) {
    let each = |key: &str| config[key].as_array().into_iter().flatten();
    if config["machine-config"]["huge_pages"]
        .as_str()
        .is_some_and(|it| it != "None")
    {
        findings.refuse("huge_pages", HUGE_PAGES, "remove it");
    }
    let size = &config["machine-config"]["mem_size_mib"];
    if !size.is_null() && !size.is_u64() {
        findings.refuse(
            format_args!("mem_size_mib {size}"),
            "is not an integer",
            "write one such as 1024",
        );
    }
    if config["memory-hotplug"].is_object() {
        findings.refuse(
            "memory-hotplug",
            OUTSIDE_PURCHASE,
            "remove it, or use QEMU or Cloud Hypervisor",
        );
    }
    for drive in each("drives").filter(|drive| drive["socket"].is_string()) {
        findings.refuse(
            format_args!("drive {}", drive["drive_id"]),
            FOREIGN_BACK_END,
            "use path_on_host",
        );
    }
    for device in each("pmem").filter(|device| device["read_only"] != true) {
        findings.refuse(
            format_args!("pmem {}", device["id"]),
            OUTSIDE_PURCHASE,
            "set read_only, or use a drive",
        );
    }
}
