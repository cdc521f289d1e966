//! The devices of one boot, and the bus that finds them by address.

use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bellows_virtio::{
    Balloon, BalloonHandle, Block, Console, Device, Mmio, MmioState, NOTIFY_OFFSET, Net, Rng,
};
use kvm_ioctls::{IoEventAddress, VmFd};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use vm_memory::GuestMemoryMmap;
use vmm_sys_util::eventfd::{EFD_CLOEXEC, EFD_NONBLOCK, EventFd};

use crate::serial::SerialPort;
use crate::x86::{
    self, MAX_VIRTIO_DEVICES, POWER_BUTTON_IRQ, SERIAL_IRQ, VIRTIO_BASE, VIRTIO_WINDOW_BYTES,
};

/// What the balloon, the entropy source, the agent's port and the network card leave.
pub(crate) const MAX_DISKS: usize = MAX_VIRTIO_DEVICES - 4;

/// The host's ends of the devices, which outlive a reboot.
pub(crate) struct Backends {
    pub serial: Arc<SerialPort>,
    pub balloon: BalloonHandle,
    /// The latest boot's interrupt line for it.
    pub power_button: Arc<Mutex<Option<EventFd>>>,
    pub agent: UnixStream,
    pub net: Option<(File, [u8; 6])>,
    /// Each with whether it is read-only.
    pub disks: Vec<(File, bool)>,
}

impl Backends {
    pub fn flush_disks(&self) -> Result<()> {
        for (index, (file, read_only)) in self.disks.iter().enumerate() {
            if !read_only {
                (file.sync_data()).with_context(|| format!("cannot flush disk{index}"))?;
            }
        }
        Ok(())
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DevicesState {
    pub ports: x86::PortsState,
    pub virtio: Vec<MmioState>,
}

/// They start paused. Dropping them ends their threads.
pub(crate) struct Devices {
    pub ports: x86::Ports,
    virtio: Vec<Mmio>,
}

impl Devices {
    pub fn start(vm: &VmFd, memory: &GuestMemoryMmap, backends: &Backends) -> Result<Self> {
        let serial = Arc::clone(&backends.serial);
        serial.reset(interrupt_line(vm, SERIAL_IRQ)?)?;
        let power_button = interrupt_line(vm, POWER_BUTTON_IRQ)?;
        *backends.power_button.lock() = Some(power_button);
        let (ports, virtio) = (x86::Ports::new(serial), Vec::new());
        let mut bus = Self { ports, virtio };
        bus.plug(vm, memory, Balloon::new(backends.balloon.clone()))?;
        bus.plug(vm, memory, Rng::new())?;
        bus.plug(vm, memory, Console::new(backends.agent.try_clone()?)?)?;
        if let Some((tap, mac)) = &backends.net {
            bus.plug(vm, memory, Net::new(tap.try_clone()?, *mac)?)?;
        }
        for (index, (file, read_only)) in backends.disks.iter().enumerate() {
            let name = format!("disk{index}");
            let disk = Block::new(file.try_clone()?, *read_only, &name).context(name)?;
            bus.plug(vm, memory, disk)?;
        }
        Ok(bus)
    }

    fn plug(
        &mut self,
        vm: &VmFd,
        memory: &GuestMemoryMmap,
        device: impl Into<Device>,
    ) -> Result<()> {
        let (address, irq) = x86::virtio_slot(self.virtio.len());
        let device = Mmio::start(device, memory.clone(), interrupt_line(vm, irq)?)
            .context("cannot start a virtio device")?;
        device.set_paused(true);
        let doorbell = IoEventAddress::Mmio(u64::from(address) + NOTIFY_OFFSET);
        for (queue, event) in (0u32..).zip(device.queue_events()) {
            vm.register_ioevent(event, &doorbell, queue)
                .context("cannot connect a virtio queue to KVM")?;
        }
        self.virtio.push(device);
        Ok(())
    }

    pub fn virtio_count(&self) -> usize {
        self.virtio.len()
    }

    pub fn set_paused(&self, paused: bool) {
        for device in &self.virtio {
            device.set_paused(paused);
        }
    }

    /// Pauses them, and waits until none is at work.
    pub fn save(&self) -> DevicesState {
        self.set_paused(true);
        DevicesState {
            ports: self.ports.save(),
            virtio: self.virtio.iter().map(Mmio::save).collect(),
        }
    }

    /// Checks all of `state` and takes the virtio devices' part, without touching guest RAM.
    pub fn restore(&self, state: &DevicesState) -> Result<()> {
        let count = state.virtio.len();
        ensure!(
            count == self.virtio.len(),
            "the state is damaged: it has {count} virtio devices"
        );
        for (device, state) in self.virtio.iter().zip(&state.virtio) {
            device.restore(state)?;
        }
        state.ports.serial.check()
    }

    /// Takes the rest, and repeats pending interrupts. The interrupt controllers must be loaded.
    pub fn finish_restore(&self, state: &DevicesState) -> Result<()> {
        self.virtio.iter().for_each(Mmio::repeat_interrupt);
        self.ports.load(&state.ports)
    }

    pub fn read(&self, address: u64, data: &mut [u8]) {
        match self.find(address) {
            Some((device, offset)) => device.read(offset, data),
            None => data.fill(0xff),
        }
    }

    pub fn write(&self, address: u64, data: &[u8]) {
        if let Some((device, offset)) = self.find(address) {
            device.write(offset, data);
        }
    }

    fn find(&self, address: u64) -> Option<(&Mmio, u64)> {
        let offset = address.checked_sub(VIRTIO_BASE.into())?;
        let window = u64::from(VIRTIO_WINDOW_BYTES);
        let device = self.virtio.get(usize::try_from(offset / window).ok()?)?;
        Some((device, offset % window))
    }
}

fn interrupt_line(vm: &VmFd, irq: u32) -> Result<EventFd> {
    let line = EventFd::new(EFD_NONBLOCK | EFD_CLOEXEC)?;
    vm.register_irqfd(&line, irq)
        .with_context(|| format!("cannot connect interrupt {irq} to KVM"))?;
    Ok(line)
}
