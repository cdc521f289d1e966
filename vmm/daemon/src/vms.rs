//! VMs: starting, pausing and deleting them.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use bellows_api::{
    Event, NewVm, Refusal, State, VmPatch, VmSpec, VmStatus, VmmChoice, conflict, failed, invalid,
};
use bellows_drivers::{Driver, select_for};
use bellows_runtime::{Block, DescriptorStore, Launched, Site, StatusReader, first_status, launch};
use jiff::Timestamp;

use crate::admission::{Joining, Source, check};
use crate::daemon::{Daemon, unless_out_of_files};
use crate::entries::{Handle, VmEntry};
use crate::serial::Serial;
use crate::state::{Ending, VmRecord};

const POLL: Duration = Duration::from_millis(10);

fn busy(name: &str) -> Refusal {
    let detail = format!("VM {name:?} is being created or deleted; try again");
    conflict(None, detail)
}

fn not_ours(name: &str, advice: &str) -> Refusal {
    conflict(None, format!("VM {name:?} is wrapped; {advice}"))
}

impl Daemon {
    /// Every VM, by name.
    pub fn vms(&self) -> Vec<VmStatus> {
        let books = self.books.lock();
        books.vms.values().map(|vm| books.vm_status(vm)).collect()
    }

    pub fn vm(&self, name: &str) -> Result<VmStatus, Refusal> {
        let books = self.books.lock();
        books.vm(name).map(|vm| books.vm_status(vm))
    }

    pub fn serial(&self, name: &str) -> Result<Arc<Serial>, Refusal> {
        let books = self.books.lock();
        let entry = books.vm(name)?;
        if entry.is_wrapped() {
            let advice = "its console is where its command line put it";
            return Err(not_ours(name, advice));
        }
        Ok(Arc::clone(&entry.serial))
    }

    /// Admits a VM and starts it. Returns once its guest runs, or with nothing changed.
    pub fn create_vm(&self, request: &NewVm) -> Result<VmStatus, Refusal> {
        let (spec, source) = check(request).map_err(unless_out_of_files)?;
        let driver = select_for(request.vmm.unwrap_or(VmmChoice::Auto), &spec.disks)
            .map_err(|error| invalid("vmm", error))?;
        self.start_vm(spec, &source, &*driver)
    }

