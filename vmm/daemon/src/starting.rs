//! Starts a VM: a new one, one that has ended, or one that is between two boots. Each either boots
//! or goes on from a snapshot.

use std::os::unix::net::UnixStream;
use std::sync::Arc;

use bellows_api::{
    Disk, Event, Name, NewVm, Refusal, State, VmSpec, VmStatus, VmmChoice, check_absolute,
    conflict, failed, guest_memory, invalid,
};
use bellows_drivers::{Driver, select_for};
use bellows_runtime::{
    Block, DescriptorStore, Launched, Site, StatusReader, Vm, first_status, launch, make_seed,
    resume,
};
use jiff::Timestamp;

use crate::admission::{Joining, check};
use crate::booking::{Booking, Resumption};
use crate::books::busy;
use crate::daemon::{Daemon, unless_out_of_files};
use crate::entries::{Handle, VmEntry};
use crate::serial::{Serial, Writer};
use crate::state::{Ending, VmRecord};
use crate::terms::Source;

const START_CUT_SHORT: &str = "the daemon ended while it was starting this VM";

/// A VM that is booked, and that this request alone has a hold on.
struct Boot<'a> {
    spec: VmSpec,
    driver: &'a dyn Driver,
    block: String,
    definition: Option<NewVm>,
    serial: Arc<Serial>,
    output: Writer,
    /// The status of the boot that this one follows.
    earlier: Option<StatusReader>,
    from: Option<Resumption>,
}

/// The request without what is its block's, and with all that was found out written down. So nothing
/// that the guest writes, and no VMM that is installed later, changes how it starts next time.
pub fn define(request: &NewVm, spec: &VmSpec, driver: &dyn Driver) -> NewVm {
    let disk = |disk: &Disk| {
        let format = Some(disk.format.unwrap_or_default());
        format!(
            "{}{}",
            disk.path.display(),
            Disk {
                format,
                ..disk.clone()
            }
            .options()
        )
    };
    NewVm {
        dram: None,
        block: None,
        min_uncompressed: None,
        labels: Default::default(),
        vmm: clap::ValueEnum::from_str(driver.name(), false).ok(),
        firmware: Some(spec.firmware.spelled()),
        disks: spec.disks.iter().map(disk).collect(),
        ..request.clone()
    }
}

pub fn driver_for(request: &NewVm, spec: &VmSpec) -> Result<Box<dyn Driver>, Refusal> {
    select_for(request.vmm.unwrap_or(VmmChoice::Auto), spec).map_err(|error| invalid("vmm", error))
}

impl Daemon {
    /// Admits a VM and starts it. Returns once its guest runs, or with nothing changed.
    pub fn create_vm(&self, request: &NewVm) -> Result<VmStatus, Refusal> {
        let (spec, source) = check(request).map_err(unless_out_of_files)?;
        let driver = driver_for(request, &spec)?;
        let definition = define(request, &spec, &*driver);
        self.add_vm(spec, &source, &*driver, Some(definition))
    }

    /// The same for a request that has been checked. A wrapped VM has no definition.
    pub fn add_vm(
        &self,
        spec: VmSpec,
        source: &Source,
        driver: &dyn Driver,
        definition: Option<NewVm>,
    ) -> Result<VmStatus, Refusal> {
        let seed = definition
            .as_ref()
            .and_then(|it| it.cloud_init.as_ref())
            .map(|path| {
                check_absolute("cloud_init", path)?;
                make_seed(path, &spec.name).map_err(|error| invalid("cloud_init", error))
            });
        let seed = seed.transpose()?;
        let wrapper = driver.wrapper().map(UnixStream::try_clone).transpose();
        let wrapper = wrapper.map_err(|error| unless_out_of_files(failed(error)))?;
        let handle = wrapper.map_or(Handle::Busy, Handle::Awaited);
        let booking = self.book_vm(&spec.name, spec.memory_bytes, source, handle)?;
        self.start_booked(booking, spec, driver, definition, seed.as_deref(), None)
    }

    /// Admits a new VM. `handle` is what the books hold of it until it runs.
    pub fn book_vm(
        &self,
        name: &Name,
        memory_bytes: u64,
        source: &Source,
        handle: Handle,
    ) -> Result<Booking, Refusal> {
        let (name, (serial, output)) = (name.as_str().to_owned(), Serial::new());
        let reserved_bytes = self.reserve_for(memory_bytes);
        let _state = self.state.lock();
        let mut books = self.books.lock();
        let block = books.admit(&name, memory_bytes, source, reserved_bytes)?;
        let dram = books.objectives(&block).map_or(0, |it| it.dram_bytes);
        let entry = VmEntry {
            block: block.clone(),
            reserved_bytes,
            status: StatusReader::new(first_status(&name, memory_bytes, dram)),
            serial: Arc::clone(&serial),
            handle,
            record: None,
            announced: State::Starting,
            is_shutting_down: false,
        };
        books.vms.insert(name.clone(), entry);
        Ok(Booking {
            name,
            block,
            bought_bytes: matches!(source, Source::Purchase(_)).then_some(dram),
            serial,
            output,
        })
    }

