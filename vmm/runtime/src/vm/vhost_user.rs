//! Turns away the vhost-user devices whose back ends no pager is attached to.
//!
//! Such a back end cannot map the guest's RAM, so it does no harm. But its device would hang the
//! guest's driver, with nothing to say why.

use bellows_drivers::VhostUserDevice;

/// The devices that have been accepted or refused already.
#[derive(Default)]
pub struct Judged {
    accepted: Vec<VhostUserDevice>,
    refused: Vec<VhostUserDevice>,
}

impl Judged {
    /// Takes the VMM's present `devices`, of which the back ends of `attached` have a gate. Returns
    /// the new ones that must go.
    pub fn review(&mut self, devices: &[VhostUserDevice], attached: usize) -> &[VhostUserDevice] {
        self.accepted.retain(|known| devices.contains(known));
        self.refused.retain(|known| devices.contains(known));
        let known = self.refused.len();
        for device in devices {
            if !self.accepted.contains(device) && !self.refused.contains(device) {
                match device.driver.starts_with("vhost-user-fs") && self.accepted.len() < attached {
                    true => self.accepted.push(device.clone()),
                    false => self.refused.push(device.clone()),
                }
            }
        }
        &self.refused[known..]
    }
}

/// What the operator is told.
pub fn refusal(device: &VhostUserDevice) -> String {
    let id = device.id.rsplit('/').next().unwrap_or_default();
    format!(
        "refused {} {id:?} and asked the VMM to unplug it: Bellows attaches only to virtiofsd, and \
         only for a VM that started with virtio-fs",
        device.driver
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_refused_once_unless_it_has_an_attached_back_end_of_its_own() {
        let device = |id: &str, kind| VhostUserDevice {
            id: id.to_owned(),
            driver: format!("vhost-user-{kind}-pci"),
        };
        let all = [device("z", "blk"), device("y", "fs"), device("x", "fs")];
        let mut judged = Judged::default();
        assert_eq!(judged.review(&all[..2], 2), &all[..1]);
        assert_eq!(judged.review(&all, 1), &all[2..]);
        // The back end of one that was accepted has ended.
        assert_eq!(judged.review(&all, 0), []);
    }
}
