//! Turns away the vhost-user devices whose back ends no pager is attached to.
//!
//! Such a back end cannot map the guest's RAM, so it does no harm. But its device would hang the
//! guest's driver, with nothing to say why.

use bellows_drivers::VhostUserDevice;

const RULE: &str =
    "Bellows attaches only to virtiofsd, and only for a VM that started with virtio-fs";

/// Sets a VMM's new devices against its new back ends. Nothing says which is whose.
#[derive(Default)]
pub struct Review {
    known: Vec<VhostUserDevice>,
    /// How many back ends have been put down to a device.
    claimed: usize,
}

#[derive(Debug, Default, PartialEq)]
pub struct Refusals {
    /// These have no back end that is attached.
    pub certain: Vec<VhostUserDevice>,
    /// These came together, and only some have one.
    suspect: Vec<VhostUserDevice>,
}

impl Review {
    /// Takes the VMM's present `devices`, and how many back ends have been `attached` so far.
    pub fn next(&mut self, devices: &[VhostUserDevice], attached: usize) -> Refusals {
        let new = devices.iter().filter(|it| !self.known.contains(it));
        let (mut suspect, mut certain): (Vec<_>, Vec<_>) =
            (new.cloned()).partition(|it| it.driver.starts_with("vhost-user-fs"));
        let unclaimed = attached.saturating_sub(self.claimed);
        self.claimed += unclaimed.min(suspect.len());
        devices.clone_into(&mut self.known);
        if unclaimed == 0 {
            certain.append(&mut suspect);
        } else if unclaimed >= suspect.len() {
            suspect.clear();
        }
        Refusals { certain, suspect }
    }
}

impl Refusals {
    /// What the operator is told, if anything.
    pub fn message(&self) -> Option<String> {
        let names = |devices: &[VhostUserDevice], joint| {
            let name = |VhostUserDevice { id, driver }: &VhostUserDevice| {
                Some(format!("{driver} {:?}", id.rsplit('/').next()?))
            };
            let names: Vec<_> = devices.iter().filter_map(name).collect();
            (!names.is_empty()).then(|| names.join(joint))
        };
        let certain = names(&self.certain, " and ").map(|it| format!("{it}, to be unplugged"));
        let parts = certain.into_iter().chain(names(&self.suspect, " or "));
        let refused = parts.reduce(|first, second| format!("{first}, and {second}"))?;
        Some(format!("refused {refused}: {RULE}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_is_refused_once_and_unplugged_only_if_it_surely_has_no_back_end() {
        let kinds = ["blk", "fs", "fs", "fs", "fs", "fs"].into_iter().zip('a'..);
        let device = |(kind, id)| VhostUserDevice {
            id: format!("/machine/peripheral/{id}"),
            driver: format!("vhost-user-{kind}"),
        };
        let (all, mut review): (Vec<_>, _) = (kinds.map(device).collect(), Review::default());
        assert_eq!(review.next(&all[..2], 1).certain, all[..1]);
        assert_eq!(review.next(&all[..3], 1).certain, all[2..3]);
        assert_eq!(review.next(&all[..4], 2).message(), None);
        let unsure = review.next(&all, 3);
        assert_eq!(unsure.certain, []);
        let message = format!(r#"refused vhost-user-fs "e" or vhost-user-fs "f": {RULE}"#);
        assert_eq!(unsure.message(), Some(message));
        assert_eq!(review.next(&all, 3), Refusals::default());
    }
}