    pub fn start_vm(
        &self,
        mut spec: VmSpec,
        source: &Source,
        driver: &dyn Driver,
    ) -> Result<VmStatus, Refusal> {
        let name = &spec.name.as_str().to_owned();
        let (serial, output) = Serial::new();
        let reserved_bytes = self.reserve_for(spec.memory_bytes);
        let wrapper = driver.wrapper().map(UnixStream::try_clone).transpose();
        let wrapper = wrapper.map_err(|error| unless_out_of_files(failed(error)))?;
        let block = {
            let _state = self.state.lock();
            let mut books = self.books.lock();
            let block = books.admit(name, spec.memory_bytes, source, reserved_bytes)?;
            let dram = books.objectives(&block).map_or(0, |it| it.dram_bytes);
            let status = StatusReader::new(first_status(name, spec.memory_bytes, dram));
            let entry = VmEntry {
                block: block.clone(),
                reserved_bytes,
                status,
                serial: Arc::clone(&serial),
                handle: wrapper.map_or(Handle::Busy, Handle::Awaited),
                record: None,
                announced: State::Starting,
            };
            books.vms.insert(name.clone(), entry);
            block
        };
        let start = || {
            if !driver.is_wrapped() {
                (self.settings.default_image)(&mut spec).map_err(failed)?;
            }
            let _room = Joining::new(self, &block, &spec);
            self.wait_for_vacancy(&block)?;
            let store = self.descriptor_store(name).map_err(failed)?;
            let store_fd = (store.as_ref()).map_or(-1, |it| driver.store_number(it.number()));
            let site = Site {
                block: self.pager_of(&block).map_err(failed)?,
                block_name: Some(&block),
                spill_dir: &self.settings.spill_dir,
                console: Box::new(output),
                store,
            };
            let cgroup = site.block.cgroup().ok().map(|it| it.path().to_owned());
            let Launched { vm, direct_io, .. } = launch(driver, &spec, site)?;
            let record = VmRecord {
                block: block.clone(),
                memory_bytes: spec.memory_bytes,
                vmm: driver.name().to_owned(),
                wrapped: driver.is_wrapped(),
                direct_io,
                format: spec.format,
                spill_quota_bytes: spec.spill_quota.map(|size| size.0),
                cgroup,
                store_fd,
                ending: None,
                created: Some(Timestamp::now()),
                labels: spec.labels.clone(),
            };
            serial.connect(vm.console_input().map_err(failed)?);
            vm.wait_until_started()
                .map_err(|error| invalid("vmm", error))?;
            self.record_vm(name, &record).map_err(failed)?;
            Ok((vm, record))
        };
        let (mut vm, record) = { start }()
            .map_err(unless_out_of_files)
            .inspect_err(|_| drop(self.release(name)))?;
        if !self.settings.stop_vms_on_exit {
            vm.let_outlive();
        }
        let mut books = self.books.lock();
        let entry = (books.vms.get_mut(name)).expect("only this request can remove its entry");
        (entry.status, entry.record) = (vm.status_reader(), Some(record));
        entry.handle = Handle::Live(vm);
        if let Source::Purchase(terms) = source {
            self.announce(Event::BlockCreated {
                block: block.clone(),
                dram_bytes: terms.objectives.dram_bytes,
            });
        }
        self.announce(Event::VmCreated {
            vm: name.clone(),
            block,
        });
        Ok(entry.status())
    }

    /// What lets a new VM outlive the daemon, if it is to.
    fn descriptor_store(&self, name: &str) -> anyhow::Result<Option<DescriptorStore>> {
        let store = || DescriptorStore::new(self.state.lock().lease(name)?);
        (!self.settings.stop_vms_on_exit).then(store).transpose()
    }

    /// From here on a new daemon adopts the VM. Before, it would end it.
    fn record_vm(&self, name: &str, record: &VmRecord) -> anyhow::Result<()> {
        let mut state = self.state.lock();
        let block = {
            let entry = &self.books.lock().blocks[&record.block];
            entry.record(entry.terms)
        };
        state.draft_block(&record.block, &block)?.commit()?;
        state.save_vm(name, record)
    }

    /// Changes a VM's labels, in any state.
    pub fn patch_vm(&self, name: &str, patch: &VmPatch) -> Result<VmStatus, Refusal> {
        let mut state = self.state.lock();
        let record = self.books.lock().vm(name)?.record.clone();
        let mut record = record.ok_or_else(|| busy(name))?;
        record.labels = (record.labels.with(&patch.labels)).map_err(|e| invalid("labels", e))?;
        state.save_vm(name, &record).map_err(failed)?;
        if let Some(entry) = self.books.lock().vms.get_mut(name) {
            entry.record = Some(record);
        }
        self.vm(name)
    }

    /// Stores how a VM ended. If that fails, the next daemon only knows less about it.
    pub fn record_ending(&self, name: &str) {
        let mut state = self.state.lock();
        let record = self.books.lock().vms.get_mut(name).and_then(|entry| {
            let VmStatus { state, reason, .. } = entry.status();
            let ending = Some(Ending {
                failed: state == State::Failed,
                reason: reason?,
            });
            let record = entry.record.as_mut().filter(|_| state.has_ended())?;
            record.ending = ending;
            Some(record.clone())
        });
        if let Some(Err(error)) = record.map(|record| state.save_vm(name, &record)) {
            tracing::warn!(vm = name, "{error:#}");
        }
    }

