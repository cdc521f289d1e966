//! Carries on from the records of the last daemon, and adopts the VMs that still run.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use bellows_api::{IMPLICIT_BLOCK, Size, State, VmStatus, guest_memory};
use bellows_drivers::{kill_vmm, known_name};
use bellows_pager::VmOptions;
use bellows_process::lock;
use bellows_runtime::{Adoptee, Block, Orphan, StatusReader, first_status, pager_options};

use crate::books::Books;
use crate::daemon::Daemon;
use crate::entries::{Handle, VmEntry};
use crate::serial::Serial;
use crate::state::{Records, StateDir, VmRecord};
use crate::terms::Terms;

const ENDED_UNSEEN: &str = "the VMM ended while no daemon was running";

/// The status of a VM if it no longer runs, and what its pager needs to know if it does.
fn recall(name: &str, record: &VmRecord) -> (VmStatus, VmOptions) {
    let (state, reason) = match &record.ending {
        Some(ending) if ending.failed => (State::Failed, &*ending.reason),
        Some(ending) => (State::Stopped, &*ending.reason),
        None => (State::Failed, ENDED_UNSEEN),
    };
    let mut status = first_status(name, record.memory_bytes, 0);
    (status.state, status.reason) = (state, Some(reason.to_owned()));
    status.vmm = known_name(&record.vmm);
    status.wrapped = record.wrapped;
    let mut options = pager_options(&mut status, record.format, record.spill_quota_bytes);
    options.direct_io = record.direct_io;
    (status, options)
}

impl Books {
    /// Sells again what was sold, and enters every VM as ended. Only those that are `running` take DRAM.
    fn restore(&mut self, records: &Records, running: &[&String], reserve: u64) -> Result<()> {
        let cannot = |kind: &str, name: &str, why: &dyn std::fmt::Display| {
            anyhow!("cannot restore {kind} {name:?}: {why:#}")
        };
        for (name, record) in &records.blocks {
            if record.ephemeral && !records.vms.values().any(|vm| vm.block == *name) {
                continue;
            }
            let entry = self.blocks.entry(name.clone()).or_default();
            (entry.ephemeral, entry.created) = (record.ephemeral, record.created);
            entry.labels = record.labels.clone();
            Terms::restore(record)
                .and_then(|terms| self.set_terms(name, terms))
                .map_err(|refusal| cannot("block", name, &refusal))?;
        }
        for (name, record) in &records.vms {
            guest_memory(Size(record.memory_bytes)).map_err(|e| cannot("VM", name, &e))?;
            let runs = running.contains(&name);
            match self.blocks.get_mut(&record.block) {
                Some(block) if !runs => _ = block.vms.insert(name.clone(), 0),
                _ => (self.book(name, &record.block, record.memory_bytes, reserve))
                    .map_err(|refusal| cannot("VM", name, &refusal))?,
            }
            let (mut status, _) = recall(name, record);
            status.dram_bytes = self.objectives(&record.block).map_or(0, |o| o.dram_bytes);
            let entry = VmEntry {
                block: record.block.clone(),
                reserved_bytes: if runs { reserve } else { 0 },
                announced: status.state,
                status: StatusReader::new(status),
                serial: Serial::new().0,
                handle: Handle::Gone,
                record: Some(record.clone()),
                is_shutting_down: false,
            };
            self.vms.insert(name.clone(), entry);
        }
        Ok(())
    }

    /// Books what an adopted block still holds above a purchase that was lowered.
    fn book_returning(&mut self, name: &str, held_bytes: u64) {
        if let Some(entry) = self.blocks.get_mut(name).filter(|_| name != IMPLICIT_BLOCK) {
            let excess = held_bytes.saturating_sub(entry.claim.sold);
            let returning = excess.min(self.ledger.available());
            entry.adjust(&mut self.ledger, |claim| claim.returning = returning);
        }
    }
}

