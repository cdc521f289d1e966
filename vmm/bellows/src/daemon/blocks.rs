//! Control blocks: selling DRAM, and changing objectives.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bellows_policy::{Claim, Objectives, Reclaimer, Shortage};

use super::terms::Terms;
use super::{Books, Daemon, conflict, failed, invalid};
use crate::block::Block;
use crate::model::{BlockPatch, BlockStatus, Event, IMPLICIT_BLOCK, NewBlock, Refusal};
use crate::size::Size;
use crate::spec::Name;

/// How long a new VM waits for others to give up its DRAM.
const VACATE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct BlockEntry {
    pub terms: Terms,
    pub claim: Claim,
    pub reclaimer: Reclaimer,
    /// Its VMs, each with the least DRAM that it can run in.
    pub vms: BTreeMap<String, u64>,
    /// The sum of those.
    pub minimum_dram: u64,
    /// The metadata of VMs that are about to join, for which those already there make room.
    pub joining: u64,
    /// It was made for a VM, and goes with its last one.
    pub ephemeral: bool,
}

pub(super) fn short_of(field: &'static str, shortage: Shortage) -> Refusal {
    let Shortage {
        needed_bytes,
        available_bytes,
    } = shortage;
    let (needed, available) = (Size(needed_bytes), Size(available_bytes));
    conflict(
        field,
        format!(
            "this takes {needed} more DRAM, overhead and grace included, and the host has {available} for sale"
        ),
    )
}

fn not_found(name: &str) -> Refusal {
    Refusal::NotFound(format!("there is no block named {name:?}"))
}

impl Books {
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
            let target = objectives
                .dram_bytes
                .saturating_sub(self.blocks[name].joining);
            // A purchase grows only as the implicit block's VMs leave the DRAM.
            let occupied = if name == IMPLICIT_BLOCK {
                0
            } else {
                self.implicit_excess()
            };
            objectives.dram_bytes = target.min(
                target
                    .saturating_sub(occupied)
                    .max(block.summary().dram_bytes),
            );
            block.set_objectives(objectives);
        }
    }

    /// What the implicit block still holds of DRAM that has been sold.
    fn implicit_excess(&self) -> u64 {
        self.active.get(IMPLICIT_BLOCK).map_or(0, |block| {
            block.held_bytes().saturating_sub(self.ledger.unallocated())
        })
    }

    /// Whether a block's VMs have made room for the metadata of those that are joining.
    fn has_room_to_join(&self, name: &str) -> bool {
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
        let returning = entry
            .claim
            .returning
            .min(held.saturating_sub(entry.claim.sold));
        if returning < entry.claim.returning {
            let wanted = Claim {
                returning,
                ..entry.claim
            };
            self.ledger
                .amend(&mut entry.claim, wanted)
                .expect("a smaller claim is always granted");
            self.push_objectives(IMPLICIT_BLOCK);
        }
    }

    /// Takes a block with no VMs off the books. Drop its pager after the lock.
    pub fn close_block(&mut self, name: &str) -> Option<Arc<Block>> {
        if let Some(mut entry) = self.blocks.remove(name) {
            self.ledger
                .amend(&mut entry.claim, Claim::default())
                .expect("a smaller claim is always granted");
        }
        self.push_objectives(IMPLICIT_BLOCK);
        self.active.remove(name)
    }

    pub fn set_terms(&mut self, name: &str, terms: Terms) -> Result<(), Refusal> {
        let running = self.active.contains_key(name);
        let entry = self.blocks.get_mut(name).ok_or_else(|| not_found(name))?;
        let sold = terms.objectives.dram_bytes;
        if name != IMPLICIT_BLOCK && sold < entry.minimum_dram {
            let (dram, minimum) = (Size(sold), Size(entry.minimum_dram));
            return Err(conflict(
                "dram",
                format!("dram of {dram} is below the minimum of {minimum} for the block's VMs"),
            ));
        }
        // Until its pager says otherwise, a running block holds all that it could have taken.
        let held = if running {
            entry.claim.sold + entry.claim.returning
        } else {
            0
        };
        let wanted = Claim {
            sold,
            returning: held.saturating_sub(sold),
            ..entry.claim
        };
        self.ledger
            .amend(&mut entry.claim, wanted)
            .map_err(|shortage| short_of("dram", shortage))?;
        entry.terms = terms;
        self.push_objectives(name);
        Ok(())
    }

    fn block_status(&self, name: &str) -> Option<BlockStatus> {
        let (entry, objectives) = (self.blocks.get(name)?, self.objectives(name)?);
        let summary = self
            .active
            .get(name)
            .map(|block| block.summary())
            .unwrap_or_default();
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
        })
    }
}