    /// The running block of this name, started if need be. The block has a VM on the books.
    fn pager_of(&self, name: &str) -> anyhow::Result<Arc<Block>> {
        let objectives = {
            let books = self.books.lock();
            if let Some(block) = books.active.get(name) {
                return Ok(Arc::clone(block));
            }
            (books.objectives(name)).expect("a block with a VM cannot be deleted")
        };
        let started = Arc::new(Block::start(Arc::clone(&self.launcher), objectives)?);
        let mut books = self.books.lock();
        // Another request may have been quicker, and the objectives may have changed.
        let slot = books.active.entry(name.to_owned());
        let block = Arc::clone(slot.or_insert_with(|| Arc::clone(&started)));
        books.push_objectives(name);
        Ok(block)
    }

    /// Stops waiting for a wrapper, if that is where the VM is. True if it has left the books so.
    fn dismiss_wrapper(&self, name: &str) -> bool {
        let mut dismissed = false;
        loop {
            match self.books.lock().vms.get(name).map(|entry| &entry.handle) {
                Some(Handle::Awaited(link)) => drop(link.shutdown(Shutdown::Read)),
                handle => return dismissed && handle.is_none(),
            }
            dismissed = true;
            thread::sleep(POLL);
        }
    }

    /// Pulls a VM's plug, and returns once its DRAM is free.
    pub fn delete_vm(&self, name: &str) -> Result<(), Refusal> {
        if self.dismiss_wrapper(name) {
            return Ok(());
        }
        let mut state = self.state.lock();
        if !self.books.lock().vm(name)?.is_settled() {
            return Err(busy(name));
        }
        // With its record gone, the next daemon finishes the job if this one is killed.
        state.remove_vm(name).map_err(failed)?;
        let handle = self.books.lock().vms.get_mut(name).map(|entry| {
            entry.record = None;
            std::mem::replace(&mut entry.handle, Handle::Busy)
        });
        drop(state);
        if let Some(Handle::Live(mut vm)) = handle {
            vm.stop();
        }
        let closed = self.release(name);
        self.announce(Event::VmDeleted {
            vm: name.to_owned(),
        });
        if let Some(block) = closed {
            self.announce(Event::BlockDeleted { block });
        }
        Ok(())
    }

    /// Stops or restarts a VM's vCPUs. Asking for the state that it has is no error.
    pub fn set_paused(&self, name: &str, paused: bool) -> Result<VmStatus, Refusal> {
        let (status, before) = {
            let books = self.books.lock();
            let entry = books.vm(name)?;
            let before = match &entry.handle {
                _ if entry.state().has_ended() => {
                    return Err(conflict(None, format!("VM {name:?} has ended")));
                }
                _ if entry.is_wrapped() => {
                    let advice = "pause and resume it through its own monitor";
                    return Err(not_ours(name, advice));
                }
                Handle::Live(vm) => vm.set_paused(paused),
                _ => return Err(busy(name)),
            };
            (entry.status.clone(), before)
        };
        if status.wait_until_paused(paused) {
            return self.vm(name);
        }
        if let Some(Handle::Live(vm)) = self.books.lock().vms.get(name).map(|vm| &vm.handle) {
            vm.set_paused(before);
        }
        let detail = format!("the VMM of {name:?} does not answer, so the VM stays as it was");
        Err(conflict(None, detail))
    }

    /// Admits no more VMs, and deletes those that are not to outlive the daemon.
    pub fn shut_down(&self) {
        let names: Vec<_> = {
            let mut books = self.books.lock();
            books.closing = true;
            books.vms.keys().cloned().collect()
        };
        self.launcher.news.tell();
        if self.settings.stop_vms_on_exit {
            thread::scope(|scope| {
                for name in &names {
                    scope.spawn(|| self.delete_vm(name));
                }
            });
        }
        // They may be holding a block, or be in the middle of ending its pager.
        for watcher in self.watchers.lock().drain(..) {
            let _ = watcher.join();
        }
        // A block that no VM holds would leave its cgroup behind.
        let idle = self.books.lock().retire_idle_pagers();
        drop(idle);
    }
}
