//! VMs: admitting, starting, pausing and deleting them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use bellows_pager::minimum_dram;
use bellows_policy::Claim;

use super::blocks::{BlockEntry, short_of};
use super::terms::Terms;
use super::{Books, Daemon, Serial, conflict, failed, invalid};
use crate::block::Block;
use crate::driver::{self, Driver, Needs, VmmChoice};
use crate::model::{BlockPatch, Event, IMPLICIT_BLOCK, NewVm, Refusal};
use crate::size::{MIB, Size};
use crate::spec::{self, DEFAULT_CMDLINE, Disk, VmSpec};
use crate::state::{Ending, VmRecord};
use crate::status::{State, VmStatus};
use crate::vm::{Backing, StatusReader, Vault, Vm};

pub(super) enum Handle {
    /// The request that creates or deletes the VM is under way.
    Busy,
    Live(Vm),
    /// It had ended before this daemon started.
    Gone,
}

pub(super) struct VmEntry {
    pub block: String,
    pub status: StatusReader,
    pub serial: Arc<Serial>,
    pub handle: Handle,
    /// What the state directory has.
    pub record: Option<VmRecord>,
    /// The state that listeners last heard of.
    pub announced: State,
}

impl VmEntry {
    pub fn status(&self) -> VmStatus {
        VmStatus {
            block: Some(self.block.clone()),
            ..self.status.read()
        }
    }

    /// Whether no request is creating or deleting it.
    pub fn is_settled(&self) -> bool {
        !matches!(self.handle, Handle::Busy)
    }

    pub fn is_wrapped(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.wrapped)
    }

    pub fn state(&self) -> State {
        self.status.state()
    }
}

/// Where a new VM's DRAM comes from.
pub(super) enum Source {
    Purchase(Terms),
    Block(String),
}

/// Keeps room for a VM's metadata free in a running block, until dropped.
struct Joining<'a> {
    daemon: &'a Daemon,
    block: &'a str,
    bytes: u64,
}

