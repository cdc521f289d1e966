//! The books: every block and VM, and what each has of the host's DRAM.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use bellows_api::{
    BlockStatus, HostStatus, IMPLICIT_BLOCK, NewVm, Refusal, Size, VmStatus, conflict,
};
use bellows_policy::{Claim, Ledger, Objectives, Reclaimer, Shortage};
use bellows_runtime::{Block, Summary};

use crate::entries::{BlockEntry, VmEntry};
use crate::terms::Terms;
use crate::transfers::Transfers;

pub struct Books {
    pub ledger: Ledger,
    pub blocks: HashMap<String, BlockEntry>,
    /// The blocks that have a pager. Periodic work covers these alone.
    pub active: HashMap<String, Arc<Block>>,
    pub vms: BTreeMap<String, VmEntry>,
    pub transfers: Transfers,
    /// The host's counters, and its sums over the active blocks as of the last look.
    pub tally: HostStatus,
    pub closing: bool,
}

pub fn short_of(field: &'static str, shortage: Shortage) -> Refusal {
    let (needed, available) = (Size(shortage.needed_bytes), Size(shortage.available_bytes));
    let detail = format!(
        "this takes {needed} more DRAM, overhead and grace included, and the host has {available} for sale"
    );
    conflict(field, detail)
}

fn no_such_vm(name: &str) -> Refusal {
    Refusal::NotFound(format!("there is no VM named {name:?}"))
}

pub fn busy(name: &str) -> Refusal {
    conflict(
        None,
        format!("VM {name:?} is being started or deleted; try again"),
    )
}

pub fn not_ours(name: &str, advice: &str) -> Refusal {
    conflict(None, format!("VM {name:?} is wrapped; {advice}"))
}

pub fn no_such_block(name: &str) -> Refusal {
    Refusal::NotFound(format!("there is no block named {name:?}"))
}

impl Books {
    pub fn new(dram_bytes: u64) -> Self {
        Self {
            ledger: Ledger::new(dram_bytes),
            blocks: HashMap::from([(IMPLICIT_BLOCK.to_owned(), BlockEntry::default())]),
            active: HashMap::new(),
            vms: BTreeMap::new(),
            transfers: Transfers::default(),
            tally: HostStatus::default(),
            closing: false,
        }
    }

    pub fn vm(&self, name: &str) -> Result<&VmEntry, Refusal> {
        self.vms.get(name).ok_or_else(|| no_such_vm(name))
    }

    pub fn vm_mut(&mut self, name: &str) -> Result<&mut VmEntry, Refusal> {
        self.vms.get_mut(name).ok_or_else(|| no_such_vm(name))
    }

    /// A VM whose run state may be changed: no transfer has it, and no other host may be running it.
    pub fn vm_to_steer(&mut self, name: &str) -> Result<&mut VmEntry, Refusal> {
        let hold = self.vm(name)?.record.as_ref().and_then(|it| it.hold(name));
        self.transfers.expect_none(name)?;
        match hold {
            Some(reason) => Err(conflict(None, format!("VM {name:?} is held: {reason}"))),
            None => self.vm_mut(name),
        }
    }

    /// What a VM is started from.
    pub fn definition(&self, name: &str) -> Result<NewVm, Refusal> {
        let record = self.vm(name)?.record.as_ref().ok_or_else(|| busy(name))?;
        let detail =
            "was created by a Bellows that kept no definitions; delete it and create it anew";
        match &record.definition {
            Some(definition) => Ok(definition.clone()),
            None if record.wrapped => Err(not_ours(name, "only whoever wrapped it can start it")),
            None => Err(conflict(None, format!("VM {name:?} {detail}"))),
        }
    }

    /// Once a VM has ended, no supervisor follows its block's purchase.
    pub fn vm_status(&self, entry: &VmEntry) -> VmStatus {
        let mut status = entry.status();
        if let Some(objectives) = self.objectives(&entry.block)
            && status.state.has_ended()
        {
            status.dram_bytes = objectives.dram_bytes;
        }
        status
    }

    /// What a block's pager should enforce.
    pub fn objectives(&self, name: &str) -> Option<Objectives> {
        let mut objectives = self.blocks.get(name)?.terms.objectives;
        if name == IMPLICIT_BLOCK {
            objectives.dram_bytes = self.ledger.unallocated();
        }
        Some(objectives)
    }

    /// Tells a block's pager of a change, and the implicit block's, which every change affects.
    pub fn push_objectives(&self, name: &str) {
        for name in [IMPLICIT_BLOCK, name] {
            let (Some(block), Some(mut objectives)) =
                (self.active.get(name), self.objectives(name))
            else {
                continue;
            };
            let reclaimed = self.blocks[name].reclaimer.keep_unused();
            objectives.keep_unused_bytes = objectives.keep_unused_bytes.max(reclaimed);
            let target = (objectives.dram_bytes).saturating_sub(self.blocks[name].joining);
            // A purchase grows only as the implicit block's VMs leave the DRAM.
            let occupied = match name {
                IMPLICIT_BLOCK => 0,
                _ => self.implicit_excess(),
            };
            let vacant = target.saturating_sub(occupied);
            objectives.dram_bytes = target.min(vacant.max(block.summary().dram_bytes));
            block.set_objectives(objectives);
        }
    }