impl Daemon {
    /// Nothing is changed, on the disk or in a VM, until all is known to be readable and to fit.
    pub fn carry_on(&self, records: &Records) -> Result<()> {
        let mut state = self.state.lock();
        let mut by_block: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let may_run = |name, it: &VmRecord| it.ending.is_none() && records.leases.contains(name);
        for (name, record) in records.vms.iter().filter(|(name, it)| may_run(*name, it)) {
            let found = state.lease(name).and_then(|lease| {
                known_name(&record.vmm).context("its VMM is of an unknown kind")?;
                Orphan::find(&lease, record.store_fd)
            });
            if let Some(orphan) = found.with_context(|| format!("cannot adopt VM {name:?}"))? {
                // The implicit block comes last, since it has what the others leave.
                let order = (record.block == IMPLICIT_BLOCK, record.block.as_str());
                let orphans = by_block.entry(order).or_default();
                orphans.push((name, record, orphan));
            }
        }
        let running: Vec<_> = by_block
            .values()
            .flatten()
            .map(|(name, ..)| *name)
            .collect();
        (self
            .books
            .lock()
            .restore(records, &running, self.reserved_per_vm()))
        .context("the state directory does not fit these settings")?;
        for name in running {
            let bytes = self.reserve_for(records.vms[name].memory_bytes);
            self.books.lock().set_reserve(name, bytes);
        }

        self.clear_away(&mut state, records)?;
        for ((_, block), orphans) in by_block {
            self.adopt_block(block, orphans)
                .with_context(|| format!("cannot adopt block {block:?}"))?;
        }
        let books = self.books.lock();
        let pagers = books.active.values().map(|block| block.summary().pager_pid);
        self.launcher.forget_all_but(&pagers.collect::<Vec<_>>());
        Ok(())
    }

    /// Ends the VMs whose start was never confirmed or whose deletion had begun, and their blocks.
    fn clear_away(&self, state: &mut StateDir, records: &Records) -> Result<()> {
        for name in &records.leases {
            let record = records.vms.get(name);
            if record.is_none_or(|it| it.ending.is_some())
                && let Some((pid, vmm)) = lock::holder(state.lease(name)?)?
            {
                kill_vmm(pid, &vmm, None);
            }
            match record {
                None => state.remove_files(name)?,
                Some(record) if !record.suspended => state.remove_image(name)?,
                Some(_) => {}
            }
        }
        let books = self.books.lock();
        let mut names = records.blocks.keys();
        names.try_for_each(|name| match books.blocks.contains_key(name) {
            true => Ok(()),
            false => state.remove_block(name),
        })
    }

    fn adopt_block(&self, name: &str, orphans: Vec<(&String, &VmRecord, Orphan)>) -> Result<()> {
        let cgroup = orphans[0].1.cgroup.clone();
        let (mut members, mut adoptees) = (Vec::new(), Vec::new());
        for (vm, record, orphan) in orphans {
            let (mut status, options) = recall(vm, record);
            status.block = Some(name.to_owned());
            let (serial, writer) = Serial::new();
            let (spill_dir, output) = (&self.settings.spill_dir, Box::new(writer.clone()));
            let (mut adoptee, banks) = Adoptee::new(orphan, status, options, spill_dir, output)?;
            if let Some(reason) = record.hold(vm) {
                adoptee.hold(reason);
            }
            members.extend(banks);
            adoptees.push((vm, serial, writer, adoptee));
        }
        let objectives = self.books.lock().objectives(name);
        let objectives = objectives.expect("a VM was admitted to it");
        let launcher = Arc::clone(&self.launcher);
        let block = Block::adopt(launcher, objectives, cgroup.as_deref(), members);
        let block = Arc::new(block?);
        block.refresh();
        let mut books = self.books.lock();
        books.active.insert(name.to_owned(), Arc::clone(&block));
        books.book_returning(name, block.held_bytes());
        for (name, serial, writer, adoptee) in adoptees {
            let vm = adoptee.supervise(Arc::clone(&block))?;
            serial.connect(vm.console_input()?);
            let entry = books.vms.get_mut(name).expect("it was restored");
            (entry.status, entry.serial) = (vm.status_reader(), serial);
            (entry.announced, entry.handle) = (entry.state(), Handle::Live(vm, writer));
        }
        Ok(())
    }
}
