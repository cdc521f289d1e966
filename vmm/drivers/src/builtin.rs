//! The driver for Bellows' own microVM.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellows_api::VmSpec;
use bellows_microvm::{Config, Control, Disk, Launch, Net};
use bellows_policy::BalloonReport;

use crate::direct::cache_of;
use crate::driver::{Driver, GuestEnd, Monitor, Observation, Saved, Vmm, Wanted, Wiring};
use crate::process::Process;

pub const NAME: &str = "builtin";

pub struct Builtin;

impl Driver for Builtin {
    fn name(&self) -> &'static str {
        NAME
    }

    fn program(&self) -> PathBuf {
        "/proc/self/exe".into()
    }

    /// Its direct I/O goes through a buffer of its own, and pins no page of the guest's.
    fn direct_io(&self, _: &VmSpec, _: Result<()>) -> Result<bool> {
        Ok(false)
    }

    fn start(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        self.launch(spec, wiring, None)
    }

    fn restore(&self, spec: &VmSpec, wiring: Wiring<'_>, saved: Saved) -> Result<Vmm> {
        let (state, is_copy) = (saved.state.into(), saved.is_copy);
        self.launch(
            spec,
            wiring,
            Some(bellows_microvm::Saved { state, is_copy }),
        )
    }
}

impl Builtin {
    fn launch(
        &self,
        spec: &VmSpec,
        wiring: Wiring<'_>,
        saved: Option<bellows_microvm::Saved>,
    ) -> Result<Vmm> {
        let command = wiring.command(&self.program());
        let is_direct = |&index: &usize| cache_of(&spec.disks[index], true).is_direct();
        let direct: Vec<_> = (0..spec.disks.len()).filter(is_direct).collect();
        let config = config(spec, wiring)?;
        let Launch {
            command,
            inherited,
            mut control,
        } = match saved {
            Some(saved) => Launch::prepare_restored(command, config, &direct, saved)?,
            None => Launch::prepare_direct(command, config, &direct)?,
        };
        let mut process = Process::spawn(command)?;
        // With our copy of its socket open, we would not see the VMM exit.
        drop(inherited);
        let ready = control.wait_until_ready();
        Ok(Vmm {
            userfaultfd: ready.map_err(|error| process.explain(NAME, error))?,
            process,
            handles: vec![control.as_fd().try_clone_to_owned()?],
            monitor: Box::new(control),
        })
    }
}

pub fn adopt([socket]: [OwnedFd; 1]) -> Box<dyn Monitor> {
    Box::new(Control::new(socket))
}

fn config(spec: &VmSpec, wiring: Wiring<'_>) -> Result<Config> {
    let disks = spec.disks.iter().map(|disk| Disk {
        path: disk.path.clone(),
        read_only: disk.read_only,
    });
    Ok(Config {
        ram: wiring.ram.try_clone_to_owned()?,
        cpus: spec.cpus,
        kernel: spec.kernel.clone().context("the VM has no kernel")?,
        initrd: spec.initrd.clone(),
        cmdline: spec.cmdline.clone(),
        disks: disks.collect(),
        net: spec.cards().find_map(|(net, mac)| {
            let (tap, mac) = (net.tap()?.to_owned(), mac.0);
            Some(Net { tap, mac })
        }),
        serial_input: wiring.serial_input,
        serial_output: wiring.serial_output,
        agent: wiring.agent,
    })
}

impl Monitor for Control {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        let request = bellows_microvm::Wanted {
            running: wanted.running,
            balloon_bytes: wanted.balloon_bytes,
        };
        let status = match wanted.only_listens {
            true => self.listen()?,
            false => Control::poll(self, request)?,
        };
        Ok(Observation {
            ready: self.has_answered(),
            running: status.running,
            reboots: status.reboots,
            end: status.powered_off.then_some(GuestEnd::PoweredOff),
            balloon: BalloonReport {
                size_bytes: status.balloon_bytes,
                available_bytes: status.available_bytes,
                available_age: status.available_age,
                stall_percent: None,
            },
            unanswered_for: self.unanswered_for(),
            ..Observation::default()
        })
    }

    fn socket(&self) -> Option<BorrowedFd<'_>> {
        Some(self.as_fd())
    }

    fn save(&mut self, file: File) -> Result<()> {
        Control::save(self, file.as_fd())
    }

    fn saved(&mut self) -> Option<Result<()>> {
        Control::saved(self)
    }

    fn press_power_button(&mut self) {
        Control::press_power_button(self);
    }

    fn quit(&mut self) {
        Control::quit(self);
    }
}