    /// What the implicit block still holds of DRAM that has been sold.
    pub fn implicit_excess(&self) -> u64 {
        self.active.get(IMPLICIT_BLOCK).map_or(0, |block| {
            block.held_bytes().saturating_sub(self.ledger.unallocated())
        })
    }

    /// Whether a block's VMs have made room for the metadata of those that are joining.
    pub fn has_room_to_join(&self, name: &str) -> bool {
        let (Some(block), Some(objectives)) = (self.active.get(name), self.objectives(name)) else {
            return true;
        };
        block.held_bytes() + self.blocks[name].joining <= objectives.dram_bytes
    }

    /// Takes note of what a shrinking block has given back.
    pub fn collect_returns(&mut self, name: &str) {
        let held = self.active.get(name).map_or(0, |block| block.held_bytes());
        let Some(entry) = self.blocks.get_mut(name) else {
            return;
        };
        let excess = held.saturating_sub(entry.claim.sold);
        if excess < entry.claim.returning {
            entry.adjust(&mut self.ledger, |claim| claim.returning = excess);
            self.push_objectives(IMPLICIT_BLOCK);
        }
    }

    /// Takes out the pagers that no VM holds any more. Drop them after the lock.
    pub fn retire_idle_pagers(&mut self) -> Vec<Arc<Block>> {
        // One that is between two boots will need its pager again.
        let is_booked =
            |name: &str| (self.blocks.get(name)).is_some_and(|it: &BlockEntry| it.minimum_dram > 0);
        let is_idle = |name: &String, block: &mut Arc<Block>| {
            Arc::strong_count(block) == 1 && (self.closing || !is_booked(name.as_str()))
        };
        let (names, idle): (Vec<_>, _) = self.active.extract_if(is_idle).unzip();
        for name in names {
            self.collect_returns(&name);
            if let Some(entry) = self.blocks.get_mut(&name) {
                entry.reclaimer = Reclaimer::default();
            }
        }
        idle
    }

    /// Takes a block with no VMs off the books. Drop its pager after the lock.
    pub fn close_block(&mut self, name: &str) -> Option<Arc<Block>> {
        if let Some(mut entry) = self.blocks.remove(name) {
            entry.adjust(&mut self.ledger, |claim| *claim = Claim::default());
        }
        self.push_objectives(IMPLICIT_BLOCK);
        self.active.remove(name)
    }

    pub fn set_terms(&mut self, name: &str, terms: Terms) -> Result<(), Refusal> {
        let running = self.active.contains_key(name);
        let entry = self
            .blocks
            .get_mut(name)
            .ok_or_else(|| no_such_block(name))?;
        let sold = entry.purchase(&terms);
        if name != IMPLICIT_BLOCK && sold < entry.minimum_dram {
            let (dram, minimum) = (Size(sold), Size(entry.minimum_dram));
            let detail =
                format!("dram of {dram} is below the minimum of {minimum} for the block's VMs");
            return Err(conflict("dram", detail));
        }
        // Until its pager says otherwise, a running block holds all that it could have taken.
        let could_hold = entry.claim.sold + entry.claim.returning;
        let held = if running { could_hold } else { 0 };
        let change = |it: &mut Claim| (it.sold, it.returning) = (sold, held.saturating_sub(sold));
        (entry.amend(&mut self.ledger, change)).map_err(|shortage| short_of("dram", shortage))?;
        entry.terms = terms;
        self.push_objectives(name);
        Ok(())
    }

    pub fn block_status(&self, name: &str) -> Option<BlockStatus> {
        let (entry, objectives) = (self.blocks.get(name)?, self.objectives(name)?);
        let summary = (self.active.get(name)).map_or_else(Summary::default, |it| it.summary());
        Some(BlockStatus {
            name: name.to_owned(),
            dram_bytes: objectives.dram_bytes,
            keep_unused_bytes: objectives.keep_unused_bytes,
            min_uncompressed_bytes: objectives.min_uncompressed_bytes,
            pages_per_visit: entry.terms.pages_per_visit,
            promotion_target_percent: entry.terms.promotion_target_percent,
            reclaimed_bytes: entry.reclaimed_bytes(&summary),
            used_bytes: summary.used_bytes,
            unused_bytes: (objectives.dram_bytes + summary.grace_bytes).cast_signed()
                - summary.used_bytes.cast_signed(),
            borrowed_bytes: summary.used_bytes.saturating_sub(objectives.dram_bytes),
            grace_bytes: summary.grace_bytes,
            rung: summary.rung,
            compressed_page_accesses: summary.compressed_page_accesses,
            compressed_memory_faults: summary.compressed_memory_faults,
            promoted_pages: summary.work.promoted_pages,
            passed_over_pages: summary.work.passed_over_pages,
            offloaded_batches: summary.work.offloaded_batches,
            offload_fallbacks: summary.work.offload_fallbacks,
            pager_cpu_seconds: summary.work.cpu.as_secs_f64(),
            vms: entry.vms.keys().cloned().collect(),
            labels: entry.labels.clone(),
        })
    }
}
