//! Reads the balloon's target where the guest does, in the device's registers.
//!
//! QMP has neither a query nor an event for it. A read briefly stops the first vCPU, so it is made
//! only when the balloon moves or is about to be moved.

use std::time::{Duration, Instant};

use bellows_policy::PAGE_BYTES;
use serde_json::{Value, json};

use super::request::{Qmp, Request};

const VIRTIO_VENDOR: u64 = 0x1af4;
/// A transitional balloon, and a modern one.
const BALLOON_IDS: [u64; 2] = [0x1002, 0x1045];
/// Where virtio-pci has a device's configuration, which a balloon begins with its target.
const PCI_BAR: u64 = 4;
const PCI_OFFSET: u64 = 0x2000;
/// The same for the first of microvm's transports, and the distance between two.
const MMIO_FIRST: u64 = 0xfeb0_0100;
const MMIO_STRIDE: u64 = 0x200;
const SEARCH_PACE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Unknown,
    /// The guest has given it no address, and so has no driver at work.
    Unmapped,
    At(u64),
    /// The device has only legacy registers, or QEMU has no human monitor.
    Unreadable,
}

#[derive(Default)]
pub struct Register {
    place: Place,
    /// The device's path, if it is not on PCI.
    mmio_device: Option<String>,
    searched_at: Option<Instant>,
}

impl Register {
    pub fn of(path: &str, driver: &str) -> Self {
        Self {
            mmio_device: (!driver.contains("-pci")).then(|| path.to_owned()),
            ..Self::default()
        }
    }

    pub fn place(&self) -> Place {
        self.place
    }

    /// Asks for its address now and then, while it has none.
    pub fn search(&mut self, qmp: &mut Qmp) {
        let is_due = (self.searched_at).is_none_or(|at| at.elapsed() >= SEARCH_PACE);
        if is_due && matches!(self.place, Place::Unknown | Place::Unmapped) {
            self.searched_at = Some(Instant::now());
            self.locate(qmp);
        }
    }

    pub fn locate(&self, qmp: &mut Qmp) {
        let (command, arguments) = match &self.mmio_device {
            Some(path) => ("qom-get", json!({"path": path, "property": "parent_bus"})),
            None => ("query-pci", json!({})),
        };
        qmp.request(Request::LocateTarget, command, arguments);
    }

    /// Returns whether it is still where it was.
    pub fn on_located(&mut self, value: &Value) -> bool {
        let place = match self.mmio_device {
            Some(_) => on_mmio(value).map_or(Place::Unreadable, Place::At),
            None => on_pci(value).unwrap_or(Place::Unmapped),
        };
        std::mem::replace(&mut self.place, place) == place
    }

    pub fn read(&self, qmp: &mut Qmp, request: Request) {
        if let Place::At(address) = self.place {
            let line = json!({"command-line": format!("xp /1wx {address:#x}")});
            qmp.request(request, "human-monitor-command", line);
        }
    }

    /// The target in bytes, from an answer such as `00000000fe802000: 0x0000b800`.
    pub fn on_read(&mut self, value: &Value) -> Option<u64> {
        let word = value.as_str().and_then(|text| text.split_once(": 0x"));
        let pages = word.and_then(|(_, digits)| u32::from_str_radix(digits.trim(), 16).ok());
        if pages.is_none() {
            self.place = Place::Unmapped;
        }
        Some(u64::from(pages?) * PAGE_BYTES)
    }

    pub fn on_refusal(&mut self) {
        self.place = Place::Unreadable;
    }
}

/// `bus` is a path that ends like `virtio-mmio-bus.23`.
fn on_mmio(bus: &Value) -> Option<u64> {
    let (_, index) = bus.as_str()?.split_once("virtio-mmio-bus.")?;
    Some(MMIO_FIRST + MMIO_STRIDE * u64::from(index.parse::<u8>().ok()?))
}

/// Searches a list of buses, or of the devices on one.
fn on_pci(list: &Value) -> Option<Place> {
    list.as_array()?.iter().find_map(|entry| {
        let id = &entry["id"];
        if id["vendor"] != VIRTIO_VENDOR || !BALLOON_IDS.contains(&id["device"].as_u64()?) {
            return on_pci(&entry["devices"]).or_else(|| on_pci(&entry["pci_bridge"]["devices"]));
        }
        let mut regions = entry["regions"].as_array()?.iter();
        let Some(region) = regions.find(|region| region["bar"] == PCI_BAR) else {
            return Some(Place::Unreadable);
        };
        // One that is not mapped is at -1.
        Some(Place::At(
            region["address"].as_u64()?.checked_add(PCI_OFFSET)?,
        ))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_found_behind_bridges_and_on_microvm() {
        let device = |id, bar, address| json!({"id": {"vendor": 0x1af4, "device": id}, "regions": [{"bar": bar, "address": address}]});
        let cases = [
            (device(0x1045, 4, 1i64 << 40), Place::At((1 << 40) + 0x2000)),
            (device(0x1002, 4, -1), Place::Unmapped),
            (device(0x1002, 0, 0xc000), Place::Unreadable),
        ];
        for (balloon, place) in cases {
            let bridge = json!({"id": {"vendor": 0x1b36}, "pci_bridge": {"devices": [balloon]}});
            let mut register = Register::of("/b", "virtio-balloon-pci-non-transitional");
            register.on_located(
                &json!([{"devices": [device(0x1041, 4, 0x4000)]}, {"devices": [bridge]}]),
            );
            assert_eq!(register.place(), place);
        }
        let mut register = Register::of("/b", "virtio-balloon-device");
        register.on_located(&json!("/machine/unattached/device[27]/virtio-mmio-bus.23"));
        assert_eq!(register.place(), Place::At(0xfeb0_2f00));
    }
}