    /// Starts a new VM, or else takes it off the books.
    pub fn start_booked(
        &self,
        booking: Booking,
        spec: VmSpec,
        driver: &dyn Driver,
        definition: Option<NewVm>,
        seed: Option<&[u8]>,
        from: Option<Resumption>,
    ) -> Result<VmStatus, Refusal> {
        let (name, block) = (&booking.name, &booking.block);
        let boot = Boot {
            spec,
            driver,
            block: block.clone(),
            definition,
            serial: booking.serial,
            output: booking.output,
            earlier: None,
            from,
        };
        let announce = || {
            if let Some(dram_bytes) = booking.bought_bytes {
                let block = block.clone();
                self.announce(Event::BlockCreated { block, dram_bytes });
            }
            self.announce(Event::VmCreated {
                vm: name.clone(),
                block: block.clone(),
            });
        };
        let saved = seed.map_or(Ok(()), |bytes| self.state.lock().save_seed(name, bytes));
        (saved
            .map_err(failed)
            .and_then(|()| self.boot(boot, announce)))
        .map_err(unless_out_of_files)
        .inspect_err(|_| drop(self.release(name)))
    }

    /// Admits a VM that has ended, and starts it. Asking that of one that runs is no error.
    /// `prepare` runs once the VM is booked, and says what it goes on from.
    pub fn start_again(
        &self,
        name: &str,
        prepare: impl FnOnce() -> Result<Option<Resumption>, Refusal>,
    ) -> Result<VmStatus, Refusal> {
        self.settle(name);
        let (serial, output) = Serial::new();
        let before = {
            let _state = self.state.lock();
            let mut books = self.books.lock();
            let entry = books.vm_to_steer(name)?;
            match entry.handle {
                Handle::Gone => {}
                Handle::Live(..) if !entry.state().has_ended() => return Ok(entry.status()),
                _ => return Err(busy(name)),
            }
            let (block, before) = (entry.block.clone(), entry.status.clone());
            let memory_bytes = guest_memory(books.definition(name)?.memory)?;
            let reserved_bytes = self.reserve_for(memory_bytes);
            books.book(name, &block, memory_bytes, reserved_bytes)?;
            let dram = books.objectives(&block).map_or(0, |it| it.dram_bytes);
            let entry = books.vm_mut(name)?;
            entry.status = StatusReader::new(first_status(name, memory_bytes, dram));
            (entry.reserved_bytes, entry.handle) = (reserved_bytes, Handle::Busy);
            before
        };
        (prepare().and_then(|from| self.boot_again(name, serial, output, None, from)))
            .inspect_err(|_| self.lay_up(name, before))
    }

    /// Launches a VM again if it is between two boots. It has kept its DRAM.
    pub fn finish_reboot(&self, name: &str) {
        let mut books = self.books.lock();
        let Some(entry) = books.vms.get_mut(name).filter(|it| it.is_between_boots()) else {
            return;
        };
        let Handle::Live(vm, output) = std::mem::replace(&mut entry.handle, Handle::Busy) else {
            unreachable!("no other is between two boots");
        };
        let (serial, status) = (Arc::clone(&entry.serial), entry.status.clone());
        drop(books);
        if let Err(refusal) = self.boot_again(name, serial, output, Some(status.clone()), None) {
            self.lay_up(name, status);
            self.note_failure(name, format!("cannot boot again: {refusal}"));
        }
        drop(vm);
    }

    fn boot_again(
        &self,
        name: &str,
        serial: Arc<Serial>,
        output: Writer,
        earlier: Option<StatusReader>,
        from: Option<Resumption>,
    ) -> Result<VmStatus, Refusal> {
        // The next daemon ends a VMM whose record has an ending, and does not look for its files.
        let recorded = self.amend_record(name, |record| {
            record.ending.get_or_insert_with(|| Ending {
                failed: true,
                reason: START_CUT_SHORT.to_owned(),
            });
        });
        let (block, definition) = {
            let books = self.books.lock();
            (books.vm(name)?.block.clone(), books.definition(name)?)
        };
        let boot = || {
            let spec = recorded.and_then(|()| VmSpec::of(&definition))?;
            let driver = &*driver_for(&definition, &spec)?;
            let definition = Some(definition);
            self.boot(
                Boot {
                    spec,
                    driver,
                    block,
                    definition,
                    serial,
                    output,
                    earlier,
                    from,
                },
                || (),
            )
        };
        boot().map_err(unless_out_of_files)
    }

