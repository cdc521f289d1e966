//! Empties a host: each VM moves to another, or else is suspended.

use bellows_api::{Drain, Drained, Refusal, Suspend};

use super::moving::Peer;
use crate::daemon::Daemon;

impl Daemon {
    /// Takes the VMs one after another, so that each has the link and the disk to itself.
    pub fn drain(&self, request: &Drain) -> Result<Vec<Drained>, Refusal> {
        let (token, ca) = (request.token.as_deref(), request.ca.as_deref());
        let peer = |to: &String| Peer::new(to, token, ca, &self.settings.credentials);
        let mut peers: Vec<_> = request.to.iter().map(peer).collect::<Result<_, _>>()?;
        let mut outcomes: Vec<Drained> = Vec::new();
        // A VM may be started meanwhile.
        while let Some(vm) = (self.vms().into_iter())
            .find(|vm| !vm.state.has_ended() && outcomes.iter().all(|it| it.vm != vm.name))
        {
            let drained = self.evict(vm.name, &mut peers, request.block.as_ref());
            // One that has ended by itself meanwhile is no failure.
            let has_ended = || {
                self.vm(&drained.vm)
                    .ok()
                    .is_none_or(|it| it.state.has_ended())
            };
            if drained.outcome != Drained::REMAINS || !has_ended() {
                outcomes.push(drained);
            }
        }
        Ok(outcomes)
    }

    fn evict(&self, vm: String, peers: &mut [Peer], block: Option<&String>) -> Drained {
        let mut reasons = Vec::new();
        let mut worked = |outcome: Result<(), Refusal>| {
            (outcome.map_err(|refusal| reasons.push(refusal.to_string()))).is_ok()
        };
        let to = peers.iter_mut().find_map(|peer| {
            worked(self.send(&vm, peer, None, block).map(drop)).then(|| peer.to_string())
        });
        let outcome = match to {
            Some(_) => "migrated",
            None if worked(self.suspend(&vm, Suspend { temporary: true }).map(drop)) => "suspended",
            None => Drained::REMAINS,
        };
        reasons.dedup();
        Drained {
            vm,
            outcome: outcome.to_owned(),
            reason: (to.is_none() && !reasons.is_empty()).then(|| reasons.join("; ")),
            to,
        }
    }
}
