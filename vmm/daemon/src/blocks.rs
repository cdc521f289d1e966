//! Control blocks: selling DRAM, and changing objectives.

use std::thread;
use std::time::{Duration, Instant};

use bellows_api::{
    BlockPatch, BlockStatus, Event, IMPLICIT_BLOCK, Name, NewBlock, Refusal, conflict, failed,
    invalid,
};
use jiff::Timestamp;

use crate::books::{Books, no_such_block};
use crate::daemon::Daemon;
use crate::entries::BlockEntry;
use crate::terms::Terms;

/// How long a new VM waits for others to give up its DRAM.
const VACATE_TIMEOUT: Duration = Duration::from_secs(30);

impl Daemon {
    /// Every block, the implicit one included, by name.
    pub fn blocks(&self) -> Vec<BlockStatus> {
        let books = self.books.lock();
        let status = |name: &String| books.block_status(name);
        let mut blocks: Vec<_> = books.blocks.keys().filter_map(status).collect();
        drop(books);
        blocks.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        blocks
    }

    pub fn block(&self, name: &str) -> Result<BlockStatus, Refusal> {
        let status = self.books.lock().block_status(name);
        status.ok_or_else(|| no_such_block(name))
    }

    pub fn create_block(&self, request: NewBlock) -> Result<BlockStatus, Refusal> {
        let name = request.name;
        (name.parse::<Name>()).map_err(|error| invalid("name", error))?;
        let terms = Terms::default().with(&BlockPatch {
            dram: Some(request.dram),
            keep_unused: request.keep_unused,
            min_uncompressed: request.min_uncompressed,
            pages_per_visit: request.pages_per_visit,
            promotion_target_percent: request.promotion_target_percent,
            ..BlockPatch::default()
        })?;
        let entry = BlockEntry {
            created: Some(Timestamp::now()),
            labels: request.labels,
            ..BlockEntry::default()
        };
        {
            let mut state = self.state.lock();
            let draft = state.draft_block(&name, &entry.record(terms));
            let draft = draft.map_err(failed)?;
            let mut books = self.books.lock();
            if books.blocks.contains_key(&name) {
                let detail = format!("there is a block named {name:?} already");
                return Err(conflict("name", detail));
            }
            books.blocks.insert(name.clone(), entry);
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
            let detail =
                "the implicit block has whatever DRAM is unsold, so its dram cannot be set";
            return Err(invalid("dram", detail));
        }
        let mut state = self.state.lock();
        let (before, terms, mut record) = {
            let books = self.books.lock();
            let entry = books.blocks.get(name).ok_or_else(|| no_such_block(name))?;
            let terms = entry.terms.with(patch)?;
            (entry.terms, terms, entry.record(terms))
        };
        record.labels = (record.labels.with(&patch.labels)).map_err(|e| invalid("labels", e))?;
        let draft = state.draft_block(name, &record);
        let draft = draft.map_err(failed)?;
        self.books.lock().set_terms(name, terms)?;
        let undo = |_: &_| drop(self.books.lock().set_terms(name, before));
        draft.commit().map_err(failed).inspect_err(undo)?;
        if let Some(entry) = self.books.lock().blocks.get_mut(name) {
            entry.labels = record.labels;
        }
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
        let entry = books.blocks.get(name).ok_or_else(|| no_such_block(name))?;
        if name == IMPLICIT_BLOCK {
            return Err(conflict(None, "the implicit block cannot be deleted"));
        }
        if let Some(vm) = entry.vms.keys().next() {
            let detail = format!("block {name:?} still has VMs, such as {vm:?}");
            return Err(conflict(None, detail));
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
    pub fn wait_for_vacancy(&self, block: &str) -> Result<(), Refusal> {
        let deadline = Instant::now() + VACATE_TIMEOUT;
        let vacant = |books: &Books| books.implicit_excess() == 0 && books.has_room_to_join(block);
        while !vacant(&self.books.lock()) {
            if Instant::now() > deadline {
                let detail = "other VMs have not given the DRAM back yet; try again";
                return Err(conflict(None, detail));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }
}
