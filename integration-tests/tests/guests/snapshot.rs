//! A snapshot of Cloud Hypervisor or Firecracker, taken and restored through their own APIs.

use std::os::unix::net::UnixStream;
use std::process::{Child, Command};

use anyhow::{Context, Result, bail};
use bellows_integration_tests::{Daemon, Guest, Host, Skip, Tenant, Vm, Vmm, scratch};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::vmm::{Stock, wrap};

pub struct Snapshot<'a> {
    host: &'a Host,
    dir: TempDir,
}

/// Skips the test if the error is that of a KVM which cannot save a vCPU.
pub fn unless_unsaved(outcome: Result<Value>) -> Result<Value> {
    match outcome {
        Err(error) if error.to_string().contains("NestedState") => {
            bail!(Skip("this KVM cannot save a vCPU's nested state".into()))
        }
        other => other,
    }
}

impl<'a> Snapshot<'a> {
    /// Leaves the source paused.
    pub fn take(host: &'a Host, source: &Stock) -> Result<Self> {
        let snapshot = Self {
            host,
            dir: scratch()?,
        };
        source.set_running(false)?;
        unless_unsaved(match host.vmm() {
            Vmm::Firecracker => source.call("PUT", "snapshot/create", snapshot.files()),
            _ => source.call(
                "PUT",
                "vm.snapshot",
                json!({"destination_url": snapshot.url()}),
            ),
        })?;
        Ok(snapshot)
    }

    fn url(&self) -> String {
        format!("file://{}", self.dir.path().display())
    }

    /// As Firecracker's API names them.
    pub fn files(&self) -> Value {
        let path = |name| self.dir.path().join(name);
        json!({"snapshot_path": path("state"), "mem_file_path": path("memory")})
    }

    /// A VMM that is yet to be started, and to be given to [`Self::load`].
    pub fn target(&self) -> Result<Stock<'a>> {
        Ok(match self.host.vmm() {
            Vmm::Firecracker => Stock::empty(self.host)?,
            _ => Stock::empty(self.host)?.with(&format!("--restore source_url={}", self.url())),
        })
    }

    /// Returns once the guest runs there.
    pub fn load(&self, target: &Stock) -> Result<()> {
        target.await_api()?;
        if self.host.vmm() == Vmm::Firecracker {
            (target.call("PUT", "snapshot/load", self.files())).with_context(|| target.errors())?;
        }
        let is_restored = || {
            UnixStream::connect(target.path("monitor")).context("the VMM has exited")?;
            Ok(target.set_running(true).is_ok())
        };
        (self.host.wait_for("the restore", is_restored)).with_context(|| target.errors())
    }

    /// Does both, in a wrapped VMM of `daemon`.
    pub fn restore<'d>(
        &self,
        daemon: &'d Daemon,
        name: &str,
    ) -> Result<(Stock<'a>, Child, Vm<Tenant<'d>>)> {
        self.restore_by(
            wrap(daemon.command("wrap"), name),
            daemon,
            name,
            Guest::Bare,
        )
    }

    /// The same for any guest, with the `wrapper` given.
    pub fn restore_by<'d>(
        &self,
        wrapper: Command,
        daemon: &'d Daemon,
        name: &str,
        guest: Guest,
    ) -> Result<(Stock<'a>, Child, Vm<Tenant<'d>>)> {
        let target = self.target()?;
        let (child, terminal) = target.spawn(wrapper)?;
        // The meter is to see the pages come in.
        let vm = std::thread::scope(|scope| {
            let loading = scope.spawn(|| self.load(&target));
            let vm = daemon.follow(name, terminal, guest);
            loading.join().expect("it does not panic").and(vm)
        })?;
        Ok((target, child, vm))
    }
}