impl Daemon {
    /// Every block, the implicit one included, by name.
    pub fn blocks(&self) -> Vec<BlockStatus> {
        let books = self.books.lock();
        let mut blocks: Vec<_> = books
            .blocks
            .keys()
            .filter_map(|name| books.block_status(name))
            .collect();
        drop(books);
        blocks.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        blocks
    }

    pub fn block(&self, name: &str) -> Result<BlockStatus, Refusal> {
        self.books
            .lock()
            .block_status(name)
            .ok_or_else(|| not_found(name))
    }

    pub fn create_block(&self, request: NewBlock) -> Result<BlockStatus, Refusal> {
        let NewBlock {
            name,
            dram,
            keep_unused,
            min_uncompressed,
            pages_per_visit,
            promotion_target_percent,
        } = request;
        name.parse::<Name>()
            .map_err(|error| invalid("name", error))?;
        let terms = Terms::default().with(&BlockPatch {
            dram: Some(dram),
            keep_unused,
            min_uncompressed,
            pages_per_visit,
            promotion_target_percent,
        })?;
        {
            let mut state = self.state.lock();
            let draft = state.draft_block(&name, &terms.record(false));
            let draft = draft.map_err(failed)?;
            let mut books = self.books.lock();
            if books.blocks.contains_key(&name) {
                return Err(conflict(
                    "name",
                    format!("there is a block named {name:?} already"),
                ));
            }
            books.blocks.insert(name.clone(), BlockEntry::default());
            books
                .set_terms(&name, terms)
                .inspect_err(|_| drop(books.close_block(&name)))?;
            drop(books);
            let undo = |_: &_| drop(self.books.lock().close_block(&name));
            draft.commit().map_err(failed).inspect_err(undo)?;
        }
        self.announce(Event::BlockCreated {
            block: name.clone(),
            dram_bytes: terms.objectives.dram_bytes,
        });
        self.block(&name)
    }

    pub fn patch_block(&self, name: &str, patch: &BlockPatch) -> Result<BlockStatus, Refusal> {
        if name == IMPLICIT_BLOCK && patch.dram.is_some() {
            return Err(invalid(
                "dram",
                "the implicit block has whatever DRAM is unsold, so its dram cannot be set",
            ));
        }
        let mut state = self.state.lock();
        let (before, ephemeral) = {
            let books = self.books.lock();
            let entry = books.blocks.get(name).ok_or_else(|| not_found(name))?;
            (entry.terms, entry.ephemeral)
        };
        let terms = before.with(patch)?;
        let draft = state.draft_block(name, &terms.record(ephemeral));
        let draft = draft.map_err(failed)?;
        self.books.lock().set_terms(name, terms)?;
        let undo = |_: &_| drop(self.books.lock().set_terms(name, before));
        draft.commit().map_err(failed).inspect_err(undo)?;
        let status = self.block(name)?;
        self.announce(Event::BlockChanged {
            block: name.to_owned(),
            dram_bytes: status.dram_bytes,
            keep_unused_bytes: status.keep_unused_bytes,
            min_uncompressed_bytes: status.min_uncompressed_bytes,
            pages_per_visit: status.pages_per_visit,
            promotion_target_percent: status.promotion_target_percent,
        });
        Ok(status)
    }

    pub fn delete_block(&self, name: &str) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        let books = self.books.lock();
        let entry = books.blocks.get(name).ok_or_else(|| not_found(name))?;
        if name == IMPLICIT_BLOCK {
            return Err(conflict(None, "the implicit block cannot be deleted"));
        }
        if let Some(vm) = entry.vms.keys().next() {
            return Err(conflict(
                None,
                format!("block {name:?} still has VMs, such as {vm:?}"),
            ));
        }
        drop(books);
        state.remove_block(name).map_err(failed)?;
        let pager = self.books.lock().close_block(name);
        self.announce(Event::BlockDeleted {
            block: name.to_owned(),
        });
        drop(state);
        drop(pager);
        Ok(())
    }

    /// Waits until other VMs have left the DRAM that a new one in `block` will take.
    pub(super) fn wait_for_vacancy(&self, block: &str) -> Result<(), Refusal> {
        let deadline = Instant::now() + VACATE_TIMEOUT;
        let vacant = |books: &Books| books.implicit_excess() == 0 && books.has_room_to_join(block);
        while !vacant(&self.books.lock()) {
            if Instant::now() > deadline {
                return Err(conflict(
                    None,
                    "other VMs have not given the DRAM back yet; try again",
                ));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}
