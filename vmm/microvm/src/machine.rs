//! A guest's life, one boot after another.
//!
//! Each boot gets a new KVM VM and new devices over the same RAM, so no state survives a reset.
//! The first boot may go on from a saved state.

use std::fs::File;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::devices::{Backends, Devices};
use crate::ram::Ram;
use crate::shape::Shape;
use crate::state::State;
use crate::switchboard::{Save, Switchboard};
use crate::vcpu::{self, SharedVcpu};
use crate::x86::{self, ChipsetState, Ending, Payload, VcpuState};

const CANNOT_CREATE: &str = "cannot create a KVM guest";
pub(crate) const CANNOT_RESTORE: &str = "cannot restore the guest";

/// One boot's guest. When it is dropped, no vCPU or device is left to touch guest RAM.
struct Guest {
    vcpus: Vec<SharedVcpu>,
    devices: Arc<Devices>,
    vm: VmFd,
}

/// A guest that has taken its state and has no RAM yet.
pub(crate) struct Restored {
    guest: Guest,
    state: State,
}

pub(crate) struct Machine {
    kvm: Kvm,
    ram: Ram,
    cpus: u8,
    payload: Payload,
    backends: Backends,
    board: Arc<Switchboard>,
}

impl Machine {
    pub fn new(
        ram: Ram,
        cpus: u32,
        payload: Payload,
        backends: Backends,
        board: Arc<Switchboard>,
    ) -> Result<Self> {
        let kvm = Kvm::new().context(
            "cannot open /dev/kvm; load the kvm module and give this user read and write access, \
             or use --vmm qemu",
        )?;
        let most = kvm.get_max_vcpus().min(x86::MAX_CPUS);
        ensure!(
            (1..=most).contains(&(cpus as usize)),
            "the built-in VMM runs 1 to {most} vCPUs on this host, not {cpus}"
        );
        Ok(Self {
            kvm,
            ram,
            cpus: cpus.try_into()?,
            payload,
            backends,
            board,
        })
    }

    /// Builds a guest from `state`, and refuses all that can be refused without guest RAM.
    pub fn restore(&self, state: State) -> Result<Restored> {
        self.shape()?.check(&state.shape)?;
        let count = state.vcpus.len();
        ensure!(
            count == usize::from(self.cpus),
            "the state is damaged: it has {count} vCPUs"
        );
        let (vm, memory) = (self.create_vm()?, &self.ram.memory);
        x86::create_chipset(&vm).context(CANNOT_CREATE)?;
        let offered = x86::offered_cpuids(&self.kvm, memory, self.cpus)?;
        let mut vcpus = Vec::new();
        for ((id, saved), offered) in (0..self.cpus).zip(&state.vcpus).zip(offered) {
            let vcpu = (saved.create(&vm, id, &offered)).with_context(|| format!("vCPU {id}"))?;
            vcpus.push(Arc::new(vcpu.into()));
        }
        let devices = Arc::new(Devices::start(&vm, memory, &self.backends)?);
        devices.restore(&state.devices)?;
        self.board.admit_guest();
        let guest = Guest { vcpus, devices, vm };
        Ok(Restored { guest, state })
    }

    /// `announce` is called when the guest has reset or powered off, and when a save has ended.
    pub fn run(mut self, mut restored: Option<Restored>, announce: impl Fn()) -> Result<()> {
        loop {
            let guest = match restored.take() {
                Some(restored) => self.go_on(restored, &announce).context(CANNOT_RESTORE)?,
                None => self.boot()?,
            };
            let save = |Save { id, file }| {
                self.board.finish_save(id, self.save(&guest, &file));
                announce();
            };
            let ending = vcpu::run_all(&guest.vcpus, &guest.devices, &self.board, save)?;
            drop(guest);
            if ending == Ending::PowerOff {
                break;
            }
            self.board.begin_reboot();
            announce();
            self.ram.discard()?;
        }
        announce();
        // The mapping stays, so that the guest's memory can still be measured.
        std::mem::forget(self);
        Ok(())
    }

    /// Waits until the guest is wanted running, and loads the kernel.
    fn boot(&mut self) -> Result<Guest> {
        // No save is let through while there is no guest.
        self.board.wait_until_wanted();
        let vm = self.create_vm()?;
        (self.add_ram(&vm).and_then(|()| x86::create_chipset(&vm))).context(CANNOT_CREATE)?;
        let memory = &self.ram.memory;
        let devices = Arc::new(Devices::start(&vm, memory, &self.backends)?);
        let entry = x86::load(memory, &mut self.payload, self.cpus, devices.virtio_count())?;
        let vcpus = x86::create_vcpus(&self.kvm, &vm, memory, self.cpus, entry)
            .context("cannot set up the vCPUs")?;
        let vcpus = vcpus.into_iter().map(|it| Arc::new(it.into())).collect();
        self.board.admit_guest();
        Ok(Guest { vcpus, devices, vm })
    }

    /// Waits until the guest is wanted running, and gives it its RAM and its time.
    fn go_on(&self, restored: Restored, announce: impl Fn()) -> Result<Guest> {
        let Restored { guest, mut state } = restored;
        while let Some(Save { id, file }) = self.board.wait_until_wanted() {
            // Only the balloon's target can have changed.
            state.devices.virtio = guest.devices.save().virtio;
            let result = (self.backends.flush_disks()).and_then(|()| state.write(&file));
            self.board.finish_save(id, result);
            announce();
        }
        self.add_ram(&guest.vm)?;
        for (id, (saved, vcpu)) in state.vcpus.iter().zip(&guest.vcpus).enumerate() {
            let vcpu = vcpu.lock();
            saved.load(&vcpu).with_context(|| format!("vCPU {id}"))?;
            x86::note_pause(&vcpu.fd);
        }
        state.chipset.load(&guest.vm)?;
        guest.devices.finish_restore(&state.devices)?;
        if let Some((tap, mac)) = &self.backends.net {
            // A tap that is down takes no frame, and then the guest's own first one must do.
            let _ = bellows_virtio::Net::announce(tap, *mac);
        }
        if state.needs_new_generation {
            x86::begin_generation(&guest.vm, &self.ram.memory)?;
        }
        Ok(guest)
    }

    /// The devices come to rest first, so that the vCPUs are read with their last interrupts.
    fn save(&self, guest: &Guest, file: &File) -> Result<()> {
        let devices = guest.devices.save();
        let vcpus = guest.vcpus.iter().enumerate().map(|(id, vcpu)| {
            VcpuState::save(&self.kvm, &vcpu.lock())
                .with_context(|| format!("cannot read vCPU {id}"))
        });
        let state = State {
            shape: self.shape()?,
            needs_new_generation: false,
            vcpus: vcpus.collect::<Result<_>>()?,
            chipset: ChipsetState::save(&guest.vm)?,
            devices,
        };
        self.backends.flush_disks()?;
        state.write(file)
    }

    fn shape(&self) -> Result<Shape> {
        Shape::of(self.cpus, self.ram.bytes, &self.backends)
    }

    fn create_vm(&self) -> Result<VmFd> {
        loop {
            match self.kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                created => return created.context(CANNOT_CREATE),
            }
        }
    }

    fn add_ram(&self, vm: &VmFd) -> Result<()> {
        for (slot, region) in (0..).zip(self.ram.memory.iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: region.start_addr().0,
                memory_size: region.len(),
                userspace_addr: region.as_ptr() as u64,
            };
            // SAFETY: the regions do not overlap, and `self.ram` outlives every VM.
            unsafe { vm.set_user_memory_region(region) }?;
        }
        Ok(())
    }
}
