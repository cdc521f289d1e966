//! Follows the devices of a wrapped QEMU, to which its owner may add at any time.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::request::{Qmp, Request};
use crate::driver::VhostUserDevice;

const PACE: Duration = Duration::from_secs(1);
/// Where QEMU keeps the devices that have an id, and the others.
const FOLDERS: [&str; 2] = ["/machine/peripheral", LAST_FOLDER];
pub const LAST_FOLDER: &str = "/machine/peripheral-anon";
/// The type of a netdev. No device has this name alone.
const NETDEV: &str = "vhost-user";

#[derive(Default)]
pub struct Devices {
    /// Each device's driver, by its path.
    drivers: BTreeMap<String, String>,
    /// The ids of the vhost-user netdevs.
    netdevs: Vec<String>,
    pub asked_at: Option<Instant>,
}

impl Devices {
    pub fn ask(&mut self, qmp: &mut Qmp) {
        if self.asked_at.is_some_and(|at| at.elapsed() < PACE) {
            return;
        }
        self.asked_at = Some(Instant::now());
        for path in FOLDERS {
            qmp.request(
                Request::ListDevices(path),
                "qom-list",
                json!({"path": path}),
            );
        }
        // Netdevs are no objects, and QMP has no query for them.
        let line = json!({"command-line": "info network"});
        qmp.request(Request::ListNetworks, "human-monitor-command", line);
    }

    pub fn on_reply(&mut self, request: &Request, value: &Value) {
        match request {
            Request::ListDevices(folder) => {
                let prefix = format!("{folder}/");
                self.drivers.retain(|path, _| !path.starts_with(&prefix));
                let entries = value.as_array().into_iter().flatten();
                self.drivers.extend(entries.filter_map(|entry| {
                    let driver = entry["type"].as_str()?.strip_prefix("child<")?;
                    let path = format!("{prefix}{}", entry["name"].as_str()?);
                    Some((path, driver.strip_suffix('>')?.to_owned()))
                }));
            }
            Request::ListNetworks => {
                let lines = value.as_str().unwrap_or_default().lines();
                self.netdevs = lines.filter_map(vhost_user_netdev).collect();
                // Each queue has a line.
                self.netdevs.dedup();
            }
            _ => {}
        }
    }

    /// The balloon's path and driver. QEMU allows only one.
    pub fn balloon(&self) -> Option<(&String, &String)> {
        (self.drivers.iter()).find(|(_, driver)| driver.starts_with("virtio-balloon"))
    }

    pub fn vhost_user(&self) -> Vec<VhostUserDevice> {
        let devices = (self.drivers.iter()).map(|(path, driver)| (path, driver.as_str()));
        let netdevs = self.netdevs.iter().map(|id| (id, NETDEV));
        (devices.chain(netdevs))
            .filter(|(_, driver)| driver.starts_with("vhost-user"))
            .map(|(id, driver)| VhostUserDevice {
                id: id.clone(),
                driver: driver.to_owned(),
            })
            .collect()
    }
}

pub fn unplug(qmp: &mut Qmp, device: &VhostUserDevice) {
    let command = match device.driver.as_str() {
        NETDEV => "netdev_del",
        _ => "device_del",
    };
    let id = json!({"id": device.id});
    qmp.request(Request::Unplug(device.id.clone()), command, id);
}

/// The id in a line such as ` \ net0: index=0,type=vhost-user,vhost-user0 to socket0`.
fn vhost_user_netdev(line: &str) -> Option<String> {
    let (name, details) = line.split_once(": index=")?;
    let kind = details.split(',').nth(1)?.strip_prefix("type=")?;
    (kind == NETDEV).then_some(name.rsplit(' ').next()?.to_owned())
}
