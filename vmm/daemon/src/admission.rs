//! Puts VMs on the books, and takes them off again.

use bellows_api::{IMPLICIT_BLOCK, MIB, NewVm, Refusal, Size, VmSpec, conflict, invalid};
use bellows_pager::minimum_dram;
use bellows_policy::Claim;
use bellows_runtime::{Wording, purchase};
use jiff::Timestamp;

use crate::books::{Books, short_of};
use crate::daemon::Daemon;
use crate::entries::{BlockEntry, Handle};
use crate::terms::{Source, Terms};

/// What a pager sets aside for a snapshot, before it has read any of it.
const SNAPSHOT_BYTES: u64 = 4 * MIB;

/// Checks a request for a VM, before anything is booked.
pub fn check(request: &NewVm) -> Result<(VmSpec, Source), Refusal> {
    let (spec, floor) = (VmSpec::of(request)?, request.min_uncompressed);
    let source = match (request.dram, &request.block) {
        (Some(_), Some(_)) => return Err(invalid("block", "give dram or block, not both")),
        (Some(dram), None) => Source::Purchase(Terms {
            objectives: purchase(spec.memory_bytes, dram, floor, Wording::Fields)?,
            ..Terms::default()
        }),
        (None, _) if floor.is_some() => {
            let detail = "min_uncompressed goes with dram; otherwise set it on the block";
            return Err(invalid("min_uncompressed", detail));
        }
        (None, block) => Source::Block(block.clone().unwrap_or_else(|| IMPLICIT_BLOCK.to_owned())),
    };
    Ok((spec, source))
}

/// Keeps room for a VM's metadata free in a running block, until dropped.
pub struct Joining<'a> {
    daemon: &'a Daemon,
    block: &'a str,
    bytes: u64,
}

impl<'a> Joining<'a> {
    pub fn new(daemon: &'a Daemon, block: &'a str, spec: &VmSpec, is_restored: bool) -> Self {
        let metadata = minimum_dram(spec.memory_bytes) - minimum_dram(0)
            + u64::from(is_restored) * SNAPSHOT_BYTES;
        let running = daemon.books.lock().active.contains_key(block);
        let joining = Self {
            daemon,
            block,
            bytes: if running { metadata + MIB } else { 0 },
        };
        joining.book(u64::saturating_add);
        joining
    }

    fn book(&self, change: fn(u64, u64) -> u64) {
        let mut books = self.daemon.books.lock();
        if let Some(entry) = books.blocks.get_mut(self.block) {
            entry.joining = change(entry.joining, self.bytes);
        }
        books.push_objectives(self.block);
    }
}

impl Drop for Joining<'_> {
    fn drop(&mut self) {
        self.book(u64::saturating_sub);
    }
}

impl Books {
    /// Books a new VM into its block, and returns the block's name.
    pub fn admit(
        &mut self,
        name: &str,
        memory_bytes: u64,
        source: &Source,
        reserve: u64,
    ) -> Result<String, Refusal> {
        if self.vms.contains_key(name) {
            let detail = format!("there is a VM named {name:?} already");
            return Err(conflict("name", detail));
        }
        self.transfers.expect_none(name)?;
        match source {
            Source::Purchase(_) if self.blocks.contains_key(name) => {
                let detail = format!(
                    "there is a block named {name:?} already; join it with block, or choose another name"
                );
                Err(conflict("name", detail))
            }
            Source::Purchase(terms) => {
                let new = BlockEntry {
                    terms: *terms,
                    ephemeral: true,
                    created: Some(Timestamp::now()),
                    ..BlockEntry::default()
                };
                self.blocks.insert(name.to_owned(), new);
                let booked = self.book(name, name, memory_bytes, reserve);
                booked.inspect_err(|_| drop(self.blocks.remove(name)))?;
                Ok(name.to_owned())
            }
            Source::Block(block) => {
                (self.book(name, block, memory_bytes, reserve)).map(|()| block.clone())
            }
        }
    }

    /// Sets aside what a VM takes to run in `block`, which is bought if it was not.
    pub fn book(
        &mut self,
        name: &str,
        block: &str,
        memory_bytes: u64,
        reserve: u64,
    ) -> Result<(), Refusal> {
        if self.closing {
            return Err(conflict(None, "the daemon is shutting down"));
        }
        let entry = (self.blocks.get_mut(block))
            .ok_or_else(|| invalid("block", format!("there is no block named {block:?}")))?;
        let sold = entry.terms.objectives.dram_bytes;
        let own_minimum = minimum_dram(memory_bytes);
        let minimum = entry.minimum_dram + own_minimum;
        if block != IMPLICIT_BLOCK && sold < minimum {
            let (dram, minimum) = (Size(sold), Size(minimum));
            let detail =
                format!("block {block:?} has {dram}, and with this VM would need {minimum}");
            return Err(conflict("block", detail));
        }
        let field = if entry.claim.sold < sold {
            "dram"
        } else {
            "block"
        };
        let unsellable = if block == IMPLICIT_BLOCK { minimum } else { 0 };
        let change = |claim: &mut Claim| {
            (claim.sold, claim.unsellable) = (sold, unsellable);
            claim.reserved += reserve;
        };
        (entry.amend(&mut self.ledger, change)).map_err(|shortage| short_of(field, shortage))?;
        entry.vms.insert(name.to_owned(), own_minimum);
        entry.minimum_dram = minimum;
        self.push_objectives(block);
        Ok(())
    }

