//! What an operator can set for a block, and which values make sense.

use bellows_policy::{Objectives, PAGE_BYTES};

use super::invalid;
use crate::model::{BlockPatch, Refusal};
use crate::size::Size;
use crate::state::BlockRecord;

const DEFAULT_PAGES_PER_VISIT: u32 = 256;
const MAX_PAGES_PER_VISIT: u32 = 4096;
const MAX_PROMOTION_TARGET: f64 = 1000.0;
/// Far above any host, and far below where sums overflow.
const MAX_OBJECTIVE: u64 = 1 << 50;

/// What the operator has set for a block.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Terms {
    /// The implicit block's `dram_bytes` is zero here: it has whatever is unallocated.
    pub objectives: Objectives,
    pub pages_per_visit: u32,
    /// The automatic mode is on if this is above zero.
    pub promotion_target_percent: f64,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            objectives: Objectives::new(0),
            pages_per_visit: DEFAULT_PAGES_PER_VISIT,
            promotion_target_percent: 0.0,
        }
    }
}

impl Terms {
    pub fn record(self, ephemeral: bool) -> BlockRecord {
        BlockRecord {
            dram_bytes: self.objectives.dram_bytes,
            keep_unused_bytes: self.objectives.keep_unused_bytes,
            min_uncompressed_bytes: self.objectives.min_uncompressed_bytes,
            pages_per_visit: self.pages_per_visit,
            promotion_target_percent: self.promotion_target_percent,
            ephemeral,
        }
    }

    /// The terms of a record, checked like a request's.
    pub fn restore(record: &BlockRecord) -> Result<Self, Refusal> {
        Self::default().with(&BlockPatch {
            dram: (record.dram_bytes > 0).then_some(Size(record.dram_bytes)),
            keep_unused: Some(Size(record.keep_unused_bytes)),
            min_uncompressed: Some(Size(record.min_uncompressed_bytes)),
            pages_per_visit: Some(record.pages_per_visit),
            promotion_target_percent: Some(record.promotion_target_percent),
        })
    }

    /// These terms with a patch applied, if each value in it makes sense.
    pub fn with(mut self, patch: &BlockPatch) -> Result<Self, Refusal> {
        let objectives = &mut self.objectives;
        for (field, size, objective) in [
            ("dram", patch.dram, &mut objectives.dram_bytes),
            (
                "keep_unused",
                patch.keep_unused,
                &mut objectives.keep_unused_bytes,
            ),
            (
                "min_uncompressed",
                patch.min_uncompressed,
                &mut objectives.min_uncompressed_bytes,
            ),
        ] {
            let Some(size) = size else { continue };
            if size.0 > MAX_OBJECTIVE {
                return Err(invalid(
                    field,
                    format!(
                        "{field} of {size} is above the maximum of {}",
                        Size(MAX_OBJECTIVE)
                    ),
                ));
            }
            *objective = size.0 / PAGE_BYTES * PAGE_BYTES;
        }
        if patch.dram.is_some() && objectives.dram_bytes == 0 {
            return Err(invalid(
                "dram",
                "dram is at least 4 KiB; a bare number is bytes",
            ));
        }
        let (dram, uncompressed) = (
            Size(objectives.dram_bytes),
            Size(objectives.min_uncompressed_bytes),
        );
        if dram.0 > 0 && uncompressed.0 > dram.0 {
            let field = if patch.min_uncompressed.is_some() {
                "min_uncompressed"
            } else {
                "dram"
            };
            return Err(invalid(
                field,
                format!("min_uncompressed of {uncompressed} is more than dram of {dram}"),
            ));
        }
        self.pages_per_visit = patch.pages_per_visit.unwrap_or(self.pages_per_visit);
        if !(1..=MAX_PAGES_PER_VISIT).contains(&self.pages_per_visit) {
            let detail = format!(
                "pages_per_visit is 1 to {MAX_PAGES_PER_VISIT}, not {}",
                self.pages_per_visit
            );
            return Err(invalid("pages_per_visit", detail));
        }
        if let Some(target) = patch.promotion_target_percent {
            if !(0.0..=MAX_PROMOTION_TARGET).contains(&target) {
                let detail = format!(
                    "promotion_target_percent is 0 to {MAX_PROMOTION_TARGET}, not {target}"
                );
                return Err(invalid("promotion_target_percent", detail));
            }
            self.promotion_target_percent = target;
        }
        Ok(self)
    }
}
