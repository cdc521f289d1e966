//! What an operator can set for a block, and which values make sense.

use bellows_api::{BlockPatch, Refusal, Size, invalid};
use bellows_policy::Objectives;
use bellows_runtime::{Wording, amend};

use crate::state::BlockRecord;

const DEFAULT_PAGES_PER_VISIT: u32 = 256;
const MAX_PAGES_PER_VISIT: u32 = 4096;
const MAX_PROMOTION_TARGET: f64 = 1000.0;

/// Where a new VM's DRAM comes from.
pub enum Source {
    Purchase(Terms),
    Block(String),
}

/// What the operator has set for a block.
#[derive(Clone, Copy, PartialEq)]
pub struct Terms {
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
    /// The terms of a record, checked like a request's.
    pub fn restore(record: &BlockRecord) -> Result<Self, Refusal> {
        Self::default().with(&BlockPatch {
            dram: (record.dram_bytes > 0).then_some(Size(record.dram_bytes)),
            keep_unused: Some(Size(record.keep_unused_bytes)),
            min_uncompressed: Some(Size(record.min_uncompressed_bytes)),
            pages_per_visit: Some(record.pages_per_visit),
            promotion_target_percent: Some(record.promotion_target_percent),
            ..BlockPatch::default()
        })
    }

    /// These terms with a patch applied, if each value in it makes sense.
    pub fn with(mut self, patch: &BlockPatch) -> Result<Self, Refusal> {
        self.objectives = amend(self.objectives, patch, Wording::Fields)?;
        let pages = patch.pages_per_visit.unwrap_or(self.pages_per_visit);
        if !(1..=MAX_PAGES_PER_VISIT).contains(&pages) {
            let detail = format!("pages_per_visit is 1 to {MAX_PAGES_PER_VISIT}, not {pages}");
            return Err(invalid("pages_per_visit", detail));
        }
        self.pages_per_visit = pages;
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
