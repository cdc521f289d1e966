//! What the books hold of one block, and of one VM.

use std::collections::BTreeMap;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bellows_api::{Labels, State, VmStatus};
use bellows_policy::{Claim, Ledger, Reclaimer, Shortage};
use bellows_runtime::{StatusReader, Summary, Vm};
use jiff::Timestamp;

use crate::serial::{Serial, Writer};
use crate::state::{BlockRecord, VmRecord};
use crate::terms::Terms;

pub const SUSPENDED: &str = "suspended";

#[derive(Default)]
pub struct BlockEntry {
    pub terms: Terms,
    pub claim: Claim,
    pub reclaimer: Reclaimer,
    /// Its VMs, each with the least DRAM that it can run in, or 0 while it does not run.
    pub vms: BTreeMap<String, u64>,
    /// The sum of those.
    pub minimum_dram: u64,
    /// The metadata of VMs that are about to join, for which those already there make room.
    pub joining: u64,
    /// It was made for a VM, and goes with its last one.
    pub ephemeral: bool,
    pub created: Option<Timestamp>,
    pub labels: Labels,
}

impl BlockEntry {
    /// What the state directory would hold of it under `terms`.
    pub fn record(&self, terms: Terms) -> BlockRecord {
        BlockRecord {
            dram_bytes: terms.objectives.dram_bytes,
            keep_unused_bytes: terms.objectives.keep_unused_bytes,
            min_uncompressed_bytes: terms.objectives.min_uncompressed_bytes,
            pages_per_visit: terms.pages_per_visit,
            promotion_target_percent: terms.promotion_target_percent,
            ephemeral: self.ephemeral,
            created: self.created,
            labels: self.labels.clone(),
        }
    }

    /// What it takes of the host under `terms`. A block that was made for a VM takes nothing while none runs.
    pub fn purchase(&self, terms: &Terms) -> u64 {
        match self.ephemeral && self.minimum_dram == 0 {
            true => 0,
            false => terms.objectives.dram_bytes,
        }
    }

    /// Changes its claim, if the ledger can grant that.
    pub fn amend(
        &mut self,
        ledger: &mut Ledger,
        change: impl FnOnce(&mut Claim),
    ) -> Result<(), Shortage> {
        let mut wanted = self.claim;
        change(&mut wanted);
        ledger.amend(&mut self.claim, wanted)
    }

    /// Like [`Self::amend`], for a change that takes no more than is available.
    pub fn adjust(&mut self, ledger: &mut Ledger, change: impl FnOnce(&mut Claim)) {
        self.amend(ledger, change).expect("the DRAM is there");
    }

    /// As much of what the host asks for as the block has left unused.
    pub fn reclaimed_bytes(&self, summary: &Summary) -> u64 {
        let unused = summary.dram_bytes.saturating_sub(summary.used_bytes);
        unused.min(self.reclaimer.keep_unused())
    }
}

pub enum Handle {
    /// It is being started or deleted.
    Busy,
    /// The same, and its VMM has yet to be heard of on this link to its wrapper.
    Awaited(UnixStream),
    /// The writer keeps its console open from one boot to the next.
    Live(Vm, Writer),
    /// It has ended, and nothing is set aside for it.
    Gone,
}

pub struct VmEntry {
    pub block: String,
    /// Its part of what its block has reserved.
    pub reserved_bytes: u64,
    pub status: StatusReader,
    pub serial: Arc<Serial>,
    pub handle: Handle,
    /// What the state directory has.
    pub record: Option<VmRecord>,
    /// The state that listeners last heard of.
    pub announced: State,
    /// Its guest has been asked to shut down since it last booted.
    pub is_shutting_down: bool,
}

impl VmEntry {
    pub fn status(&self) -> VmStatus {
        let (status, record) = (self.status.read().at_present(), self.record.as_ref());
        let suspended = record.is_some_and(|it| it.suspended);
        VmStatus {
            block: Some(self.block.clone()),
            reserved_bytes: self.reserved_bytes,
            autostart: record.is_some_and(VmRecord::has_autostart),
            labels: record.map(|it| it.labels.clone()).unwrap_or_default(),
            suspended,
            handed_to: record.and_then(|it| it.handed_to.clone()),
            reason: match suspended && status.state == State::Stopped {
                true => Some(SUSPENDED.to_owned()),
                false => status.reason,
            },
            ..status
        }
    }

    /// Whether no request is starting or deleting it.
    pub fn is_settled(&self) -> bool {
        !matches!(self.handle, Handle::Busy | Handle::Awaited(_))
    }

    /// Whether its VMM has gone, and nobody has begun to launch the next.
    pub fn is_between_boots(&self) -> bool {
        matches!(&self.handle, Handle::Live(vm, _) if vm.is_between_boots())
    }

    /// Whether its operator wants it paused, whatever else may be keeping it so.
    pub fn is_paused_on_request(&self) -> bool {
        match &self.handle {
            // The wish is read by replacing it, which a guest that stands still cannot notice.
            Handle::Live(vm, _) if self.state() == State::Paused => {
                let wish = vm.set_paused(true);
                vm.set_paused(wish);
                wish
            }
            _ => false,
        }
    }

    pub fn is_wrapped(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.wrapped)
    }

    pub fn state(&self) -> State {
        self.status.state()
    }
}
