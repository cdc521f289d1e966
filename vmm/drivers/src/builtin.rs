//! The driver for Bellows' own microVM.

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use anyhow::{Context, Result};
use bellows_api::VmSpec;
use bellows_microvm::{Config, Control, Disk, Launch, Net};
use bellows_policy::BalloonReport;

use crate::driver::{Driver, GuestEnd, Monitor, Observation, Vmm, Wanted, Wiring};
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

    fn start(&self, spec: &VmSpec, wiring: Wiring<'_>) -> Result<Vmm> {
        let command = wiring.command(&self.program());
        let Launch {
            command,
            inherited,
            mut control,
        } = Launch::prepare(command, config(spec, wiring)?)?;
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
        net: spec.tap.as_ref().map(|tap| Net {
            tap: tap.interface().to_owned(),
            mac: spec.mac(),
        }),
        serial_input: wiring.serial_input,
        serial_output: wiring.serial_output,
        agent: wiring.agent,
    })
}

impl Monitor for Control {
    fn poll(&mut self, wanted: Wanted) -> Result<Observation> {
        let wanted = bellows_microvm::Wanted {
            running: wanted.running,
            balloon_bytes: wanted.balloon_bytes,
        };
        let status = Control::poll(self, wanted)?;
        Ok(Observation {
            ready: self.has_answered(),
            remaps: 0,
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
            is_stuck_exiting: false,
        })
    }

    fn quit(&mut self) {
        Control::quit(self);
    }
}
