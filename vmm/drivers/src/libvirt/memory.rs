//! A domain's memory.

use bellows_api::{MIB, Size};

use super::element::Element;
use crate::findings::{Findings, HUGE_PAGES, OUTSIDE_PURCHASE, PINNED};

const PAGE_BYTES: u64 = 4096;

/// Checks it, and returns the size of all the backends that libvirt will make.
pub fn review(domain: Element<'_>, findings: &mut Findings) -> u64 {
    for setting in domain
        .all("memoryBacking")
        .into_iter()
        .flat_map(Element::children)
    {
        match (setting.name(), setting.get("mode")) {
            ("hugepages", _) => findings.refuse(setting, HUGE_PAGES, "remove it"),
            ("locked", _) | ("allocation", "immediate") => {
                findings.refuse(setting, PINNED, "remove it");
            }
            _ => {}
        }
    }
    // The sum of all memory devices, which <memory> includes; of those to page; and of the DIMMs.
    let [mut devices, mut paged, mut dimms] = [0_u64; 3];
    for device in domain.all("devices/memory") {
        let size = device.first("target/size");
        let bytes = size.and_then(|size| size.bytes(&size.text(), findings));
        let bytes = bytes.unwrap_or_default();
        devices = devices.saturating_add(bytes);
        if can_page(device, findings) {
            paged = paged.saturating_add(bytes);
            if device.get("model") == "dimm" {
                dimms = dimms.saturating_add(bytes);
            }
            let size = Size(bytes);
            findings.change(format_args!("{device} ({size}) is paged by Bellows"));
        }
    }
    let Some(base) = base_bytes(domain, devices, findings) else {
        return paged;
    };
    let size = Size(base);
    findings.change(format_args!("the guest's RAM ({size}) is paged by Bellows"));
    let backed = base.saturating_add(paged);
    findings.check_memory(base.saturating_add(dimms), backed);
    backed
}

/// The sum of the NUMA cells if there are any, and else what the devices leave of `<memory>`.
fn base_bytes(domain: Element<'_>, devices: u64, findings: &mut Findings) -> Option<u64> {
    let whole_mib = |bytes: u64| bytes.div_ceil(MIB).saturating_mul(MIB);
    let cells = domain.all("cpu/numa/cell");
    if !cells.is_empty() {
        let sizes = (cells.iter()).map(|cell| cell.bytes(cell.get("memory"), findings));
        let sizes: Vec<_> = sizes.collect();
        let mut sizes = sizes.into_iter();
        return sizes.try_fold(0, |sum, bytes| Some(whole_mib(bytes?).saturating_add(sum)));
    }
    let Some(memory) = domain.first("memory") else {
        findings.refuse(domain, "has no <memory>", "add one");
        return None;
    };
    let bytes = memory.bytes(&memory.text(), findings)?;
    Some(whole_mib(bytes.saturating_sub(devices)))
}

fn can_page(device: Element<'_>, findings: &mut Findings) -> bool {
    let page = device.first("source/pagesize");
    let is_huge = page.and_then(|page| page.bytes(&page.text(), findings)) > Some(PAGE_BYTES);
    match device.get("model") {
        "dimm" | "virtio-mem" if is_huge => {
            findings.refuse(device, HUGE_PAGES, "remove <pagesize>")
        }
        "dimm" | "virtio-mem" => return true,
        // libvirt has QEMU map the file for writing, even with <readonly/>.
        "nvdimm" | "virtio-pmem" => {
            findings.refuse(device, OUTSIDE_PURCHASE, "attach its file as a disk");
        }
        _ => findings.refuse(
            device,
            "is a kind of memory that cannot be paged",
            "remove it",
        ),
    }
    false
}