impl<'a> Joining<'a> {
    fn new(daemon: &'a Daemon, block: &'a str, spec: &VmSpec) -> Self {
        let metadata = minimum_dram(spec.memory_bytes) - minimum_dram(0);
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

fn not_found(name: &str) -> Refusal {
    Refusal::NotFound(format!("there is no VM named {name:?}"))
}

fn busy(name: &str) -> Refusal {
    conflict(
        None,
        format!("VM {name:?} is being created or deleted; try again"),
    )
}

fn not_ours(name: &str, advice: &str) -> Refusal {
    conflict(None, format!("VM {name:?} is wrapped; {advice}"))
}

/// The daemon's working directory means nothing to its clients.
pub(super) fn absolute(field: &'static str, path: &Path) -> Result<PathBuf, Refusal> {
    if path.is_absolute() {
        Ok(path.to_owned())
    } else {
        Err(invalid(field, format!("{path:?} is not an absolute path")))
    }
}

pub(super) fn check(request: &NewVm) -> Result<(VmSpec, Source), Refusal> {
    let name = request
        .name
        .parse()
        .map_err(|error| invalid("name", error))?;
    spec::check_memory_range(request.memory.0).map_err(|error| invalid("memory", error))?;
    let disk = |text: &String| {
        let disk = Disk::parse(text.as_ref()).map_err(|error| invalid("disks", error))?;
        absolute("disks", &disk.path).map(|_| disk)
    };
    let spec = VmSpec {
        name,
        memory_bytes: request.memory.0 / MIB * MIB,
        cpus: request.cpus.unwrap_or(1),
        kernel: request
            .kernel
            .as_deref()
            .map(|path| absolute("kernel", path))
            .transpose()?,
        initrd: request
            .initrd
            .as_deref()
            .map(|path| absolute("initrd", path))
            .transpose()?,
        cmdline: request
            .cmdline
            .clone()
            .unwrap_or_else(|| DEFAULT_CMDLINE.to_owned()),
        disks: request.disks.iter().map(disk).collect::<Result<_, _>>()?,
        tap: request
            .net
            .as_deref()
            .map(str::parse)
            .transpose()
            .map_err(|error| invalid("net", error))?,
    };
    spec.check()
        .map_err(|error| invalid(error.field, error.cause))?;
    let source = match (request.dram, &request.block) {
        (Some(_), Some(_)) => return Err(invalid("block", "give dram or block, not both")),
        (Some(dram), None) => {
            let minimum = Size(minimum_dram(spec.memory_bytes));
            if dram.0 < minimum.0 {
                return Err(invalid(
                    "dram",
                    format!(
                        "dram of {dram} is below the minimum of {minimum} for {} of memory",
                        request.memory
                    ),
                ));
            }
            let patch = BlockPatch {
                dram: Some(dram),
                min_uncompressed: request.min_uncompressed,
                ..BlockPatch::default()
            };
            Source::Purchase(Terms::default().with(&patch)?)
        }
        (None, _) if request.min_uncompressed.is_some() => {
            return Err(invalid(
                "min_uncompressed",
                "min_uncompressed goes with dram; otherwise set it on the block",
            ));
        }
        (None, block) => Source::Block(block.clone().unwrap_or_else(|| IMPLICIT_BLOCK.to_owned())),
    };
    Ok((spec, source))
}

impl Books {
    /// Books a VM into its block, and returns the block's name.
    pub fn admit(
        &mut self,
        name: &str,
        memory_bytes: u64,
        source: &Source,
        reserve: u64,
    ) -> Result<String, Refusal> {
        if self.closing {
            return Err(conflict(None, "the daemon is shutting down"));
        }
        if self.vms.contains_key(name) {
            return Err(conflict(
                "name",
                format!("there is a VM named {name:?} already"),
            ));
        }
        let mut new = BlockEntry::default();
        let (block, field, entry) = match source {
            Source::Purchase(_) if self.blocks.contains_key(name) => {
                return Err(conflict(
                    "name",
                    format!(
                        "there is a block named {name:?} already; join it with block, or choose another name"
                    ),
                ));
            }
            Source::Purchase(terms) => {
                (new.terms, new.ephemeral) = (*terms, true);
                (name, "dram", &mut new)
            }
            Source::Block(block) => {
                let entry = self.blocks.get_mut(block).ok_or_else(|| {
                    invalid("block", format!("there is no block named {block:?}"))
                })?;
                (block.as_str(), "block", entry)
            }
        };
        let (sold, own_minimum) = (
            entry.terms.objectives.dram_bytes,
            minimum_dram(memory_bytes),
        );
        let minimum = entry.minimum_dram + own_minimum;
        if block != IMPLICIT_BLOCK && sold < minimum {
            let (dram, minimum) = (Size(sold), Size(minimum));
            return Err(conflict(
                "block",
                format!("block {block:?} has {dram}, and with this VM would need {minimum}"),
            ));
        }
        let unsellable = if block == IMPLICIT_BLOCK { minimum } else { 0 };
        let wanted = Claim {
            sold,
            reserved: entry.claim.reserved + reserve,
            unsellable,
            ..entry.claim
        };
        self.ledger
            .amend(&mut entry.claim, wanted)
            .map_err(|shortage| short_of(field, shortage))?;
        entry.vms.insert(name.to_owned(), own_minimum);
        entry.minimum_dram = minimum;
        if new.ephemeral {
            self.blocks.insert(name.to_owned(), new);
        }
        self.push_objectives(block);
        Ok(block.to_owned())
    }
}

impl Daemon {
    /// Every VM, by name.
    pub fn vms(&self) -> Vec<VmStatus> {
        self.books
            .lock()
            .vms
            .values()
            .map(VmEntry::status)
            .collect()
    }

    pub fn vm(&self, name: &str) -> Result<VmStatus, Refusal> {
        self.books
            .lock()
            .vms
            .get(name)
            .map(VmEntry::status)
            .ok_or_else(|| not_found(name))
    }

    pub fn serial(&self, name: &str) -> Result<Arc<Serial>, Refusal> {
        let books = self.books.lock();
        let entry = books.vms.get(name).ok_or_else(|| not_found(name))?;
        match entry.is_wrapped() {
            true => Err(not_ours(
                name,
                "its console is where its command line put it",
            )),
            false => Ok(Arc::clone(&entry.serial)),
        }
    }

    /// Admits a VM and starts it. Returns once its guest runs, or with nothing changed.
    pub fn create_vm(&self, request: &NewVm) -> Result<VmStatus, Refusal> {
        let (spec, source) = check(request)?;
        let driver = driver::select(request.vmm.unwrap_or(VmmChoice::Auto), Needs::HardwareKvm)
            .map_err(|error| invalid("vmm", error))?;
        self.start_vm(request, spec, &source, &*driver)
    }

    pub(super) fn start_vm(
        &self,
        request: &NewVm,
        mut spec: VmSpec,
        source: &Source,
        driver: &dyn Driver,
    ) -> Result<VmStatus, Refusal> {
        let name = &request.name;
        let (serial, output) = Serial::new();
        let block = {
            let _state = self.state.lock();
            let mut books = self.books.lock();
            let block = books.admit(name, spec.memory_bytes, source, self.reserved_per_vm())?;
            let dram = books
                .objectives(&block)
                .map_or(0, |objectives| objectives.dram_bytes);
            let status = StatusReader::new(VmStatus::new(name, spec.memory_bytes, dram));
            let entry = VmEntry {
                block: block.clone(),
                status,
                serial: Arc::clone(&serial),
                handle: Handle::Busy,
                record: None,
                announced: State::Starting,
            };
            books.vms.insert(name.clone(), entry);
            block
        };
        let start = || {
            if !driver.is_wrapped() {
                spec.fill_in_default_image().map_err(failed)?;
            }
            let _room = Joining::new(self, &block, &spec);
            self.wait_for_vacancy(&block)?;
            let options = request.options();
            let backing = Backing::create(&spec, &self.settings.spill_dir, options);
            let (backing, vault) = (backing.map_err(failed)?, self.vault(name).map_err(failed)?);
            let pager = self.pager_of(&block).map_err(failed)?;
            let record = VmRecord {
                block: block.clone(),
                memory_bytes: spec.memory_bytes,
                vmm: driver.name().to_owned(),
                wrapped: driver.is_wrapped(),
                format: options.format,
                spill_quota_bytes: options.spill_quota_bytes,
                cgroup: pager.cgroup().ok().map(|cgroup| cgroup.path().to_owned()),
                vault_fd: vault.as_ref().map_or(-1, |vault| driver.number_of(vault)),
                ending: None,
            };
            // What a VMM turns down is in the request: its kernel, a disk, its tap.
            let vm = Vm::start(driver, &spec, backing, pager, Box::new(output), vault)
                .map_err(|error| invalid("vmm", error))?;
            vm.set_block_name(&block);
            serial.connect(vm.console_input().map_err(failed)?);
            vm.wait_until_started()
                .map_err(|error| invalid("vmm", error))?;
            self.record_vm(name, &record).map_err(failed)?;
            Ok((vm, record))
        };
        let (mut vm, record) = { start }().inspect_err(|_| drop(self.release(name)))?;
        if !self.settings.stop_vms_on_exit {
            vm.let_outlive();
        }
        let mut books = self.books.lock();
        let entry = books
            .vms
            .get_mut(name)
            .expect("only this request can remove its entry");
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
    fn vault(&self, name: &str) -> anyhow::Result<Option<Vault>> {
        let vault = || Vault::new(self.state.lock().lease(name)?);
        (!self.settings.stop_vms_on_exit).then(vault).transpose()
    }

    /// From here on a new daemon adopts the VM. Before, it would end it.
    fn record_vm(&self, name: &str, record: &VmRecord) -> anyhow::Result<()> {
        let mut state = self.state.lock();
        let block = {
            let entry = &self.books.lock().blocks[&record.block];
            entry.terms.record(entry.ephemeral)
        };
        state.draft_block(&record.block, &block)?.commit()?;
        state.save_vm(name, record)
    }

    /// Stores how a VM ended. If that fails, the next daemon only knows less about it.
    pub(super) fn record_ending(&self, name: &str) {
        let mut state = self.state.lock();
        let record = self.books.lock().vms.get(name).and_then(|entry| {
            let VmStatus { state, reason, .. } = entry.status();
            let ending = Some(Ending {
                failed: state == State::Failed,
                reason: reason?,
            });
            let record = entry.record.clone().filter(|_| state.has_ended())?;
            Some(VmRecord { ending, ..record })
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
            books
                .objectives(name)
                .expect("a block with a VM cannot be deleted")
        };
        let started = Arc::new(Block::start(Arc::clone(&self.nursery), objectives)?);
        let mut books = self.books.lock();
        // Another request may have been quicker, and the objectives may have changed.
        let block = Arc::clone(
            books
                .active
                .entry(name.to_owned())
                .or_insert_with(|| Arc::clone(&started)),
        );
        books.push_objectives(name);
        Ok(block)
    }

    /// Pulls a VM's plug, and returns once its DRAM is free.
    pub fn delete_vm(&self, name: &str) -> Result<(), Refusal> {
        let mut state = self.state.lock();
        match self.books.lock().vms.get(name).map(VmEntry::is_settled) {
            None => return Err(not_found(name)),
            Some(false) => return Err(busy(name)),
            Some(true) => {}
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

    /// Takes a VM that has no process off the books. Returns its block if that went with it.
    fn release(&self, name: &str) -> Option<String> {
        let (block, pager) = {
            let books = self.books.lock();
            let block = books.vms.get(name)?.block.clone();
            let pager = books.active.get(&block).cloned();
            (block, pager)
        };
        // The pager has let go of the VM's files by the time that it answers.
        pager.iter().for_each(|pager| pager.refresh());
        let mut state = self.state.lock();
        // The next daemon clears away whatever cannot be removed now.
        let _ = state.remove_lease(name);
        let mut guard = self.books.lock();
        let books = &mut *guard;
        books.vms.remove(name);
        let entry = books.blocks.get_mut(&block)?;
        let minimum = entry.vms.remove(name)?;
        entry.minimum_dram -= minimum;
        let claim = entry.claim;
        let wanted = Claim {
            reserved: claim.reserved - self.reserved_per_vm(),
            unsellable: claim.unsellable.saturating_sub(minimum),
            ..claim
        };
        books
            .ledger
            .amend(&mut entry.claim, wanted)
            .expect("a smaller claim is always granted");
        let closing = entry.ephemeral && entry.vms.is_empty();
        let _last = if closing {
            books.close_block(&block)
        } else {
            None
        };
        books.push_objectives(&block);
        drop(guard);
        if closing {
            let _ = state.remove_block(&block);
        }
        drop(state);
        closing.then_some(block)
    }

    /// Stops or restarts a VM's vCPUs. Asking for the state that it has is no error.
    pub fn set_paused(&self, name: &str, paused: bool) -> Result<VmStatus, Refusal> {
        let status = {
            let books = self.books.lock();
            let entry = books.vms.get(name).ok_or_else(|| not_found(name))?;
            match &entry.handle {
                _ if entry.state().has_ended() => {
                    return Err(conflict(None, format!("VM {name:?} has ended")));
                }
                _ if entry.is_wrapped() => {
                    return Err(not_ours(
                        name,
                        "pause and resume it through its own monitor",
                    ));
                }
                Handle::Live(vm) => vm.set_paused(paused),
                _ => return Err(busy(name)),
            }
            entry.status.clone()
        };
        status.wait_for(if paused {
            State::Paused
        } else {
            State::Running
        });
        self.vm(name)
    }

    /// Admits no more VMs, and deletes those that are not to outlive the daemon.
    pub fn shut_down(&self) {
        let names: Vec<_> = {
            let mut books = self.books.lock();
            books.closing = true;
            books.vms.keys().cloned().collect()
        };
        if self.settings.stop_vms_on_exit {
            std::thread::scope(|scope| {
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
        let idle = super::watch::retire_idle_pagers(&mut self.books.lock());
        drop(idle);
    }
}