    /// Gives back what was set aside for a VM that has no process. It stays in its block.
    pub fn unbook(&mut self, name: &str) {
        let Some(vm) = self.vms.get_mut(name) else {
            return;
        };
        let (block, reserved) = (vm.block.clone(), std::mem::take(&mut vm.reserved_bytes));
        let entry = self.blocks.get_mut(&block).expect("it was admitted");
        let minimum = entry.vms.insert(name.to_owned(), 0).unwrap_or(0);
        entry.minimum_dram -= minimum;
        let sold = entry.purchase(&entry.terms);
        entry.adjust(&mut self.ledger, |claim| {
            claim.sold = sold;
            claim.reserved -= reserved;
            claim.unsellable = claim.unsellable.saturating_sub(minimum);
        });
        self.push_objectives(&block);
    }

    /// Makes what is set aside for a VM `bytes`, as far as the host has DRAM for sale. The VM runs
    /// already, so a host that is sold out cannot turn it away.
    pub fn set_reserve(&mut self, name: &str, bytes: u64) {
        let vm = self.vms.get_mut(name).expect("it is on the books");
        let block = self.blocks.get_mut(&vm.block).expect("it was admitted");
        let before = vm.reserved_bytes;
        vm.reserved_bytes = bytes.min(before + self.ledger.available());
        block.adjust(&mut self.ledger, |claim| {
            claim.reserved = claim.reserved - before + vm.reserved_bytes;
        });
        if vm.reserved_bytes < bytes {
            let short_bytes = bytes - vm.reserved_bytes;
            tracing::warn!(
                vm = name,
                short_bytes,
                "no DRAM is left for the kernel's tables"
            );
        }
    }
}

impl Daemon {
    /// Books wrapped VMs for the memory that they have now, which their owners can plug and unplug.
    pub fn follow_plugged_memory(&self, books: &mut Books) {
        let wrapped = (books.vms.iter())
            .filter(|(_, vm)| vm.is_wrapped() && matches!(vm.handle, Handle::Live(..)));
        let sizes = wrapped.map(|(name, vm)| (name.clone(), vm.status().memory_bytes));
        for (name, memory_bytes) in sizes.collect::<Vec<_>>() {
            let block = books.blocks.get_mut(&books.vms[&name].block);
            let (block, minimum) = (block.expect("it was admitted"), minimum_dram(memory_bytes));
            let before = block.vms.insert(name.clone(), minimum);
            if let Some(before) = before.filter(|before| *before != minimum) {
                block.minimum_dram = block.minimum_dram - before + minimum;
                books.set_reserve(&name, self.reserve_for(memory_bytes));
            }
        }
    }

    /// Returns the VM's block once its pager has let go of the VM, which has no process.
    pub fn await_pager(&self, name: &str) -> Option<String> {
        let (block, pager) = {
            let books = self.books.lock();
            let block = books.vms.get(name)?.block.clone();
            let pager = books.active.get(&block).cloned();
            (block, pager)
        };
        // It has by the time that it answers.
        pager.iter().for_each(|pager| pager.refresh());
        Some(block)
    }

    /// Takes a VM that has no process off the books. Returns its block if that went with it.
    pub fn release(&self, name: &str) -> Option<String> {
        let block = self.await_pager(name)?;
        let mut state = self.state.lock();
        // The next daemon clears away whatever cannot be removed now.
        let _ = state.remove_files(name);
        let mut guard = self.books.lock();
        let books = &mut *guard;
        books.unbook(name);
        books.vms.remove(name)?;
        let entry = books.blocks.get_mut(&block)?;
        entry.vms.remove(name);
        let closing = entry.ephemeral && entry.vms.is_empty();
        let _last = closing.then(|| books.close_block(&block));
        books.push_objectives(&block);
        drop(guard);
        if closing {
            let _ = state.remove_block(&block);
        }
        drop(state);
        closing.then_some(block)
    }
}

#[cfg(test)]
mod tests {
    use bellows_api::State;
    use bellows_runtime::{StatusReader, first_status};

    use super::*;
    use crate::entries::VmEntry;
    use crate::serial::Serial;

    #[test]
    fn a_vm_that_runs_gets_what_a_sold_out_host_has_left_and_gives_it_all_back() {
        let (mut books, mut terms) = (Books::new(91 * MIB), Terms::default());
        terms.objectives.dram_bytes = 64 * MIB;
        let block = books.admit("vm", 64 * MIB, &Source::Purchase(terms), 26 * MIB);
        let entry = VmEntry {
            block: block.unwrap(),
            reserved_bytes: 26 * MIB,
            status: StatusReader::new(first_status("vm", 64 * MIB, 0)),
            serial: Serial::new().0,
            handle: Handle::Gone,
            record: None,
            announced: State::Starting,
            is_shutting_down: false,
        };
        books.vms.insert("vm".to_owned(), entry);
        books.set_reserve("vm", 40 * MIB);
        assert_eq!(
            (books.vms["vm"].reserved_bytes, books.ledger.available()),
            (27 * MIB, 0)
        );
        books.unbook("vm");
        assert_eq!(books.ledger.available(), 91 * MIB);
    }
}
