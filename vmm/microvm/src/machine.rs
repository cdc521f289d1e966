//! A guest's life, one boot after another.
//!
//! Each boot gets a new KVM VM and new devices over the same RAM, so no state survives a reset.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VmFd};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::devices::{Backends, Devices};
use crate::ram::Ram;
use crate::vcpu::{self, Switchboard};
use crate::x86::{self, Ending, Payload};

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

    /// `announce` is called when the guest has reset or powered off.
    pub fn run(mut self, announce: impl Fn()) -> Result<()> {
        self.board.wait_until_wanted();
        while self.boot()? == Ending::Reset {
            self.board.begin_reboot();
            announce();
            self.ram.discard()?;
            self.board.wait_until_wanted();
        }
        announce();
        // The mapping stays, so that the guest's memory can still be measured.
        std::mem::forget(self);
        Ok(())
    }

    /// When this returns, no vCPU or device is left to touch guest RAM.
    fn boot(&mut self) -> Result<Ending> {
        let vm = self.create_vm().context("cannot create a KVM guest")?;
        let memory = &self.ram.memory;
        let devices = Arc::new(Devices::start(&vm, memory, &self.backends)?);
        let entry = x86::load(memory, &mut self.payload, self.cpus, devices.virtio_count())?;
        let vcpus = x86::create_vcpus(&self.kvm, &vm, memory, self.cpus, entry)
            .context("cannot set up the vCPUs")?;
        vcpu::run_all(vcpus, &devices, &self.board)
    }

    fn create_vm(&self) -> Result<VmFd> {
        let vm = loop {
            match self.kvm.create_vm() {
                Err(error) if error.errno() == libc::EINTR => {}
                created => break created?,
            }
        };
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
        x86::create_chipset(&vm)?;
        Ok(vm)
    }
}