    /// Returns once its guest runs and its record is stored. `announce` comes before any other news of it.
    fn boot(&self, boot: Boot<'_>, announce: impl FnOnce()) -> Result<VmStatus, Refusal> {
        let (name, serial, output) = (
            boot.spec.name.clone(),
            Arc::clone(&boot.serial),
            boot.output.clone(),
        );
        let claim = boot.from.as_ref().map(|it| it.claim.clone());
        let (name, (mut vm, mut record)) = (name.as_str(), self.launch(boot)?);
        if let Some(claim) = &claim {
            // While there is no record, the snapshot is still the VM.
            claim.step("recording");
            vm.wait_until_started().map_err(failed)?;
            claim.check().map_err(|error| conflict(None, error))?;
        }
        // From here on a new daemon adopts the VM. Before, it would end it.
        let mut state = self.state.lock();
        let block = {
            let books = self.books.lock();
            if let Some(before) = books.vm(name)?.record.clone() {
                (record.created, record.labels) = (before.created, before.labels);
                (record.definition, record.ticket) = (before.definition, before.ticket);
            }
            let entry = &books.blocks[&record.block];
            entry.record(entry.terms)
        };
        (state.draft_block(&record.block, &block))
            .and_then(|draft| draft.commit())
            .and_then(|()| state.save_vm(name, &record))
            .map_err(failed)?;
        if !self.settings.stop_vms_on_exit {
            vm.let_outlive();
        }
        let mut books = self.books.lock();
        let entry = (books.vms.get_mut(name)).expect("only this request can remove its entry");
        (entry.status, entry.record) = (vm.status_reader(), Some(record));
        (entry.serial, entry.handle) = (serial, Handle::Live(vm, output));
        entry.is_shutting_down = false;
        announce();
        self.launcher.news.tell();
        Ok(entry.status())
    }

    fn launch(&self, boot: Boot<'_>) -> Result<(Vm, VmRecord), Refusal> {
        let Boot {
            mut spec,
            driver,
            block,
            definition,
            ..
        } = boot;
        let name = &spec.name.as_str().to_owned();
        if let Some(definition) = &definition {
            (self.settings.default_image)(&mut spec).map_err(failed)?;
            let seed = definition
                .cloud_init
                .as_ref()
                .map(|_| self.state.lock().seed(name));
            spec.disks.extend(seed.map(Disk::seed));
        }
        let _room = Joining::new(self, &block, &spec, boot.from.is_some());
        self.wait_for_vacancy(&block)?;
        let store = self.descriptor_store(name).map_err(failed)?;
        let store_fd = (store.as_ref()).map_or(-1, |it| driver.store_number(it.number()));
        let site = Site {
            block: self.pager_of(&block).map_err(failed)?,
            block_name: Some(&block),
            spill_dir: &self.settings.spill_dir,
            console: Box::new(boot.output),
            store,
            earlier: boot.earlier,
        };
        let cgroup = site.block.cgroup().ok().map(|it| it.path().to_owned());
        let (mut paused, mut ticket) = (false, None);
        let Launched { vm, direct_io, .. } = match boot.from {
            None => launch(driver, &spec, site)?,
            Some(from) => {
                from.claim.step("launching");
                (paused, ticket) = (from.paused, from.ticket);
                resume(driver, &spec, site, &from.snapshot, from.kinship)?
            }
        };
        if paused {
            vm.set_paused(true);
        }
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
            definition,
            stays_down: false,
            suspended: false,
            handed_to: None,
            ticket,
        };
        boot.serial.connect(vm.console_input().map_err(failed)?);
        (vm.wait_until_started()).map_err(|error| invalid("vmm", error))?;
        Ok((vm, record))
    }

    /// Ends a VM's hold. Returns once its guest runs, or is paused for another reason.
    pub fn let_go(&self, name: &str) -> Result<VmStatus, Refusal> {
        let books = self.books.lock();
        let entry = books.vm(name)?;
        let (stays_paused, status) = (entry.is_paused_on_request(), entry.status.clone());
        if let Handle::Live(vm, _) = &entry.handle {
            vm.hold(None);
        }
        drop(books);
        // If the VMM is slow, the status says so.
        status.wait_until_paused(stays_paused);
        self.vm(name)
    }

    /// What lets a new VM outlive the daemon, if it is to.
    fn descriptor_store(&self, name: &str) -> anyhow::Result<Option<DescriptorStore>> {
        let store = || DescriptorStore::new(self.state.lock().lease(name)?);
        (!self.settings.stop_vms_on_exit).then(store).transpose()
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
}
